"""For models that write: billed over counted FLOPs, and seconds over a plain peft loop's."""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from common import print_hardware, print_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from writing import read

import streamcl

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


def over_plain(name: str, stream: list, updates: int) -> str:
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
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios[1:], [0.25, 0.5, 0.75]))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--data", type=Path, required=True, help="the folder gen-tasks")
    arguments.add_argument("--only", choices=("ledger", "time"))
    given = arguments.parse_args()
    random.Random(1).shuffle(stream := read(given.data / "train.jsonl"))
    print_hardware()
    if given.only != "time":
        rows = [[name, f"{billed_over_counted(name, stream):.4f}"] for name in (T5, CAUSAL, SEEING)]
        print_table(["Model", "Billed over counted"], rows)
    if given.only != "ledger":
        rows = [
            [name, over_plain(name, stream, updates)] for name, updates in ((T5, 20), (CAUSAL, 6))
        ]
        print_table(["Model", "Seconds over a plain loop's, with quartiles"], rows)


if __name__ == "__main__":
    main()
