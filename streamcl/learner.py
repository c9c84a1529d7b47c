"""The public learner: it checks input, then hands it to the engine."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamcl.adapters.tree import NO_LEAVES
from streamcl.adapters.treelora import TreeGuided
from streamcl.backbones.catalog import Backbone
from streamcl.blueprint import Blueprint
from streamcl.budget.ledger import Ledger, Usage
from streamcl.budget.spec import Budget
from streamcl.checkpoint import write_checkpoint
from streamcl.core.errors import WrongKindError
from streamcl.core.features import is_features, read_features
from streamcl.core.images import as_pixels
from streamcl.core.labels import Label, as_label
from streamcl.core.part import State
from streamcl.engine.grow_state import GrowingState
from streamcl.engine.predict import Prediction
from streamcl.engine.state import LearnerState
from streamcl.export import export
from streamcl.growth.tasks import describe
from streamcl.settings import AdapterSettings, GrowthSettings, TreeSettings


class Learner:
    """Learns from one sample at a time, within a budget. Made by `create` or `load`.

    Calls must not overlap: a learner is not thread-safe. `task` is accepted everywhere, and
    ignored by methods that need no task ids.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        backbone: Backbone,
        device: torch.device,
        state: LearnerState | None,
    ) -> None:
        self._blueprint = blueprint
        self._backbone = backbone
        self._device = device
        self._state = state  # None until the input's size is known

    def __repr__(self) -> str:
        return f"<Learner {self.plan} ({self._device}): {self.budget}>"

    @property
    def plan(self) -> str:
        """The recipe, network and batch, in words. `auto` is settled once the input size is."""
        backbone = self._blueprint.backbone or type(self._backbone.module).__name__
        rows = getattr(self._blueprint.settings, "batch_size", None)
        return f"{self._blueprint.recipe} on {backbone}" + (f", batch {rows}" if rows else "")

    @property
    def budget(self) -> Budget:
        return self._blueprint.budget

    @property
    def settings(self) -> dict[str, Any]:
        """The method's settings, defaults included."""
        return asdict(self._blueprint.settings)

    @property
    def classes(self) -> list[Label]:
        """The labels seen so far, in order of first appearance."""
        return list(self._state.labels.labels) if self._state else []

    @property
    def usage(self) -> Usage:
        if not (state := self._state):
            return Ledger(self.budget).usage(self._backbone.nbytes_by_item(), 0, 0, 0)
        store, prediction_flops = state.store, state.engine.prediction_flops()
        return state.ledger.usage(state.held(), store.size, store.capacity, prediction_flops)

    @property
    def samples_until_update(self) -> int:
        """How many more samples the next update needs, counting the one that sets it off.

        Until then only a new class changes predictions, so they can be made in one batch.
        """
        if not (state := self._state):
            return 1
        missing = state.engine.flops_to_change() - state.ledger.credit
        return max(1, math.ceil(missing / state.ledger.rate(state.engine.full_flops())))

    def learn_one(self, x: object, y: object, *, task: Label | None = None) -> None:
        """Store a sample, then take as many updates as the budget has saved up for."""
        self._learn([self._read(x)], [as_label(y)], _as_task(task))

    def learn_many(
        self, xs: Iterable[Any], ys: Iterable[Any], *, task: Label | None = None
    ) -> None:
        """A loop over `learn_one`, except that one bad sample refuses them all."""
        task = _as_task(task)
        if isinstance(ys, str):
            raise TypeError("ys must hold a label for each sample, not be one string")
        samples, labels = list(self._read_many(xs)), [as_label(y) for y in ys]
        if len(samples) != len(labels):
            raise ValueError(f"got {len(samples)} {self._noun}s but {len(labels)} labels")
        if samples:
            self._learn(samples, labels, task)

    def predict_one(self, x: object, *, task: Label | None = None) -> Label | None:
        """The likeliest label, or None before any learning."""
        return self.predict_many([x], task=task)[0]

    def predict_proba_one(self, x: object, *, task: Label | None = None) -> dict[Label, float]:
        """A probability for each label seen so far."""
        (batch,) = self._probabilities([x], _as_task(task))
        return dict(zip(self.classes, batch[0].tolist(), strict=True))

    def predict_many(self, xs: Iterable[Any], *, task: Label | None = None) -> list[Label | None]:
        classes, batches = self.classes, self._probabilities(xs, _as_task(task))
        if not classes:
            return [None for _ in batches]
        return [classes[index] for batch in batches for index in batch.argmax(1).tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one checkpoint file, replacing any old one atomically."""
        write_checkpoint(path, {"learner": snapshot(self)})

    def export(self, folder: str | os.PathLike[str], *, format: str = "peft") -> None:
        """Write the adapters, head and labels to a new folder, as "peft" or "merged"."""
        state = self._state
        if not isinstance(self._blueprint.settings, AdapterSettings):
            raise ValueError(f"only adapter methods export, and this is {self._blueprint.recipe}")
        if not (state and state.labels):
            raise ValueError("the learner has learned nothing yet")
        export(state, self._backbone, self._blueprint.backbone, Path(folder), format)

    def draw_tree(self) -> str:
        """The tree of stored segments as text, for `tree-lora` and `tree-sar`."""
        if not isinstance(self._blueprint.settings, TreeSettings):
            raise ValueError(f"{self._blueprint.recipe} has no tree")
        tree = self._state.tables["adapter"] if self._state else None
        return tree.draw() if isinstance(tree, TreeGuided) else NO_LEAVES

    def grown_tasks(self) -> list[dict[str, Any]]:
        """For `artihippo`, each task's path and what it added. The last task is still open."""
        if not isinstance(self._blueprint.settings, GrowthSettings):
            raise ValueError(f"{self._blueprint.recipe} grows no network")
        if not (isinstance(state := self._state, GrowingState) and state.labels):
            return []
        return describe(state.engine.tasks(), state.engine.bank)

    def draw_growth(self, path: str | os.PathLike[str]) -> None:
        """Save a picture of `grown_tasks`, in the format that the path's suffix names."""
        from streamcl.growth.picture import draw_growth  # matplotlib is slow to import

        if not (tasks := self.grown_tasks()):
            raise ValueError("the learner has learned nothing yet")
        draw_growth(tasks, Path(path))

    @property
    def _kinds(self) -> tuple[str, ...]:
        """What it takes. Where that is two kinds, the first sample decides."""
        blueprint, backbone = self._blueprint, self._backbone
        if backbone.reader:
            return ("texts",)
        if blueprint.features or blueprint.max_features or backbone.takes_features:
            return ("features",)
        undecided = not self._state and blueprint.may_take_features(backbone)
        return ("images", "features") if undecided else ("images",)

    @property
    def _noun(self) -> str:
        return {"texts": "text", "images": "image", "features": "sample"}[self._kinds[0]]

    def _read(self, x: object) -> tuple[np.ndarray, bool]:
        """Pixels, token ids or features, and whether a text was cut."""
        if self._backbone.reader:
            return self._backbone.reader.read(x)
        kinds, features = self._kinds, is_features(x)
        if "images" not in kinds or (features and "features" in kinds):
            return read_features(x), False
        if features:
            raise WrongKindError(
                f"{self.plan} takes images, not vectors or dicts. For those, make a learner with "
                "the backbone auto, mlp:WIDTH or linear, and no image_size"
            )
        return as_pixels(x), False

    def _read_many(self, xs: Iterable[Any]) -> Iterator[tuple[np.ndarray, bool]]:
        # The rows of one colour image would otherwise pass for narrow grey images.
        one_array = isinstance(xs, np.ndarray) and xs.ndim == 3 and xs.shape[2] in (1, 3, 4)
        one_dict = isinstance(xs, Mapping) and not self._backbone.reader  # Keys may be texts.
        single = one_array or one_dict or isinstance(xs, Image.Image | str)
        if single or not isinstance(xs, Iterable):
            kind = self._noun
            raise TypeError(
                f"xs must hold several {kind}s; use the _one methods for a single {kind}"
            )
        # A generator may reuse one buffer.
        return ((values.copy(), cut) for values, cut in map(self._read, xs))

    def _learn(
        self, samples: list[tuple[np.ndarray, bool]], labels: list[Label], task: Label | None
    ) -> None:
        state = self._admit([values for values, _ in samples], labels, task)
        for sample, label in zip(samples, labels, strict=True):
            _train(state, sample, label, task)

    def _admit(
        self, samples: list[np.ndarray], labels: list[Label], task: Label | None
    ) -> LearnerState:
        """The last place where bad input raises. The first samples settle the network."""
        if self._state is None and len({values.ndim for values in samples}) > 1:
            raise TypeError("a learner takes images or features, and these samples hold both")
        learner, state = self._settled(samples[0])
        state.admit(samples, labels, task)
        become(self, learner)
        return state

    def _settled(self, first: np.ndarray) -> tuple["Learner", LearnerState]:
        if self._state:
            return self, self._state
        with torch.inference_mode(False):
            blueprint, size = self._blueprint.for_first(first)
            blueprint, backbone = blueprint.fitted(self._backbone, size)
            state = blueprint.build(backbone, size, self._device)
        return Learner(blueprint, backbone, self._device, state), state

    def _probabilities(self, xs: Iterable[Any], task: Label | None) -> Iterator[np.ndarray]:
        """Samples × classes, a batch at a time."""
        images = (values for values, _ in self._read_many(xs))
        if not (current := prediction(self, task)):
            return (np.empty((1, 0)) for _ in images)
        return map(current.answer, current.batches(images))


def checked(learner: Learner, x: object) -> np.ndarray:
    return learner._read(x)[0]


def takes(learner: Learner, kind: str) -> bool:
    """`kind` is "images", "texts" or "features"."""
    return kind in learner._kinds


def is_settled(learner: Learner) -> bool:
    return learner._state is not None


def settled(learner: Learner, first: object) -> tuple[Learner, LearnerState]:
    """The learner, or a new one whose network is built for this first input."""
    if learner._state:
        return learner, learner._state
    return learner._settled(checked(learner, first))


def become(learner: Learner, other: Learner) -> None:
    """In place, so that those who hold `learner` see the change."""
    vars(learner).update(vars(other))


def admitted(
    learner: Learner, x: object, label: Label, task: Label | None
) -> Callable[[bool], None]:
    """`learn_one` in two steps: this one refuses, and the one returned learns."""
    sample = learner._read(x)
    return partial(_train, learner._admit([sample[0]], [label], task), sample, label, task)


@torch.inference_mode(False)  # also turns gradients on, whatever the caller's mode
def _train(
    state: LearnerState,
    sample: tuple[np.ndarray, bool],
    label: Label,
    task: Label | None,
    earns: bool = True,
) -> None:
    state.ledger.cut_texts += sample[1]
    state.learn(sample[0], label, task, earns)


def probabilities(learner: Learner, xs: Iterable[Any], task: Label | None) -> Iterator[np.ndarray]:
    return learner._probabilities(xs, task)


def prediction(learner: Learner, task: Label | None = None) -> Prediction | None:
    """For callers whose samples are already `checked`. None before any learning."""
    state = learner._state
    return state.prediction(task) if state and state.labels else None


def snapshot(learner: Learner) -> State:
    """What a checkpoint holds for a learner. It shares tensors with the live one."""
    saved: State = {"blueprint": learner._blueprint.as_data()}
    if description := learner._backbone.description:
        saved["description"] = description
    if not (state := learner._state):
        return saved | {"backbone": dict(learner._backbone.module.state_dict())}
    return saved | {"input_size": state.network.input_shape[:2], "state": state.state_dict()}


def _as_task(task: object) -> Label | None:
    return None if task is None else as_label(task, "task")
