"""A method, with the toy that it is tried on."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel

from streamcl.budget.spec import Budget
from streamcl.learner.checkpoint import to_bytes
from streamcl.learner.factory import create, load
from streamcl.learner.public import Learner, session_of
from streamcl.recipes.generation import for_generation
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import Problem, Settings
from streamcl.samples.registry import INPUT_KINDS, TARGET_KINDS
from streamcl.testing.language_models import lessons, tiny_language_model
from streamcl.testing.toys import image_of, network_for, samples


def feed(learner: Learner, stream: list[Any]) -> Learner:
    for x, y in stream:
        learner.learn_one(x, y)
    return learner


def state_of(learner: Learner) -> bytes:
    return to_bytes({"learner": session_of(learner).state.snapshot()})


@dataclass(frozen=True)
class Subject:
    method: str
    changes: Mapping[str, Any]
    device: str = "cpu"
    #: The samples in its stream.
    length: int = 200

    target: ClassVar[str] = "class"
    cap: ClassVar[int] = 48 * 1024

    @property
    def short_rate(self) -> int:
        return RECIPES[self.method].toy.short_rate

    @cached_property
    def stream(self) -> list[Any]:
        """More classes than the head's first rows, and more samples than the memory has slots."""
        return samples(self.length, classes=20)

    @cached_property
    def unbroken(self) -> bytes:
        return state_of(feed(self.make(), self.stream))

    def make(self, budget: Budget | None = None) -> Learner:
        budget = budget or Budget(updates_per_sample=0.3, memory=self.cap)
        return create(self.method, budget=budget, seed=1, device=self.device, **self._options())

    def eager(self) -> Self:
        """A counter sees nothing of a CUDA graph's replay, and a graph keeps its activations."""
        if "cuda_graphs" not in self.make().settings:
            return self
        return replace(self, changes={**self.changes, "cuda_graphs": False})

    def loaded(self, path: Path) -> Learner:
        return load(path, backbone=network_for(self.method), device=self.device)

    def taught(self) -> tuple[Learner, list[Any], list[str]]:
        """After a plain lesson, with questions on it and their answers."""
        rng = np.random.default_rng(5)
        # The last class is rare in the first part, and an unbalanced memory would neglect it.
        even = [(image_of(count % 4, rng), f"c{count % 4}") for count in range(200)]
        learner = feed(self.make(Budget(updates_per_sample=1)), [*samples(100), *even])
        return learner, [image_of(index, rng) for index in range(4)], ["c0", "c1", "c2", "c3"]

    def countable(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _options(self) -> dict[str, Any]:
        settings = self._settings(RECIPES[self.method].settings, RECIPES[self.method].toy.settings)
        return {"backbone": network_for(self.method), "settings": settings}

    def _settings(self, usual: Settings, toy: Mapping[str, Any]) -> dict[str, Any]:
        """The user's changes, and those of the toy's that the method then reads."""
        problem = Problem(INPUT_KINDS, TARGET_KINDS[self.target], Budget())
        toy = {name: value for name, value in toy.items() if name in vars(usual)}
        unread = usual.updated({**toy, **self.changes}).without_effect(problem)
        return {name: value for name, value in toy.items() if name not in unread} | {**self.changes}


@dataclass(frozen=True)
class GenerativeSubject(Subject):
    length: int = 40
    architecture: str = "llama"

    target, cap = "text", 400 * 1024

    @property
    def short_rate(self) -> int:
        return 400_000

    @cached_property
    def stream(self) -> list[Any]:
        return lessons(self.length)

    def loaded(self, path: Path) -> Learner:
        return load(path, device=self.device)

    def taught(self) -> tuple[Learner, list[Any], list[str]]:
        lesson = [("red cat", "one two"), ("blue dog", "three")]
        learner = feed(self.make(Budget(updates_per_sample=1)), lesson * 25)
        return learner, [x for x, _ in lesson], [y for _, y in lesson]

    def countable(self) -> AbstractContextManager[object]:
        """torch's counter misses fused attention on a CPU."""
        return sdpa_kernel(SDPBackend.MATH)

    def _options(self) -> dict[str, Any]:
        toy = {"layers": "all", "rank": 2, "alpha": 4, "learning_rate": 0.02, "batch_size": 4}
        toy |= {"segment_samples": 15, "answer_tokens": 4, "kept_segments": 2, "seed_samples": 2}
        backbone = tiny_language_model(self.architecture)
        settings = self._settings(for_generation(self.method)[1].settings, toy)
        return {"backbone": backbone, "target": "text", "max_tokens": 8, "settings": settings}


SUBJECTS = {kind.target: kind for kind in (Subject, GenerativeSubject)}
