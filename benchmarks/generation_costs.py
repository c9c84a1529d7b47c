"""For generative models: billed over counted FLOPs."""

import random

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from benchmarks.generation import read
from benchmarks.harness import Measured, Request, Results

T5, CAUSAL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"


def billed_over_counted(name: str, stream: list) -> float:
    options = {"image_size": 128} if name == SEEING else {}
    learner = streamcl.create(
        "al-sar", target="text", backbone=f"hf:{name}", settings={"batch_size": 4}, **options
    )
    image = np.zeros((32, 32, 3), np.uint8)
    # torch's counter misses fused attention on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for x, y, _ in stream[:12]:
            learner.learn_one(streamcl.Prompt(x, [image]) if options else x, y)
    return learner.usage.flops / counter.get_total_flops()


def shuffled(request: Request) -> list:
    random.Random(1).shuffle(stream := read(request.data("gen-tasks") / "train.jsonl"))
    return stream


def gen_ledger(request: Request) -> Results:
    for name in filter(request.wants, (T5, CAUSAL, SEEING)):
        yield Measured(name, {"billed_over_counted": billed_over_counted(name, shuffled(request))})
