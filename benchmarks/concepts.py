"""A vision-language model learns to name concepts of CIFAR-100, which arrive in four groups."""

import hashlib
import random
import statistics

import torch

import streamcl
from benchmarks.harness import Measured, Request, Results
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.networks.generation.model import LanguageModel
from streamcl.samples.answers import exact_match

GROUPS = (
    "apple bicycle castle",
    "bus butterfly chair",
    "bottle camel clock",
    "bridge keyboard lobster",
)
#: For each concept.
TRAIN_IMAGES, TEST_IMAGES = 10, 5
QUESTION = "What is this? Answer with one word."
CASES = {
    "untouched": "seq-lora",
    "al-sar": "al-sar",
    "no replay": "seq-lora",
}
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


def scores(learner: streamcl.Learner, test: list[list]) -> dict[str, float]:
    by_group = [
        statistics.mean(map(exact_match, learner.predict_many(prompts), concepts))
        for prompts, concepts in (zip(*group, strict=True) for group in test)
    ]
    return {"exact_match": statistics.mean(by_group), "first_group": by_group[0]}


def concepts(request: Request) -> Results:
    splits, rng = open_splits(request.data("cifar100-small")), random.Random(1)
    share_the_tower()
    test = [samples(splits.test, group, TEST_IMAGES) for group in GROUPS]
    groups = [samples(splits.train, group, TRAIN_IMAGES) for group in GROUPS]
    stream = [sample for group in groups for sample in rng.sample(group, len(group))]
    for case in filter(request.wants, CASES):
        learner = streamcl.create(
            CASES[case],
            target="text",
            backbone="hf:HuggingFaceTB/SmolVLM-256M-Instruct",
            budget=streamcl.Budget(updates_per_sample=1),
            image_size=512,
            max_tokens=16,
            seed=1,
            settings=SETTINGS,
        )
        for prompt, concept in stream if case != "untouched" else ():
            learner.learn_one(prompt, concept, task=concept)  # The memory balances on the task.
        usage = learner.usage
        yield Measured(
            case, scores(learner, test) | {"steps": usage.steps, "flops": usage.flops}, 1
        )
