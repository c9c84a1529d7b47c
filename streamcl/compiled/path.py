"""Predicting and learning in one compiled call each, on the engine's own state.

The general engine still takes the few samples that change the state's structure, such as one of a
new class, makes surveys, and looks into changes of rule. Which way a sample goes depends only on
it and on the state, so the results are the same one at a time, in a batch, and after a restart.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np

from streamcl.compiled.binding import Binding
from streamcl.compiled.kernels.loop import run
from streamcl.compiled.kernels.numerics import SUBSTITUTES
from streamcl.compiled.layout import (
    ANSWER,
    BOUND,
    EXAMINE,
    GENERAL,
    LEARN,
    NOT_FINITE,
    PLACES,
    RESOLVE,
    RESOLVED,
    SHOW,
    SPEND,
)
from streamcl.compiled.native import fused
from streamcl.core.errors import DivergedError
from streamcl.core.host import ExactArithmetic, default_torch_modes
from streamcl.core.interrupts import uninterrupted
from streamcl.engine.byte_budget import Reservation
from streamcl.engine.predictor import NOT_FINITE_ANSWER
from streamcl.samples.features import CODE, ENTRY, name_hashes, names_in
from streamcl.samples.keys import MAX_KEY_NBYTES, key_hash
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.tables import WIDE_ENTRY, Names

#: The types whose values are read as they are.
PLAIN_TYPES = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32))
_MIN_GIVEN = 64
_SAMPLES, _GIVEN, _GAPS, _EARNS, _DONE, _BEST, _STARTS, _KEY, _KEY_LENGTH, _KEY_HASHES = map(
    PLACES.__getitem__,
    "samples given gaps earns done best starts key key_length key_hashes".split(),
)


@cache
def fused_loop() -> Callable[..., int]:
    return fused(run, SUBSTITUTES)


class CompiledPath:
    """Like the engine, it takes one call at a time."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.run = engine, fused_loop()
        self.columns, self.has_tokens = engine.inputs.columns, bool(engine.inputs.vocabulary)
        self.is_keyed, self.has_amounts = hasattr(self.columns, "places"), engine.target.has_amounts
        self.classifies, self.key_names = engine.target.classifies, engine.inputs.key_names
        self._weighing = engine.memory.weighing
        self._revision, self._most_given = -1, _MIN_GIVEN
        #: Those of the last plain sample.
        self._names: Names | None = None
        #: For one sample: its entries' start and end, then its key's hash, and then its key.
        self._own = np.zeros(3 + MAX_KEY_NBYTES // 8 + 1, np.int64)
        self._own_address, self._key = self._own.ctypes.data, self._own[3:].data.cast("B")

    def answer_plain(self, x: Any) -> bool:
        """For a dict or a vector of plain numbers. If it returns True, see `row` and `value`."""
        return self._pack(x, 0) and self._answer(self._values, self._answers, 1)

    def answer(self, values: np.ndarray) -> bool:
        """For any sample that has been read."""
        self._prepare(len(values))
        return self._answer(self._put(values), self._answers, 1)

    def bounded(self, values: np.ndarray, coverage: float) -> list[float]:
        """For numbers: the answer, and half the width of its interval."""
        self._prepare(len(values))
        found = np.array([0, coverage], float)
        self._answer(self._put(values), found.ctypes.data, 1, BOUND)
        return found.tolist()

    @property
    def value(self) -> Any:
        """The last answer, as the user gets it."""
        if self.classifies:
            return self.engine.labels[self._words[_BEST]]
        if self.has_amounts:
            return self.row.item()
        return self.engine.target.answers(self.row[None], self.engine.labels)[0]

    def learn_plain(self, x: Any, y: Any, key: bytes = b"", weight: float = 1.0) -> bool:
        """For a sample of plain numbers, with a plain target. False if it did not take it."""
        indices = self.engine.byte_budget.labels.indices
        if self.has_amounts:
            target = y if indices and type(y) in PLAIN_TYPES else None
        elif self.classifies and type(y) in (str, int, bool, np.int64, np.bool_):
            target = indices.get(y)
        else:
            return False
        if not (
            target is not None
            and (not key or len(key) <= self.engine.memory.store.key_width)
            and (weight == 1 or (weight and self._weighing.is_on))
            and not self.engine.wanted.weights
            and self._pack(x, target)
        ):
            return False
        return self._learn_packed(x, key, weight)

    def learn(self, sample: Encoded, reservation: Reservation, earns: bool = True) -> None:
        """As `Engine.learn`."""
        engine, values = self.engine, sample.fields[INPUTS]
        if self._takes(sample) and not self._brings_columns(values):
            self._prepare(len(values))
            self._put_target(sample)
            self._put_key(sample.key)
            address, before = self._put(values), self._words[_SAMPLES]
            try:
                if self._learn(address, self._target, 1, sample.weight, earns):
                    return
            finally:
                if self.key_names and self._words[_SAMPLES] > before:
                    self.key_names.see(sample.names)
        engine.learn(sample, reservation, earns, spends=False, show=self._show)
        self._prepare(0)
        self._call(SPEND, 0, 0, 0)

    def _takes(self, sample: Encoded) -> bool:
        """Whether there is room for its labels, its key and its weight."""
        known = self.engine.byte_budget.labels.indices
        return (
            all(label in known for label in (sample.group, *sample.more))
            and len(sample.key) <= self.engine.memory.store.key_width
            and (sample.weight == 1 or self._weighing.is_on)
        )

    def _put_target(self, sample: Encoded) -> None:
        engine = self.engine
        label, *more = map(engine.byte_budget.labels.indices.get, (sample.group, *sample.more))
        for field in engine.target.indexed(more).values():
            self._binding.held["given_list"][:] = field.ravel()
            label = engine.byte_budget.group_among(more)
        self._buffer[0] = engine.target.amount(sample) if self.has_amounts else label

    def _put_key(self, key: bytes) -> None:
        words = self._words
        words[_KEY_LENGTH] = len(key)
        if key:
            self._own[2], self._key[: len(key)] = key_hash(key), key
            words[_KEY_HASHES], words[_KEY] = self._own_address + 16, self._own_address + 24

    def _learn_packed(self, x: Any, key: bytes, weight: float) -> bool:
        words, names = self._words, self.key_names
        if key or words[_KEY_LENGTH]:
            self._put_key(key)
        before = words[_SAMPLES]
        try:
            return self._learn(self._values, self._target, 1, weight) > 0
        finally:  # Ctrl-C may be heard once the sample is in.
            if names and words[_SAMPLES] > before:
                names.see(names_in(x) if words[_GAPS] else cast(Any, self._names))

    def _show(self, sample: Encoded, group: int) -> None:
        """As `QuickReaders.observe`, which would have the rules compiled a second time."""
        values = sample.fields[INPUTS]
        self._prepare(len(values))
        self._revision = -1  # The general engine has yet to store it.
        self._buffer[0] = self.engine.target.amount(sample) if self.has_amounts else group
        self._put_key(sample.key)
        address = self._put(values)
        self._binding.held["given_weights"][0] = sample.weight
        self._claim()
        self.run(self._address, SHOW, address, self._target, 1)

    def _prepare(self, given: int) -> None:
        """Bind again, if the general engine has been at work, or for a longer sample."""
        if self._revision == self.engine.revision and given <= self._most_given:
            return
        self._revision = -1
        least = 0 if self.has_tokens else self.columns.width
        self._most_given = max(self._most_given, least, 2 * given * (given > self._most_given))
        self._binding = binding = Binding(self.engine, self._most_given)
        self._address, self._words = binding.address, binding.words
        self._claim = binding.workspace.claim
        #: The last answer: the probabilities, or the one number.
        self.row = np.zeros(binding["answer_width"])
        self._buffer: Any = np.zeros(1 + self._most_given)
        self._entries = np.zeros(self._most_given, WIDE_ENTRY)
        self._answers, self._target = self.row.ctypes.data, self._buffer.ctypes.data
        self._values, self._names = self._target + self._buffer.itemsize, None
        # A key whose numbers are codes has taken a column that stays empty.
        self._has_codes = self.has_tokens and not self.columns.counts[: self.columns.taken].all()
        self._reload()

    def _reload(self) -> None:
        self._binding.load()
        self._revision = self.engine.revision

    def _name(self, names: Names) -> bool:
        """Have the next values go to these columns. False if they are no plain features of ours."""
        count = names if isinstance(names, int) else len(names)
        self._prepare(count)
        if names != self._names:
            self._names = None
            if isinstance(names, int):
                if self.is_keyed or names != self.columns.width:
                    return False
                places: Sequence[int] = range(names)
            elif self.is_keyed and (keys := name_hashes(names)) is not None:
                own = self.columns.places
                places = [-1 if ~key in own else own.get(key, -1) for key in keys]
            else:
                return False
            self._binding.held["places"][:count], self._words[_GIVEN] = places, count
            self._words[_STARTS] = 0
            self._names, self._packer = names, struct.Struct(f"{count + 1}d").pack_into
        return True

    def _pack(self, x: Any, target: float) -> bool:
        names: Names
        values: Any
        if type(x) is dict:
            names, values = tuple(x), x.values()
        elif type(x) is list or (type(x) is np.ndarray and x.ndim == 1):
            names, values = len(x), x.tolist() if isinstance(x, np.ndarray) else x
        else:
            return False
        if not PLAIN_TYPES.issuperset(map(type, values)):
            return False
        if (self._revision != self.engine.revision or names != self._names) and not self._name(
            names
        ):
            return False
        try:
            self._packer(self._buffer, 0, target, *values)
        except struct.error:  # An integer beyond any float.
            return False
        return True

    def _brings_columns(self, values: np.ndarray) -> bool:
        """Of the ways to a new column, those that the compiled code does not see."""
        if not self.is_keyed or (columns := self.columns).taken == len(columns.keys):
            return False
        keys = (~values["key"][values["kind"] == CODE]).tolist()
        keys += [] if self.has_tokens else columns.decoded(values)["key"].tolist()
        return any(key not in columns.places for key in keys)

    def _decoded(self, values: np.ndarray) -> np.ndarray:
        self.columns.check(values)
        if not self.has_tokens:
            return self.columns.placed(values).ravel()
        is_coded = (
            self._has_codes or CODE in values["kind"].tolist() or not self.columns.reads_words
        )
        return self.columns.decoded(values) if is_coded else values

    def _put(self, values: np.ndarray) -> int:
        """A sample that has been read. Returns the address for the call."""
        values, words, self._names = self._decoded(values), self._words, None
        if values.dtype == ENTRY:
            self._entries[: len(values)], self._own[1] = values, len(values)
            words[_STARTS] = self._own_address
            return self._entries.ctypes.data
        self._binding.held["places"][: len(values)] = np.arange(len(values))
        self._buffer[1 : 1 + len(values)], words[_GIVEN], words[_STARTS] = values, len(values), 0
        return self._values

    def _answer(self, values: int, out: int, count: int, mode: int = ANSWER) -> bool:
        self._claim()
        if (status := self.run(self._address, mode, values, out, count)) == NOT_FINITE:
            raise DivergedError(NOT_FINITE_ANSWER)
        return not status

    def _learn(
        self,
        values: int,
        targets: int,
        count: int,
        weights: np.ndarray | float,
        earns: bool = True,
        mode: int = LEARN,
    ) -> int:
        words = self._words
        if self._weighing.is_on:
            self._binding.held["given_weights"][:count] = weights
        words[_EARNS] = earns
        self._call(mode, values, targets, count)
        return words[_DONE]

    def _call(self, mode: int, values: int, targets: int, count: int) -> None:
        while True:
            self._claim()
            try:
                status = self.run(self._address, mode, values, targets, count)
                self._binding.save()
            except BaseException:  # Ctrl-C is heard just as the call returns.
                self._binding.save()
                raise
            if status <= GENERAL or (next_mode := self._attend(status)) is None:
                return
            mode = next_mode

    def _attend(self, status: int) -> int | None:
        """Do what the compiled code has left to the general engine. Returns how to go on."""
        engine, step = self.engine, self.engine.schedule.train_step
        if status == RESOLVE and not engine.ledger.covers(
            step.max_flops() + engine.watching_flops()
        ):
            return None
        self._revision = -1
        with default_torch_modes(), uninterrupted(), ExactArithmetic(engine.network.device):
            if status == RESOLVE:
                bills = engine.resolving()
            else:
                bills = step.skip(step.prices.at_full_length())
            engine.schedule.stored.shortcut = self._examine
            try:
                for bill in bills:
                    engine.ledger.pay(bill)
            finally:
                engine.schedule.stored.shortcut = None
        self._reload()  # None of that replaces an array.
        return RESOLVED if status == RESOLVE else SPEND

    def _examine(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slots, binding = slots.astype(np.int64), self._binding
        (count,), width, classes = slots.shape, binding["width"], binding["classes"]
        out = np.empty(count * (classes + width // 2 + 1))
        binding.count_bins()  # A survey may have changed them.
        self._claim()
        self.run(self._address, EXAMINE, slots.ctypes.data, out.ctypes.data, count)
        outputs, embeddings = out[: count * classes], out[count * classes :].view(np.float32)
        return embeddings[: count * width].reshape(count, width), outputs.reshape(count, classes)
