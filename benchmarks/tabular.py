"""Test-then-train on River's data sets, beside its Hoeffding tree and adaptive random forest."""

import statistics
import time

import torch
from common import percent, print_hardware, print_table
from river import datasets, evaluate, forest, metrics, tree
from studies import TEST_SEEDS

import streamcl

MODELS = {
    "streamcl": lambda seed: streamcl.RiverClassifier(seed=seed, device="cpu"),
    "Hoeffding tree": lambda seed: tree.HoeffdingTreeClassifier(),
    # Its default waits 200 samples between tries to split, which is long for these streams.
    "Hoeffding tree, eager": lambda seed: tree.HoeffdingTreeClassifier(grace_period=50, delta=1e-3),
    "adaptive random forest": lambda seed: forest.ARFClassifier(seed=seed),
}


def scored(model: object, data: list) -> tuple[float, float]:
    started = time.perf_counter()
    accuracy = evaluate.progressive_val_score(data, model, metrics.Accuracy()).get()
    return accuracy, time.perf_counter() - started


def main() -> None:
    torch.set_num_threads(1)
    print_hardware()
    streams = {
        "ImageSegments": list(datasets.ImageSegments()),
        "Phishing": list(datasets.Phishing()),
    }
    scored(MODELS["streamcl"](0), streams["Phishing"][:20])  # torch imports much on first use
    rows = []
    for name, make in MODELS.items():
        rows.append([name])
        for data in streams.values():
            scores, seconds = zip(*(scored(make(seed), data) for seed in TEST_SEEDS), strict=True)
            rows[-1] += [percent(list(scores)), f"{statistics.median(seconds):.2f}"]
    print_table(["Model", *(cell for name in streams for cell in (name, "Seconds"))], rows)


if __name__ == "__main__":
    main()
