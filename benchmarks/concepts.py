"""A vision-language model learns to name 20 concepts of CIFAR-100, which arrive in four groups."""

import argparse
import json
import random
from pathlib import Path

import torch
from common import RESULTS, percent, print_table

import streamcl
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.samples.answers import exact_match

GROUPS = (
    "apple bicycle castle elephant sunflower",
    "bus butterfly chair mountain tiger",
    "bottle camel clock mushroom rocket",
    "bridge keyboard lobster telephone tractor",
)
QUESTION = "What is this? Answer with one word."
CASES = {"al-sar": "al-sar", "plain replay": "balanced-er", "no replay": "seq-lora"}
SETTINGS = {"batch_size": 4, "learning_rate": 5e-4, "answer_tokens": 6, "max_images": 1}


def samples(data: Dataset, group: str, each: int) -> list[tuple[streamcl.Prompt, str]]:
    return [
        (streamcl.Prompt(QUESTION, [data.sample(index)]), concept)
        for concept in group.split()
        for index in [n for n in range(len(data)) if data.label(n) == concept][:each]
    ]


def scores(learner: streamcl.Learner, test: list[list]) -> dict:
    """Exact matches for each group, and the share of answers that hold the name anywhere."""
    pairs = [
        list(zip(learner.predict_many(x for x, _ in group), (y for _, y in group), strict=True))
        for group in test
    ]
    named = [concept in answer.lower() for group in pairs for answer, concept in group]
    exact = [sum(exact_match(*pair) for pair in group) / len(group) for group in pairs]
    return {"by_group": exact, "named": sum(named) / len(named)}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--data", type=Path, required=True, help="the folder cifar100-small")
    arguments.add_argument("--image-size", type=int, default=128)
    arguments.add_argument("--images", type=int, default=20, help="training images a concept")
    arguments.add_argument("--threads", type=int, default=torch.get_num_threads())
    given = arguments.parse_args()
    torch.set_num_threads(given.threads)
    splits, rng, rows = open_splits(given.data), random.Random(1), []
    test = [samples(splits.test, group, 10) for group in GROUPS]
    groups = [samples(splits.train, group, given.images) for group in GROUPS]
    stream = [sample for group in groups for sample in rng.sample(group, len(group))]
    for case, method in CASES.items():
        learner = streamcl.create(
            method,
            target="text",
            backbone="hf:HuggingFaceTB/SmolVLM-256M-Instruct",
            budget=streamcl.Budget(updates_per_sample="1/2"),
            image_size=given.image_size,
            max_tokens=16,
            seed=1,
            settings=SETTINGS,
        )
        if not rows:
            rows.append({"case": "untouched", "steps": 0, "flops": 0} | scores(learner, test))
        for prompt, concept in stream:  # With replay, the memory balances on the concept.
            learner.learn_one(prompt, concept, task=concept)
        usage = learner.usage
        rows.append(
            {"case": case, "steps": usage.steps, "flops": usage.flops} | scores(learner, test)
        )
        print(rows[-1], flush=True)
    common = {"format_version": 1, "image_size": given.image_size, "images": given.images}
    (RESULTS / "concepts.jsonl").write_text(
        "".join(json.dumps(common | row) + "\n" for row in rows)
    )
    table = [
        [
            *(row["case"], percent([sum(row["by_group"]) / len(GROUPS)]), percent([row["named"]])),
            *(", ".join(percent([score]) for score in row["by_group"]), row["steps"]),
            f"{row['flops'] / 1e12:.1f}",
        ]
        for row in rows
    ]
    print_table(["Case", "Exact match", "Holds the name", "By group", "Updates", "TFLOPs"], table)


if __name__ == "__main__":
    main()
