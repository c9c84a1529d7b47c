"""The one way in to a learner. What `check` accepts, `commit` cannot refuse."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.host import own_modes
from streamcl.core.prompt import Prompt
from streamcl.core.state import State
from streamcl.engine.loop import NOTHING_PROMISED, Engine
from streamcl.engine.predict import Prediction
from streamcl.engine.space import Promise
from streamcl.learner.built import Built
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import check_share
from streamcl.samples.keys import Key, packed_key
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label

#: In place of an input or a target that is still to come.
ABSENT = object()
#: At this many classes, a learner warns if nearly every sample has brought a new one.
MANY_LABELS = 100


class Row(NamedTuple):
    """A sample as it was given. Its task and its key have been checked."""

    x: Any
    y: Any
    task: Label | None = None
    key: Key | None = None


class Checked(NamedTuple):
    built: Built
    samples: list[Encoded]
    promise: Promise


class Session:
    """The public learner, a run, the runner and the server each hold one."""

    def __init__(self, built: Built) -> None:
        self.built = built
        #: Gives another learner for the first input, in place of the one that it was made with.
        self.choose: Callable[[Any], Built] | None = None
        #: Set where samples are accepted some time before they are committed.
        self.promised: Promise | None = None
        self.turn: Any = None

    def check(self, rows: Iterable[Row]) -> Checked:
        """All or none. It changes nothing."""
        checked = self._draft(rows, NOTHING_PROMISED)
        if checked.built.engine and checked.promise is not NOTHING_PROMISED:
            checked.built.engine.check_room(checked.promise)
        return checked

    def settle(self, checked: Checked) -> None:
        """Take the network that was built for these, and learn nothing."""
        if checked.built is not self.built:
            self.built = checked.built
            self.share(self.turn)

    def share(self, turn: Any) -> None:
        """Let other threads predict during updates, holding the lock `turn`; None ends that."""
        self.turn = turn
        if (engine := self.built.engine) and engine.weights.turn is not turn:
            with own_modes():
                engine.share(turn)

    def commit(self, checked: Checked, earns: bool = True) -> None:
        self.settle(checked)
        engine = self.built.engine
        with own_modes():
            for sample in checked.samples:
                assert engine
                classes = len(engine.space.labels)
                engine.learn(sample, self.promised or checked.promise, earns)
                if classes + 1 == len(engine.space.labels) == MANY_LABELS:
                    _warn_of_numbers(engine)

    @contextmanager
    def promising(self, rows: Iterable[Row], turn: Any) -> Iterator[None]:
        """Check samples that will wait in a queue, and keep their room unless the block raises.

        Another thread commits meanwhile, holding the lock `turn`. Few samples need to wait for it.
        """
        before = self.built, self.promised
        built, _, promise = self._draft(rows, self.promised or Promise(queued=True))
        if built.engine and (built is not self.built or promise is not self.promised):
            with turn:
                built.engine.check_room(promise)
                self.built, self.promised = built, promise
                self.share(self.turn)
        try:
            yield
        except BaseException:
            with turn:
                self.built, self.promised = before
            raise

    def prediction(self, task: Label | None = None) -> Prediction | None:
        """None until a classifier has a class."""
        if not (
            (engine := self.built.engine) and (engine.space.labels or self.built.target.writes)
        ):
            return None
        return engine.schedule.prediction(task)

    def require_classes(self) -> None:
        if not self.built.target.classifies:
            kind = "that writes" if self.built.target.writes else "of numbers"
            raise InvalidTypeError(f"a learner {kind} has no probabilities; use predict_one")

    def answered(
        self, xs: Iterable[Any], task: Label | None, reject: float | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """A batch at a time: its probabilities or numbers and, with `reject`, which are strange."""
        inputs, current = map(self.read, xs), self.prediction(task)
        if reject is not None:
            self._check_reject(reject)
        if not current:
            return ((np.empty((1, 0)), None) for _ in inputs)
        if not reject:
            return ((current.answer(batch), None) for batch in current.batches(inputs))
        assert self.built.engine and self.built.engine.watcher  # noqa: PT018
        familiarity = self.built.engine.watcher.familiarity
        return (
            (current.finished(outputs), familiarity.distances(places) > familiarity.limit(reject))
            for places, outputs, _ in map(current.examined, current.batches(inputs))
        )

    def answered_one(self, x: object, task: Label | None) -> np.ndarray:
        """`answered` for one sample, by the shortest way."""
        values, current = self.read(x), self.prediction(task)
        return current.answer_one(values) if current else np.empty((1, 0))

    def answers(self, xs: Iterable[Any], task: Label | None, reject: float | None) -> list[Any]:
        """For each, its label, number or text; None if it is strange, or nothing is known yet."""
        if self.built.target.writes and reject is None:
            return self.written(xs)
        answers: list[Any] = []
        for rows, strange in self.answered(xs, task, reject):
            answers += self.chosen(rows, strange)
        return answers

    def chosen(self, rows: np.ndarray, strange: np.ndarray | None) -> list[Any]:
        """The answers in one batch of `answered`."""
        if not (rows.shape[1] and (engine := self.built.engine)):
            return [None] * len(rows)
        if self.built.target.classifies:
            found = [engine.space.labels.labels[index] for index in rows.argmax(1).tolist()]
        else:
            found = rows[:, 0].tolist()
        if strange is None:
            return found
        return [None if refused else answer for answer, refused in zip(found, strange, strict=True)]

    def written(self, xs: Iterable[Any]) -> list[str]:
        current = self.prediction()
        assert current
        return [
            text for batch in current.batches(map(self.read, xs)) for text in current.written(batch)
        ]

    def _check_reject(self, share: float) -> None:
        check_share("reject", share)
        blueprint, writes = self.built.blueprint, self.built.target.writes
        if (watching := getattr(blueprint.settings, "watching", None)) is None or writes:
            subject = "a learner that writes" if writes else blueprint.recipe
            raise InvalidValueError(f"{subject} cannot reject samples")
        if not watching:
            example = "True" if isinstance(watching, bool) else "0.05"
            raise InvalidValueError(
                f"this {blueprint.recipe} learner does not watch its stream, so it cannot reject "
                f"samples; make one with the setting watching={example}"
            )

    def read(self, x: object) -> np.ndarray:
        return self.built.read(x)[1]

    @own_modes()
    def finding(self, key: str) -> Any:
        """What the method tells about itself under this key, or None."""
        find = RECIPES[self.built.blueprint.recipe].findings.get(key)
        return find and find(self.built.engine)

    def snapshot(self) -> State:
        """What a checkpoint holds. It shares tensors with the live learner."""
        built = self.built
        saved: State = {"blueprint": built.blueprint.as_data()}
        if description := built.backbone.description:
            saved["description"] = description
        if not (engine := built.engine):
            return saved | {"backbone": dict(built.backbone.module.state_dict())}
        return saved | {"input_size": engine.inputs.shape[:2], "state": engine.state_dict()}

    def _draft(self, rows: Iterable[Row], behind: Promise) -> Checked:
        """Every refusal but that for room."""
        built, samples, firsts = self.built, [], dict[str, Any]()
        for x, y, task, key in rows:
            fields, cut = {}, False
            if x is not ABSENT:
                if self.choose and not (built.engine or firsts):
                    built = self.choose(x)
                kind, fields[INPUTS], cut = built.read(x)
                firsts.setdefault(kind.name, (kind, fields[INPUTS]))
            samples.append((fields, cut, x if isinstance(x, str | Prompt) else "", y, task, key))
        encoded = []
        for fields, cut, text, y, task, key in samples:  # The first input may choose their reader.
            read = Encoded({}, None) if y is ABSENT else built.target.read(y, task, text)
            packed = b"" if key is None else packed_key(key)
            encoded.append(Encoded(fields | read.fields, read.group, task, cut or read.cut, packed))
        if len(firsts) > 1:
            raise InvalidTypeError(
                "a learner takes images or features, and these samples hold both"
            )
        if firsts and not built.engine:
            built = built.settled(*firsts.popitem()[1])
        promise = built.engine.promise(encoded, behind) if built.engine else behind
        return Checked(built, encoded, promise)


def _warn_of_numbers(engine: Engine) -> None:
    if engine.schedule.target.classifies and engine.ledger.samples <= 1.25 * MANY_LABELS:
        warnings.warn(
            f"{MANY_LABELS} of the first {engine.ledger.samples} samples each brought a new class. "
            'If the labels are amounts, create the learner with target="number"',
            stacklevel=4,
        )
