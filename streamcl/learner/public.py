"""The public learner: a thin front on a session."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from streamcl.budget.ledger import Ledger, Usage
from streamcl.budget.spec import Budget
from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.files import save_figure
from streamcl.learner.checkpoint import write_checkpoint
from streamcl.learner.export import export
from streamcl.learner.session import Session
from streamcl.recipes.catalog import PICTURED, module
from streamcl.samples.labels import Label, as_label


class Learner:
    """Learns from one sample at a time, within a budget. Made by `create` or `load`.

    Calls must not overlap: a learner is not thread-safe. `task` is accepted everywhere, and
    ignored by methods that need no task ids.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"<Learner {self.plan} ({self._session.built.device}): {self.budget}>"

    @property
    def plan(self) -> str:
        """The recipe, network and batch, in words. `auto` is settled once the input size is."""
        blueprint = self._session.built.blueprint
        backbone = blueprint.backbone or type(self._session.built.backbone.module).__name__
        rows = getattr(blueprint.settings, "batch_size", None)
        return f"{blueprint.recipe} on {backbone}" + (f", batch {rows}" if rows else "")

    @property
    def budget(self) -> Budget:
        """The limits that it keeps to."""
        return self._session.built.blueprint.budget

    @property
    def settings(self) -> dict[str, Any]:
        """The method's settings, defaults included."""
        return asdict(self._session.built.blueprint.settings)

    @property
    def classes(self) -> list[Label]:
        """The labels seen so far, in order of first appearance. A learner that writes has none."""
        engine, target = self._session.built.engine, self._session.built.target
        return list(engine.space.labels.labels) if engine and not target.writes else []

    @property
    def usage(self) -> Usage:
        """What it has spent and what it holds, item by item."""
        built = self._session.built
        if not (engine := built.engine):
            return Ledger(self.budget).usage(built.backbone.nbytes_by_item(), 0, 0, 0)
        store, prediction_flops = engine.memory.store, engine.schedule.prediction_flops()
        return engine.ledger.usage(
            engine.space.held(), store.size, store.capacity, prediction_flops
        )

    @property
    def samples_until_update(self) -> int:
        """How many more samples the next update needs, counting the one that sets it off.

        Until then only a new class changes predictions, so they can be made in one batch.
        """
        engine = self._session.built.engine
        return engine.samples_until_change() if engine else 1

    def learn_one(self, x: object, y: object, *, task: Label | None = None) -> None:
        """Store a sample, then take as many updates as the budget has saved up for."""
        self._session.commit(self._session.check([x], [y], [_as_task(task)]))

    def learn_many(
        self, xs: Iterable[Any], ys: Iterable[Any], *, task: Label | None = None
    ) -> None:
        """A loop over `learn_one`, except that one bad sample refuses them all."""
        task = _as_task(task)
        if isinstance(ys, str):
            raise InvalidTypeError("ys must hold a label for each sample, not be one string")
        self._session.commit(self._session.check(self._several(xs), ys, repeat(task)))

    def predict_one(self, x: object, *, task: Label | None = None) -> Label | None:
        """The likeliest label, or None before any learning. With `target="text"`, the answer."""
        return self.predict_many([x], task=task)[0]

    def predict_proba_one(self, x: object, *, task: Label | None = None) -> dict[Label, float]:
        """A probability for each label seen so far."""
        (batch,) = self._session.probabilities([x], _as_task(task))
        return dict(zip(self.classes, batch[0].tolist(), strict=True))

    def predict_many(self, xs: Iterable[Any], *, task: Label | None = None) -> list[Label | None]:
        """`predict_one` for each of `xs`, in batches."""
        xs, task = self._several(xs), _as_task(task)
        if self._session.built.target.writes:
            return list(self._session.written(xs))
        batches = self._session.probabilities(xs, task)
        classes = self.classes
        if not classes:
            return [None for _ in batches]
        return [classes[index] for batch in batches for index in batch.argmax(1).tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one checkpoint file, replacing any old one atomically."""
        write_checkpoint(path, {"learner": self._session.snapshot()})

    def export(self, folder: str | os.PathLike[str], *, format: str = "peft") -> None:
        """Write the adapters, head and labels to a new folder, as "peft" or "merged"."""
        export(self._session.built, Path(folder), format)

    def draw_tree(self) -> str:
        """The tree of stored segments as text, for `tree-lora` and `tree-sar`."""
        return self._finding("tree", "has no tree")

    def grown_tasks(self) -> list[dict[str, Any]]:
        """For `artihippo`, each task's path and what it added. The last task is still open."""
        return self._finding("growth", "grows no network")

    def draw_growth(self, path: str | os.PathLike[str]) -> None:
        """Save a picture of `grown_tasks`, in the format that the path's suffix names."""
        if not (tasks := self.grown_tasks()):
            raise InvalidValueError("the learner has learned nothing yet")
        save_figure(module(PICTURED["growth"]).figure(tasks), Path(path))

    def _finding(self, key: str, lack: str) -> Any:
        if (found := self._session.finding(key)) is None:
            raise InvalidValueError(f"{self._session.built.blueprint.recipe} {lack}")
        return found

    def _several(self, xs: Iterable[Any]) -> Iterable[Any]:
        built = self._session.built
        # The rows of one colour image would otherwise pass for narrow grey images.
        one_array = isinstance(xs, np.ndarray) and xs.ndim == 3 and xs.shape[2] in (1, 3, 4)
        one_dict = isinstance(xs, Mapping) and not built.backbone.reader  # Keys may be texts.
        single = one_array or one_dict or isinstance(xs, Image.Image | str)
        if single or not isinstance(xs, Iterable):
            noun = built.kinds[0].noun
            raise InvalidTypeError(
                f"xs must hold several {noun}s; use the _one methods for a single {noun}"
            )
        return xs


def session_of(learner: Learner) -> Session:
    return learner._session


def _as_task(task: object) -> Label | None:
    return None if task is None else as_label(task, "task")
