"""The one way in to a learner. What `check` accepts, `commit` cannot refuse."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_share
from streamcl.core.host import own_modes
from streamcl.core.prompt import Prompt
from streamcl.engine.loop import NOTHING_PROMISED, Engine
from streamcl.engine.predict import Prediction
from streamcl.engine.space import Promise
from streamcl.engine.weights import SharedLock
from streamcl.learner.built import Built
from streamcl.recipes.settings import MonitorSettings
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


class Answer(NamedTuple):
    #: A label, a number or a text; None if the sample is strange, or nothing is known yet.
    value: Any
    #: Empty for any learner but a classifier.
    probabilities: dict[Label, float]


class Session:
    """The public learner, a run, the runner and the server each hold one."""

    def __init__(self, built: Built) -> None:
        self.built = built
        #: Gives another learner for the first input, in place of the one that it was made with.
        self.choose: Callable[[Any], Built] | None = None
        #: Set where samples are accepted some time before they are committed.
        self.promised: Promise | None = None
        self.turn: SharedLock | None = None

    @property
    def classes(self) -> list[Label]:
        return self.built.target.classes(self.built.engine.labels if self.built.engine else ())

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

    def share(self, turn: SharedLock | None) -> None:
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
    def promising(self, rows: Iterable[Row], turn: SharedLock) -> Iterator[None]:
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

    def require_probabilities(self) -> None:
        if not (target := self.built.target).classifies:
            raise InvalidTypeError(f"{target.subject} has no probabilities; use predict_one")

    def require_embeddings(self) -> None:
        blueprint, target = self.built.blueprint, self.built.target
        if target.writes or not blueprint.method.correctable:
            subject = target.subject if target.writes else blueprint.recipe
            raise InvalidValueError(f"{subject} has no one space of features to find neighbours in")

    def decode_one(self, x: object, task: Label | None) -> np.ndarray | None:
        """Its row of probabilities or its number, by the shortest way; None before any learning."""
        values, current = self.read(x), self.prediction(task)
        return current.answer_one(values) if current else None

    def answer_one(self, x: object, task: Label | None, reject: float | None) -> Any:
        if reject is not None or self.built.target.writes:
            return self.answers([x], task, reject)[0].value
        row, engine = self.decode_one(x, task), self.built.engine
        return engine.target.answers(row, engine.labels)[0] if engine and row is not None else None

    def answers(
        self, xs: Iterable[Any], task: Label | None, reject: float | None, in_full: bool = False
    ) -> list[Answer]:
        """They have their probabilities only `in_full`."""
        inputs, current, engine = map(self.read, xs), self.prediction(task), self.built.engine
        if reject is not None:
            self._check_reject(reject)
        if not (current and engine):
            return [Answer(None, {}) for _ in inputs]
        batches = current.batches(inputs)
        if engine.target.writes:
            return [Answer(text, {}) for batch in batches for text in current.generate(batch)]
        answers, classes = [], self.classes if in_full else []
        for batch in batches:
            if reject and engine.watcher:
                (places, outputs, _), familiarity = (
                    current.examined(batch),
                    engine.watcher.familiarity,
                )
                rows = current.finished(outputs)
                strange = familiarity.distances(places) > familiarity.limit(reject)
            else:
                rows, strange = current.answer(batch), np.zeros(len(batch), np.bool_)
            values = engine.target.answers(rows, engine.labels)
            for value, row, refused in zip(values, rows.tolist(), strange, strict=True):
                shares = dict(zip(classes, row, strict=False))
                answers.append(Answer(None if refused else value, shares))
        return answers

    def _check_reject(self, share: float) -> None:
        check_share("reject", share)
        blueprint, target = self.built.blueprint, self.built.target
        if target.writes or not isinstance(settings := blueprint.settings, MonitorSettings):
            subject = target.subject if target.writes else blueprint.recipe
            raise InvalidValueError(f"{subject} cannot reject samples")
        if not settings.watching:
            raise InvalidValueError(
                f"this {blueprint.recipe} learner does not watch its stream, so it cannot reject "
                f"samples; make one with the setting watching={settings.monitors_inline or 0.05}"
            )

    def read(self, x: object) -> np.ndarray:
        return self.built.inputs.read(x)[1]

    @own_modes()
    def finding(self, key: str) -> Any:
        """What the method tells about itself under this key, or None."""
        find = self.built.blueprint.method.findings.get(key)
        return find and find(self.built.engine)

    def _draft(self, rows: Iterable[Row], behind: Promise) -> Checked:
        """Every refusal but that for room."""
        built, samples, firsts = self.built, [], dict[str, Any]()
        for x, y, task, key in rows:
            fields, cut = {}, False
            if x is not ABSENT:
                if self.choose and not (built.engine or firsts):
                    built = self.choose(x)
                kind, fields[INPUTS], cut = built.inputs.read(x)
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
            built = built.materialize(*firsts.popitem()[1])
        promise = built.engine.promise(encoded, behind) if built.engine else behind
        return Checked(built, encoded, promise)


def _warn_of_numbers(engine: Engine) -> None:
    if engine.target.classifies and engine.ledger.samples <= 1.25 * MANY_LABELS:
        warnings.warn(
            f"{MANY_LABELS} of the first {engine.ledger.samples} samples each brought a new class. "
            'If the labels are amounts, create the learner with target="number"',
            stacklevel=4,
        )
