"""The public learner: a thin front on a session."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from PIL import Image
from torch import nn

from streamcl.budget.ledger import Ledger, Usage
from streamcl.budget.spec import Budget, BudgetLike
from streamcl.core.devices import unpickled_device
from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.files import save_figure
from streamcl.learner.checkpoint import from_bytes, to_bytes, write_checkpoint
from streamcl.learner.choice import KERNEL
from streamcl.learner.corrections import Correction
from streamcl.learner.decisions import interval, threshold
from streamcl.learner.explain import explain, importances
from streamcl.learner.export import export
from streamcl.learner.neighbours import Neighbour, neighbours
from streamcl.learner.refit import refitted
from streamcl.learner.session import Answer, Row, Session
from streamcl.learner.state import restore
from streamcl.learner.stored import samples
from streamcl.learner.tables import learn_table
from streamcl.recipes.catalog import PICTURED, module
from streamcl.samples.frames import as_list, one_column
from streamcl.samples.keys import Key, as_key, packed_key
from streamcl.samples.labels import Label, as_label
from streamcl.samples.tables import as_table
from streamcl.samples.weights import as_weight, as_weights

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    @wraps(method)
    def locked(self: "Learner", *args: Any, **kwargs: Any) -> Any:
        with self._session.turn:
            return method(self, *args, **kwargs)

    return cast(Method, locked)


class Learner:
    """Learns from one sample at a time, within a budget. Made by `create` or `load`.

    Calls from several threads take turns. `task` is accepted everywhere, and ignored by methods
    that need no task ids.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def __repr__(self) -> str:
        state = self._session.state
        device = state.device() if state.engine else state.named_device or "auto"
        return f"<Learner {self.plan} ({device}): {self.budget}>"

    @_in_turn
    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint, which outlives a release, and the user's module that one lacks."""
        state = self._session.state
        if state.engine:
            state.engine.network.set_training(True)  # The module's own modes, as they were given.
        return {
            "checkpoint": to_bytes({"learner": state.snapshot()}),
            "module": None if state.config.backbone else state.backbone.module,
            "device": str(state.named_device or "auto"),
            "given": state.given,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = restore(
            from_bytes(pickled["checkpoint"])["learner"],
            unpickled_device(pickled["device"]),
            pickled["module"],
        )
        self._session = Session(replace(state, given=pickled["given"]))

    @property
    def plan(self) -> str:
        """What answers now, in words. `auto` is settled once the input size is."""
        state = self._session.state
        config, standing = state.config, state.standing()
        backbone = config.backbone or type(state.backbone.module).__name__
        rows = getattr(config.settings, "batch_size", None)
        words = f"{KERNEL if config.method.keeps_inputs else config.recipe} on {backbone}"
        return ", ".join(
            filter(None, [words, rows and f"batch {rows}", standing and str(standing)])
        )

    @property
    def budget(self) -> Budget:
        """The limits that it keeps to."""
        return self._session.state.config.budget

    @property
    def settings(self) -> dict[str, Any]:
        """The method's settings, defaults included."""
        return asdict(self._session.state.config.settings)

    @property
    def horizon(self) -> int | None:
        """How far ahead of its labels it expects to be asked; None for any time."""
        return self._session.state.config.horizon

    @property
    @_in_turn
    def classes(self) -> list[Label]:
        """The labels seen so far, in order of first appearance. Numbers and answers are none."""
        return self._session.classes

    @property
    @_in_turn
    def usage(self) -> Usage:
        """What it has spent and what it holds, item by item."""
        state = self._session.state
        if not (engine := state.engine):
            return Ledger(self.budget).usage(state.backbone.nbytes_by_item(), 0, 0, 0)
        store, prediction_flops = engine.memory.store, engine.schedule.predictor(None).flops()
        return engine.ledger.usage(
            engine.byte_budget.held(), store.size, store.capacity, prediction_flops
        )

    @property
    @_in_turn
    def samples_until_update(self) -> int:
        """How many more samples the next update needs, counting the one that sets it off.

        Until then only a new class changes predictions, so they can be made in one batch.
        """
        engine = self._session.state.engine
        return engine.samples_until_change() if engine else 1

    def learn_one(
        self,
        x: object,
        y: object,
        *,
        task: Label | None = None,
        key: Key | None = None,
        weight: float | None = None,
    ) -> None:
        """Store a sample, then take as many updates as the budget has saved up for.

        A `key` is a string or an integer to correct it by. Several samples may share one.
        With `weight=5` it counts as five such samples, at the cost of one; with 0, as none.
        """
        session, key = self._session, _as_key(key)
        packed = b"" if key is None else packed_key(key)
        weight = 1.0 if weight is None else as_weight(weight)
        with session.turn:  # `_in_turn` would add to a table's microseconds.
            path = session.state.compiled
            if not (path and task is None and path.learn_plain(x, y, packed, weight)):
                session.commit(session.check([Row(x, y, _as_task(task), key, weight)]))

    @_in_turn
    def learn_many(
        self,
        xs: Iterable[Any],
        ys: Iterable[Any],
        *,
        task: Label | None = None,
        keys: Iterable[Key | None] | None = None,
        weights: Iterable[float] | None = None,
    ) -> None:
        """A loop over `learn_one`, except that one bad sample refuses them all."""
        task, noun = _as_task(task), self._session.state.kinds[0].noun
        lists = ("ys", "label", ys), ("keys", "key", keys), ("weights", "weight", weights)
        for name, item, given in lists:
            if isinstance(given, str | bytes | Mapping | set | frozenset):
                form = (
                    "one string" if isinstance(given, str | bytes) else f"a {type(given).__name__}"
                )
                raise InvalidTypeError(f"{name} must list a {item} for each sample, not be {form}")
        if isinstance(xs, set | frozenset):
            raise InvalidTypeError(f"xs must list the {noun}s in order, and a set has none")
        labels = as_list(one_column(ys, "ys"))
        masses = _weights_for(len(labels), weights)
        named = [None] * len(labels) if keys is None else [*map(_as_key, one_column(keys, "keys"))]
        if len(named) != len(labels):
            raise InvalidValueError(f"got {len(labels)} labels but {len(named)} keys")
        if learn_table(self._session, xs, labels, masses, named):
            return

        def rows() -> Iterator[Row]:  # Each is read as it comes, since its buffer may be reused.
            count = 0
            for count, x in enumerate(several(self._session, xs), start=1):
                if count <= len(labels):
                    yield Row(x, labels[count - 1], task, named[count - 1], masses.item(count - 1))
            if count != len(labels):
                raise InvalidValueError(f"got {count} {noun}s but {len(labels)} labels")

        self._session.commit(self._session.check(rows()))

    def predict_one(
        self, x: object, *, task: Label | None = None, reject: float | None = None
    ) -> Any:
        """The likeliest label, the number or the written answer; None before any learning.

        For `target="labels"` it is a list, the likeliest first, and empty before any learning.
        With `reject=0.05`, it is None for a sample stranger than all but 5% of the recent ones.
        """
        with self._session.turn:
            return self._session.answer_one(x, _as_task(task), reject)

    @_in_turn
    def predict_proba_one(self, x: object, *, task: Label | None = None) -> dict[Label, float]:
        """A probability for each label seen so far."""
        self._session.require_probabilities()
        rows = self._session.decode_one(x, _as_task(task))
        classes = self._session.classes
        return {} if rows is None else dict(zip(classes, rows[0].tolist(), strict=True))

    @_in_turn
    def predict_many(
        self, xs: Iterable[Any], *, task: Label | None = None, reject: float | None = None
    ) -> list[Any]:
        """`predict_one` for each of `xs`, in batches."""
        return [answer.value for answer in self._answers(xs, task, reject, in_full=False)]

    @_in_turn
    def predict_proba_many(
        self, xs: Iterable[Any], *, task: Label | None = None
    ) -> list[dict[Label, float]]:
        """`predict_proba_one` for each of `xs`, in batches."""
        self._session.require_probabilities()
        return [answer.probabilities for answer in self._answers(xs, task, None, in_full=True)]

    @_in_turn
    def threshold(
        self, label: Label, *, precision: float | None = None, recall: float | None = None
    ) -> float | None:
        """The probability from which to act on this label, to reach a precision or a recall.

        It goes by the recent answers that were made before their labels came. It is None if no
        probability reaches it.
        """
        return threshold(self._session.state, label, precision, recall)

    def predict_interval_one(
        self, x: object, coverage: float = 0.9, *, task: Label | None = None
    ) -> tuple[float, float] | None:
        """For numbers: a range that holds this share of the targets; None before any learning.

        Its ends are infinite until enough errors are known, such as nine for a coverage of 0.9.
        """
        with self._session.turn:
            return interval(self._session, x, _as_task(task), coverage)

    @_in_turn
    def explain(
        self, x: object, *, label: Label | None = None, task: Label | None = None
    ) -> dict[Any, float]:
        """Each field's or word's contribution to the answer, or to `label`, the largest first.

        It is in the target's units or in log-odds, and is measured from the average sample.
        """
        return explain(self._session, x, label, _as_task(task))

    @_in_turn
    def importances(self) -> dict[Any, float]:
        """Each field's or word's share in the answers to the newest samples, the largest first."""
        return importances(self._session)

    @_in_turn
    def wants_label(self, x: object, share: float = 0.1, *, task: Label | None = None) -> bool:
        """True for about that share of the samples asked about: those that it doubts the most.

        It ranks each among the last that it was asked about, so ask once about each sample.
        """
        return self._session.wants_label(x, _as_task(task), share)

    @_in_turn
    def relabel(self, key: Key, label: Label | Collection[Label] | float) -> int:
        """Give the stored samples with this key another target. Returns how many they are."""
        return self._correct("relabel", key=key, label=label)

    @_in_turn
    def forget(self, *, keys: Iterable[Key] | None = None, label: Label | None = None) -> int:
        """Remove the stored samples with these keys, or a whole class. Returns how many they were.

        An adapter of the default that trained on them is replaced soon; other trained weights keep
        their influence. A class is never predicted again, until it is taught. Samples with lists
        of labels just lose that label.
        """
        return self._correct("forget", keys=keys, label=label)

    @_in_turn
    def rename(self, old: Label, new: Label) -> None:
        """Give a class another label. If that one exists already, the two classes merge."""
        self._correct("rename", old=old, new=new)

    @_in_turn
    def neighbours(self, x: object, count: int = 5) -> list[Neighbour]:
        """The most similar stored samples, the nearest first. It may run the network on all."""
        return neighbours(self._session, x, count)

    @_in_turn
    def samples(self) -> Iterator[tuple[Any, Any, Key | None]]:
        """The stored samples as `(x, y, key)`, in a form that `learn_one` takes.

        A text comes word for word, and an image as a uint8 array that fits the network's input.
        """
        return samples(self._session.state)

    @_in_turn
    def refit(
        self,
        *,
        backbone: str | nn.Module | None = None,
        budget: BudgetLike = None,
        settings: Mapping[str, Any] | None = None,
    ) -> "Learner":
        """A new learner, taught just the stored samples, so that forgotten ones have no influence.

        Each brings the budget's FLOPs. What is left out stays as it is, but your own module must be
        passed again.
        """
        return Learner(refitted(self._session.state, backbone, budget, settings))

    @_in_turn
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one checkpoint file, replacing any old one atomically."""
        write_checkpoint(path, {"learner": self._session.state.snapshot()})

    @_in_turn
    def export(self, folder: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write the model to a new folder: as "onnx" or, for adapters, as "peft" or "merged".

        The default is "peft" where the learner can be written so, and otherwise "onnx".
        """
        export(self._session.state, Path(folder), format)

    @_in_turn
    def draw_tree(self) -> str:
        """The tree of stored segments as text, for `tree-lora` and `tree-sar`."""
        return self._finding("tree", "has no tree")

    @_in_turn
    def grown_tasks(self) -> list[dict[str, Any]]:
        """For `artihippo`, each task's path and what it added. The last task is still open."""
        return self._finding("growth", "grows no network")

    @_in_turn
    def draw_growth(self, path: str | os.PathLike[str]) -> None:
        """Save a picture of `grown_tasks`, in the format that the path's suffix names."""
        if not (tasks := self.grown_tasks()):
            raise InvalidValueError("the learner has learned nothing yet")
        save_figure(module(PICTURED["growth"]).figure(tasks), Path(path))

    def _answers(self, xs: Any, task: object, reject: float | None, in_full: bool) -> list[Answer]:
        session = self._session
        table = reject is None and session.answering_path and type(xs) is not list and as_table(xs)
        return session.answers(table or several(session, xs), _as_task(task), reject, in_full)

    def _finding(self, key: str, lack: str) -> Any:
        if (found := self._session.finding(key)) is None:
            raise InvalidValueError(f"{self._session.state.config.recipe} {lack}")
        return found

    def _correct(self, action: str, **given: Any) -> int:
        return Correction.checked(action, given).apply(self._session.state)


def several(session: Session, xs: Iterable[Any]) -> Iterable[Any]:
    state = session.state
    # The rows of one colour image would otherwise pass for narrow grey images.
    one_array = isinstance(xs, np.ndarray) and xs.ndim == 3 and xs.shape[2] in (1, 3, 4)
    if (
        one_array
        or isinstance(xs, Image.Image | Mapping | str)
        or not isinstance(rows := state.kinds[0].rows(xs), Iterable)
    ):
        noun = state.kinds[0].noun
        raise InvalidTypeError(
            f"xs must hold several {noun}s; use the _one methods for a single {noun}"
        )
    return rows


def session_of(learner: Learner) -> Session:
    return learner._session


def _weights_for(samples: int, weights: Any) -> np.ndarray:
    if weights is None:
        return np.ones(samples)
    if not (isinstance(weights, Iterable) or hasattr(weights, "__arrow_c_stream__")):
        raise InvalidTypeError("weights must list a weight for each sample")
    if len(masses := as_weights(as_list(one_column(weights, "weights")))) != samples:
        raise InvalidValueError(f"got {samples} labels but {len(masses)} weights")
    return masses


def _as_task(task: object) -> Label | None:
    return None if task is None else as_label(task, "task")


def _as_key(key: object) -> Key | None:
    return None if key is None else as_key(key)
