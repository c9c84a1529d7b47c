"""The one way in to a learner. What `check` accepts, `commit` cannot refuse."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from streamcl.core.chat import is_chat
from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_share
from streamcl.core.host import default_torch_modes
from streamcl.core.prompt import Prompt
from streamcl.engine.byte_budget import Reservation
from streamcl.engine.loop import NOTHING_RESERVED, Engine
from streamcl.engine.model.weights import SharedLock
from streamcl.engine.predictor import Predictor
from streamcl.learner import switching, widening
from streamcl.learner.state import LearnerState
from streamcl.samples.keys import Key, packed_key
from streamcl.samples.kind import INPUTS, Encoded, KeptKind
from streamcl.samples.labels import Label
from streamcl.samples.tables import MixedTable, Table, as_table

#: In place of an input or a target that is still to come.
ABSENT = object()
#: At this many classes, a learner warns if nearly every sample has brought a new one.
MANY_LABELS = 100
#: So many samples that are about to be learned are encoded together.
FORESEEN = 32


class Row(NamedTuple):
    """A sample as it was given. Its task, its key and its weight have been checked."""

    x: Any
    y: Any
    task: Label | None = None
    key: Key | None = None
    weight: float = 1.0


class Checked(NamedTuple):
    state: LearnerState
    samples: list[Encoded]
    reservation: Reservation


class Answer(NamedTuple):
    #: A label, a number or a text; None if the sample is strange, or nothing is known yet.
    value: Any
    #: Empty for any learner but a classifier.
    probabilities: dict[Label, float]


class Session:
    """The public learner, a run, the runner and the server each hold one."""

    def __init__(self, state: LearnerState) -> None:
        self.state = state
        #: Gives another learner for the first input, in place of the one that it was made with.
        self.choose: Callable[[Any], LearnerState] | None = None
        #: Set where samples are accepted some time before they are committed.
        self.reserved: Reservation | None = None
        self.lock: SharedLock | None = None
        #: Held by each call of the public learner.
        self.turn = threading.RLock()

    @property
    def classes(self) -> list[Label]:
        return self.state.target.classes(self.state.engine.labels if self.state.engine else ())

    @property
    def samples(self) -> int:
        return self.state.engine.ledger.samples if self.state.engine else 0

    def check(self, rows: Iterable[Row]) -> Checked:
        """All or none. It changes nothing."""
        checked = self._draft(rows, NOTHING_RESERVED)
        if checked.state.engine and checked.reservation is not NOTHING_RESERVED:
            checked.state.engine.check_room(checked.reservation)
        return checked

    def settle(self, checked: Checked) -> None:
        """Take the network that was built for these, and learn nothing."""
        if checked.state is not self.state:
            self.state = checked.state
            self.share(self.lock)

    def share(self, lock: SharedLock | None) -> None:
        """Let other threads predict during updates, holding the lock `lock`; None ends that."""
        self.lock = lock
        if (engine := self.state.engine) and engine.weights.lock is not lock:
            with default_torch_modes():
                engine.share(lock)

    def set_horizon(self, horizon: int) -> None:
        """In place of the one that it was created with."""
        config = self.state.config.with_horizon(horizon)
        self.state = replace(self.state, config=config)
        self.follow(horizon, asked_for=True)

    def follow(self, horizon: int, asked_for: bool = False) -> None:
        """Score the next samples at this horizon. Unasked, no backbone runs once more for it."""
        engine, config = self.state.engine, self.state.config
        if engine and config.takes_a_horizon and (asked_for or engine.readers.are_cheap):
            with default_torch_modes():
                engine.set_horizon(horizon, self.reserved)

    def commit(self, checked: Checked, earns: bool = True) -> None:
        self.settle(checked)
        with default_torch_modes():
            samples = [sample for sample in checked.samples if sample.weight]
            for place, sample in enumerate(samples):
                engine = self.state.engine
                assert engine
                if self.state.config.backbone != checked.state.config.backbone:
                    sample = self._read_again(sample)
                elif len(samples) > 1 and place % FORESEEN == 0 and engine.schedule.foresees:
                    ahead = samples[place : place + FORESEEN]
                    engine.schedule.foresee([one.fields[INPUTS] for one in ahead])
                if engine.wanted.weights:
                    sample = engine.wanted.weighed(sample)
                classes, columns = len(engine.byte_budget.labels), engine.inputs.taken_columns()
                reserved = self.reserved or checked.reservation
                (self.state.compiled or engine).learn(sample, reserved, earns)
                if classes + 1 == len(engine.byte_budget.labels) == MANY_LABELS:
                    _warn_of_numbers(engine)
                if self.state.config.switches:
                    self.state = switching.after(self.state, sample)
                    self.share(self.lock)
                elif engine.inputs.vocabulary:
                    has_more = engine.inputs.taken_columns() > columns
                    self.state = widening.after(self.state, sample, has_more, reserved)
                    self.share(self.lock)

    def _read_again(self, sample: Encoded) -> Encoded:
        """By the tokenizer of the encoder that has taken over since it was checked."""
        (kind,) = self.state.kinds
        assert issubclass(kind, KeptKind)
        values, cut = kind.read(kind.unpacked(sample.source), self.state.backbone)
        return sample._replace(fields=sample.fields | {INPUTS: values}, cut=cut)

    @contextmanager
    def reserving(self, rows: Iterable[Row], lock: SharedLock) -> Iterator[None]:
        """Check samples that will wait in a queue, and keep their room unless the block raises.

        Another thread commits meanwhile, holding the lock `lock`. Few samples need to wait for it.
        """
        before, reserved = self.state, self.reserved
        state, _, reservation = self._draft(rows, reserved or Reservation(queued=True))
        if state.engine and not (before.engine and reservation is self.reserved):
            with lock:
                state = self.state if before.engine else state  # It may have switched its encoder.
                assert state.engine
                state.engine.check_room(reservation)
                self.state, self.reserved = state, reservation
                self.share(self.lock)
        try:
            yield
        except BaseException:
            with lock:
                self.state, self.reserved = self.state if before.engine else before, reserved
            raise

    def predictor(self, task: Label | None = None) -> Predictor | None:
        """None until a classifier has a class."""
        if not (
            (engine := self.state.engine)
            and (engine.byte_budget.labels or self.state.target.generative)
        ):
            return None
        return engine.schedule.predictor(task)

    def require_probabilities(self) -> None:
        if not (target := self.state.target).has_labels():
            raise InvalidTypeError(f"{target.subject} has no probabilities; use predict_one")

    def require_embeddings(self) -> None:
        config, target = self.state.config, self.state.target
        if target.generative or not config.method.correctable:
            subject = target.subject if target.generative else config.recipe
            raise InvalidValueError(f"{subject} has no one space of features to find neighbours in")

    def decode_one(self, x: object, task: Label | None, asked: bool = True) -> np.ndarray | None:
        """Its row of probabilities or its number, by the shortest way; None before any learning."""
        if path := self.answering_path:
            if not path.answer_plain(x):
                path.answer(self.read(x, asked))
            return path.row[None].copy()
        values, current = self.read(x, asked), self.predictor(task)
        return current.answer_one(values) if current else None

    @property
    def answering_path(self) -> Any:
        """The compiled one, once there is something to answer by."""
        return (path := self.state.compiled) and path.engine.byte_budget.labels.labels and path

    def answer_one(
        self, x: object, task: Label | None, reject: float | None, asked: bool = True
    ) -> Any:
        if reject is None and (path := self.answering_path) and path.answer_plain(x):
            return path.value
        if reject is not None or self.state.target.generative:
            return self.answers([x], task, reject)[0].value
        row, engine = self.decode_one(x, task, asked), self.state.engine
        if not engine or row is None:
            return self.state.target.blank()
        return engine.target.answers(row, engine.labels)[0]

    def answer_in_full(self, x: object, task: Label | None, asked: bool = True) -> Answer:
        """By the shortest way that gives its probabilities too."""
        if (target := self.state.target).generative:
            return Answer(self.answer_one(x, task, None, asked), {})
        row = self.decode_one(x, task, asked)
        return Answer(target.blank(), {}) if row is None else self.as_answers(row, True)[0]

    def answers(
        self, xs: Any, task: Label | None, reject: float | None, in_full: bool = False
    ) -> list[Answer]:
        """They have their probabilities only `in_full`."""
        if reject is None and (path := self.answering_path):
            table = xs if isinstance(xs, Table) else as_table(xs)
            if table and (not isinstance(table, MixedTable) or path.takes(table, is_asked=True)):
                return self.as_answers(self._decode_table(table), in_full)
            xs = map(table.sample, range(len(table))) if table else xs
            found = (self.answer_in_full(x, task) for x in xs)
            return list(found) if in_full else [Answer(value, {}) for value, _ in found]
        inputs, current, engine = map(self.read, xs), self.predictor(task), self.state.engine
        if reject is not None:
            check_share("reject", reject)
            self.state.config.require_watching("reject samples")
        if not (current and engine):
            return [Answer(self.state.target.blank(), {}) for _ in inputs]
        batches = current.batches(inputs)
        if engine.target.generative:
            return [Answer(text, {}) for batch in batches for text in current.generate(batch)]
        answers, classes = [], self.classes if in_full else []
        for batch in batches:
            if reject and engine.monitor:
                examined, novelty = current.examined(batch), engine.monitor.novelty
                rows = current.mixed(examined)
                strange = engine.monitor.strangeness(examined.embeddings) > novelty.limit(reject)
            else:
                rows, strange = current.answer(batch), np.zeros(len(batch), np.bool_)
            values = engine.target.answers(rows, engine.labels)
            for value, row, refused in zip(values, rows.tolist(), strange, strict=True):
                shares = dict(zip(classes, row, strict=False))
                answers.append(Answer(None if refused else value, shares))
        return answers

    def as_answers(self, rows: np.ndarray, in_full: bool) -> list[Answer]:
        """From what `decode_one` gives, for several samples."""
        engine = self.state.engine
        assert engine
        values, classes = engine.target.answers(rows, engine.labels), self.classes * in_full
        if not (classes and engine.target.has_labels()):
            return [Answer(value, {}) for value in values]
        shares = (dict(zip(classes, row, strict=True)) for row in rows.tolist())
        return list(map(Answer, values, shares))

    def _decode_table(self, table: Table) -> np.ndarray:
        start, parts = 0, list[Any]()
        while start < len(table):
            rows = self.answering_path.answer_table(table, start)
            parts.append(rows if len(rows) else self.decode_one(table.sample(start), None))
            start += len(rows) or 1
        return np.concatenate(parts)

    def wants_label(self, x: object, task: Label | None, share: float) -> bool:
        if not (isinstance(share, Real) and share == 1):
            check_share("share", share)
        if (target := self.state.target).generative:
            raise InvalidValueError(f"{target.subject} cannot tell which samples are worth a label")
        row, engine = self.decode_one(x, task), self.state.engine
        if not engine or row is None:
            return share > 0
        if (doubt := engine.target.doubt(row[0])) is None:  # A strange sample tells the most.
            current, doubt = engine.schedule.predictor(task), 0
            if engine.monitor:
                embeddings = current.examined([engine.inputs.reduced(self.read(x))]).embeddings
                doubt = math.log(engine.monitor.strangeness(embeddings).clip(0).item() + 1e-30)
        if not engine.schedule.survey:
            return engine.doubts.wants(doubt, share)
        if (weight := engine.doubts.drawn(doubt, share)) and self.state.config.method.weighs:
            engine.wanted.add(self.read(x), weight)
        return weight > 0

    def read(self, x: object, asked: bool = True) -> np.ndarray:
        """A question. One that nobody has `asked`, but is only scored, may have any keys."""
        values, engine = self.state.inputs.read(x)[1], self.state.engine
        if asked and engine and engine.inputs.key_names:
            engine.inputs.check_question(engine.inputs.names_in(x))
        return values

    @default_torch_modes()
    def finding(self, key: str) -> Any:
        """What the method tells about itself under this key, or None."""
        find = self.state.config.method.findings.get(key)
        return find and find(self.state.engine)

    def _draft(self, rows: Iterable[Row], behind: Reservation) -> Checked:
        """Every refusal but that for room."""
        state, samples, firsts = self.state, [], dict[str, Any]()
        for row in rows:
            x, fields, cut, source, names = row.x, {}, False, b"", ()
            if x is not ABSENT:
                if not (state.engine or firsts):
                    state = (self.choose(x) if self.choose else state).for_first(x)
                kind, fields[INPUTS], cut = state.inputs.read(x)
                firsts.setdefault(kind.name, (kind, fields[INPUTS]))
                names = kind.names_in(x)
                if state.config.method.keeps_inputs and issubclass(kind, KeptKind):
                    source = kind.source(x)
            text = x if isinstance(x, str | Prompt) or is_chat(x) else ""
            samples.append((fields, cut, (source, names), text, row[1:]))
        encoded = []
        # Targets come second, since the first input may pick their reader.
        for fields, cut, beside, text, (y, task, key, weight) in samples:
            if weight != 1 and not state.config.method.weighs:
                raise InvalidValueError(
                    f"{state.config.recipe} cannot use weights; default and kernel can"
                )
            read = Encoded({}, None) if y is ABSENT else state.target.read(y, task, text)
            packed = b"" if key is None else packed_key(key)
            fields, cut = fields | read.fields, cut or read.cut
            encoded.append(
                Encoded(fields, read.group, task, cut, packed, read.more, *beside, weight)
            )
        if len(firsts) > 1:
            raise InvalidTypeError(
                f"a learner takes {' or '.join(firsts)}, and these samples hold both"
            )
        if firsts and not state.engine:
            state = state.materialize(*firsts.popitem()[1])
        reservation = state.engine.reservation(encoded, behind) if state.engine else behind
        return Checked(state, encoded, reservation)


def _warn_of_numbers(engine: Engine) -> None:
    if engine.target.classifies and engine.ledger.samples <= 1.25 * MANY_LABELS:
        warnings.warn(
            f"{MANY_LABELS} of the first {engine.ledger.samples} samples each brought a new class. "
            'If the labels are amounts, create the learner with target="number"',
            stacklevel=4,
        )
