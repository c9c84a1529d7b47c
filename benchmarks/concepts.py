"""A vision-language model learns to name concepts of CIFAR-100, which arrive in four groups."""

import argparse
import hashlib
import json
import random
from pathlib import Path

import torch
from common import RESULTS, percent, print_table

import streamcl
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.networks.generation.model import LanguageModel
from streamcl.samples.answers import exact_match

GROUPS = (
    "apple bicycle castle elephant sunflower",
    "bus butterfly chair mountain tiger",
    "bottle camel clock mushroom rocket",
    "bridge keyboard lobster telephone tractor",
)
SIZES = ("image_size", "concepts", "images", "tested", "updates")
QUESTION = "What is this? Answer with one word."
CASES = {"al-sar": "al-sar", "no replay": "seq-lora", "plain replay": "balanced-er"}
#: As in the paper, there is no weight average. On so short a stream it would lag by a whole group.
SETTINGS = {"batch_size": 4, "learning_rate": 5e-4, "answer_tokens": 6, "max_images": 1}
SETTINGS |= {"weight_average": 0}


def samples(data: Dataset, group: str, each: int) -> list[tuple[streamcl.Prompt, str]]:
    return [
        (streamcl.Prompt(QUESTION, [data.sample(index)]), concept)
        for concept in group.split()
        for index in [n for n in range(len(data)) if data.label(n) == concept][:each]
    ]


def share_the_tower() -> None:
    """It is frozen, so the cases reuse its outputs. That saves time, and each is billed in full."""
    look, outputs = LanguageModel.look, {}

    def remembered(model: LanguageModel, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.is_meta or not pixels.any():  # It is being priced.
            return look(model, pixels)
        if (key := hashlib.sha256(pixels.cpu().numpy().tobytes()).digest()) not in outputs:
            outputs[key] = look(model, pixels)
        return outputs[key]

    LanguageModel.look = remembered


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
    arguments.add_argument("--image-size", type=int, default=512)
    arguments.add_argument("--concepts", type=int, default=3, help="in each group, up to 5")
    arguments.add_argument("--tested", type=int, default=5, help="test images a concept")
    arguments.add_argument("--images", type=int, default=10, help="training images a concept")
    arguments.add_argument("--updates", default="1", help="updates a sample")
    arguments.add_argument("--threads", type=int, default=torch.get_num_threads())
    given = arguments.parse_args()
    torch.set_num_threads(given.threads)
    splits, rng, rows = open_splits(given.data), random.Random(1), []
    share_the_tower()
    chosen = [" ".join(group.split()[: given.concepts]) for group in GROUPS]
    test = [samples(splits.test, group, given.tested) for group in chosen]
    groups = [samples(splits.train, group, given.images) for group in chosen]
    stream = [sample for group in groups for sample in rng.sample(group, len(group))]
    for case, method in CASES.items():
        learner = streamcl.create(
            method,
            target="text",
            backbone="hf:HuggingFaceTB/SmolVLM-256M-Instruct",
            budget=streamcl.Budget(updates_per_sample=given.updates),
            image_size=given.image_size,
            max_tokens=16,
            seed=1,
            settings=SETTINGS,
        )
        if not rows:
            rows.append({"case": "untouched", "steps": 0, "flops": 0} | scores(learner, test))
            print(rows[-1], flush=True)
        for prompt, concept in stream:  # With replay, the memory balances on the concept.
            learner.learn_one(prompt, concept, task=concept)
        usage = learner.usage
        rows.append(
            {"case": case, "steps": usage.steps, "flops": usage.flops} | scores(learner, test)
        )
        print(rows[-1], flush=True)
    common = {"format_version": 1} | {name: getattr(given, name) for name in SIZES}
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
