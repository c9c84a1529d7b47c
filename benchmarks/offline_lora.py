"""What a user would try next: LoRA by peft on all the samples at once, for several epochs.

Its rates are usual ones, and were not searched. The time leaves out loading the model.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Measured, Request, Results
from benchmarks.real_sets import in_processes, shuffled, split
from benchmarks.ten_lines import IMAGE_MODEL, TEXT_MODEL
from streamcl.core.devices import CPU, has_native_bf16

ROWS, SIDE, COUNT = 16, 112, 1000
RATES, EPOCHS = {"trec": 3e-3, "signs": 1e-3}, {"trec": (4, 8), "signs": (4,)}


def trained(data: str, epochs: int, rate: float, train: list, test: list, seed: int) -> dict:
    names = sorted({y for _, y in train})
    torch.manual_seed(seed)
    if data == "trec":
        name, auto = TEXT_MODEL, transformers.AutoModelForSequenceClassification
        read = partial(transformers.AutoTokenizer.from_pretrained(name), padding=True)
    else:
        name, auto = IMAGE_MODEL, transformers.AutoModelForImageClassification
        size = {"size": {"height": SIDE, "width": SIDE}, "do_center_crop": False}
        read = transformers.AutoImageProcessor.from_pretrained(name, **size)
    model = auto.from_pretrained(name, num_labels=len(names), attn_implementation="eager")
    options = {"target_modules": "all-linear", "modules_to_save": ["classifier"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, **options)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    steps = epochs * -(-len(train) // ROWS)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def outputs(rows: list[tuple]) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(CPU)):
            return model(**read([x for x, _ in rows], return_tensors="pt")).logits.float()

    def loss(rows: list[tuple]) -> torch.Tensor:
        labels = torch.tensor([names.index(y) for _, y in rows])
        return torch.nn.functional.cross_entropy(outputs(rows), labels, label_smoothing=0.1)

    def batches(rows: list[tuple]) -> list[list[tuple]]:
        return [rows[start : start + ROWS] for start in range(0, len(rows), ROWS)]

    started = time.perf_counter()
    for epoch in range(epochs):
        for rows in batches(shuffled(train, seed + epoch)):
            loss(rows).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step(), rates.step(), optimizer.zero_grad()
    seconds, counted = time.perf_counter() - started, batches(train)[:8]
    with FlopCounterMode(display=False) as counter:
        for rows in counted:
            loss(rows).backward()
    with torch.no_grad():
        model.eval()
        answers = torch.cat([outputs(rows).argmax(1) for rows in batches(test)]).tolist()
    right = np.mean([names[answer] == y for answer, (_, y) in zip(answers, test, strict=True)])
    flops = counter.get_total_flops() * steps / len(counted)
    return {"accuracy": float(right), "flops": flops, "seconds": seconds}


def _one_case(data: str, root: Path, seed: int) -> Results:
    train, test = shuffled(split(root, data, "train"), seed)[:COUNT], split(root, data, "test")
    for epochs in EPOCHS[data]:
        figures = trained(data, epochs, RATES[data], train, test, seed)
        yield Measured(f"{data}, {epochs} epochs", figures, seed)


def offline_lora(request: Request) -> Results:
    """A case is a data set."""
    return in_processes(request, {data: partial(_one_case, data) for data in RATES})
