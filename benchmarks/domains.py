"""Domains that return, without replay: the LoRA tree beside one LoRA, test-then-train.

Each domain shows CIFAR-10's classes in another way. The learner is told when the domain changes,
and never which one has come.
"""

import json
import operator

import numpy as np
import torch
from common import RESULTS, parser, percent, print_table
from studies import TEST_SEEDS, VALIDATION_SEEDS

import streamcl
from streamcl.data.splits import open_splits

DOMAINS = {
    "plain": lambda x: x,
    "upside down": lambda x: x[::-1],
    "negative": lambda x: 255 - x,
    "halves swapped": lambda x: np.roll(x, (16, 16), (0, 1)),
}
VISITS, SAMPLES, BATCH = 3, 160, 16
CASES = {
    "one LoRA": ("seq-lora", {}),
    "the tree": ("tree-lora", {"recall": True}),
}


def accuracy(data, seed: int, method: str, settings: dict) -> float:
    """Over every visit but each domain's first."""
    rng, right = np.random.default_rng(seed), []
    learner = streamcl.create(
        method,
        backbone="hf:facebook/dinov2-small",
        image_size=56,
        budget=streamcl.Budget("1.7G", "256MiB"),
        seed=seed,
        settings={"augment": "none"} | settings,
    )
    rows = rng.permutation(len(data))[: VISITS * len(DOMAINS) * SAMPLES].reshape(-1, SAMPLES)
    order = [name for _ in range(VISITS) for name in rng.permutation(list(DOMAINS))]
    for visit, name in enumerate(order):
        for batch in rows[visit].reshape(-1, BATCH):
            xs = [DOMAINS[name](data.sample(row)).copy() for row in batch]
            ys = [data.label(row) for row in batch]
            if visit >= len(DOMAINS):
                right += map(operator.eq, learner.predict_many(xs), ys)
            learner.learn_many(xs, ys, task=visit)
    return float(np.mean(right))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=len(TEST_SEEDS), help="how many")
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--set", type=json.loads, default={}, help="settings, as JSON")
    options.add_argument("--tune", action="store_true", help="on the training images")
    given = options.parse_args()
    torch.set_num_threads(1)
    splits = open_splits(given.data)
    data = splits.train if given.tune else splits.test
    seeds = VALIDATION_SEEDS if given.tune else TEST_SEEDS[: given.seeds]
    found = {
        case: [accuracy(data, seed, CASES[case][0], CASES[case][1] | given.set) for seed in seeds]
        for case in given.cases
    }
    print_table(["Case", "Accuracy"], [[case, percent(scores)] for case, scores in found.items()])
    if not given.tune:
        rows = ({"format_version": 1, "case": c, "accuracy": s} for c, s in found.items())
        (RESULTS / "domains.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
