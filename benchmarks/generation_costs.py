"""For generative models: billed over counted FLOPs, and seconds over a plain peft loop's."""

import random
import time

import numpy as np
import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from benchmarks.generation import read
from benchmarks.harness import Measured, Request, Results

T5, CAUSAL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH = 8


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


def plain_step(name: str):
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    base = auto.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=32)).train()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), 1e-3)

    def step(batch: list) -> None:
        prompts, answers = [row[0] for row in batch], [row[1] for row in batch]
        if name == T5:
            given = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
            given["labels"][given["labels"] == tokenizer.pad_token_id] = -100
        else:
            chats = [[{"role": "user", "content": x}] for x in prompts]
            prompts = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, tokenize=False
            )
            whole = [x + y + tokenizer.eos_token for x, y in zip(prompts, answers, strict=True)]
            given = tokenizer(whole, padding=True, return_tensors="pt")
            given["labels"] = given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)
            for labels, ids in zip(given["labels"], tokenizer(prompts)["input_ids"], strict=True):
                labels[: len(ids)] = -100
        model(**given).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def over_plain(name: str, stream: list, updates: int) -> dict:
    """`seq-lora` trains on its newest samples, and the plain loop then gets the same ones."""
    learner, step = (
        streamcl.create("seq-lora", target="text", backbone=f"hf:{name}", device="cpu"),
        plain_step(name),
    )
    ratios, ours = [], 0.0
    for count, (x, y, _) in enumerate(stream, start=1):
        steps, started = learner.usage.steps, time.perf_counter()
        learner.learn_one(x, y)
        ours += (now := time.perf_counter()) - started
        if taken := learner.usage.steps - steps:
            step([stream[max(0, count - BATCH) + row % count] for row in range(BATCH)])
            ratios.append(ours / taken / (time.perf_counter() - now))
            ours = 0.0
        if len(ratios) > updates:
            break
    low, median, high = np.quantile(ratios[1:], [0.25, 0.5, 0.75])
    return {"ratio": median, "quartiles": [low, high]}


def shuffled(request: Request) -> list:
    random.Random(1).shuffle(stream := read(request.data("gen-tasks") / "train.jsonl"))
    return stream


def gen_ledger(request: Request) -> Results:
    for name in filter(request.wants, (T5, CAUSAL, SEEING)):
        yield Measured(name, {"billed_over_counted": billed_over_counted(name, shuffled(request))})


def gen_speed(request: Request) -> Results:
    for name, updates in ((T5, 20), (CAUSAL, 6)):
        yield Measured(name, over_plain(name, shuffled(request), updates))
