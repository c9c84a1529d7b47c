"""Samples that wait for their labels, and labels that wait for their samples."""

from collections import ChainMap, OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamcl.core.state import State
from streamcl.learner.corrections import Correction
from streamcl.live.records import Record, renamed
from streamcl.samples.keys import key_hash

MAX_NBYTES = 256 * 2**20
#: The ids of samples that no longer wait are remembered, as hashes, up to this many capacities.
REMEMBERED = 10
#: If labels take longer than the capacity allows, giving up the oldest sample would lose every one.
#: So each label that comes too late has this share of a new sample given up instead. It is below 1,
#: so that samples which never get a label still leave.
PATIENCE = 0.9
#: What became of a sample. From the last on, it had the default label, and the rest is its receipt.
_GIVEN_UP, _SETTLED, _DEFAULTED = range(3)
_PARTS = ("x", "y", "task", "key", "answer", "asked_at", "weight")


class Pending:
    """Bounded by count and bytes, never by time, so that a replay gives the same result.

    Samples and labels each have the whole capacity, so that neither can push the other out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._samples, self._labels = OrderedDict[str, Record](), OrderedDict[str, Record]()
        #: By id, as a string.
        self.unjoined = ChainMap(self._samples, self._labels)
        self._gone = OrderedDict[int, int]()
        self._nbytes, self._patience = 0, 0.0

    def __len__(self) -> int:
        return len(self._samples) + len(self._labels)

    def join(self, record: Record) -> Record | None:
        """The whole record, once it has an input and a target. A repeat replaces the earlier."""
        if record.is_default:
            if str(record.id) not in self._samples:
                return None
            self._remember(record, _SETTLED)
            return replace(self._take(str(record.id)) or record, y=record.y, is_default=True)
        fate = self._gone.pop(_hash(record), None) if self._gone else None
        if earlier := self._take(str(record.id)):
            missing = {n: getattr(earlier, n) for n in _PARTS if getattr(record, n) is None}
            record = replace(record, **missing, id=(earlier if record.x is None else record).id)
        if record.x is not None and record.y is not None:
            return record
        if record.x is None and fate == _GIVEN_UP:
            self._patience = min(self._patience + PATIENCE, self.capacity)
        if record.x is not None or (fate or 0) < _SETTLED:
            self._put(record)
        return None

    def samples(self) -> Iterator[Record]:
        """The oldest first."""
        return iter(self._samples.values())

    def note_default(self, record: Record, receipt: int) -> None:
        self._remember(record, _DEFAULTED + receipt)

    def receipt(self, label: Record) -> int | None:
        """If its sample has had the default in its place."""
        fate = self._gone.get(_hash(label), 0) if self._gone and label.x is None else 0
        return fate - _DEFAULTED if fate >= _DEFAULTED and not label.is_default else None

    def correct(self, correction: Correction) -> list[Record]:
        """As for stored samples. Returns the waiting samples that it has given a label."""
        labelled, old, new = [], correction.old, correction.new
        for name, held in [*self._samples.items(), *self._labels.items()]:
            is_named = held.own_key in correction.keys
            if held.is_erased_by(correction) or (is_named and held.y is None):
                self._take(name)
                if held.y is None:  # Its own label is still to come, and is then passed over.
                    self._remember(held, _SETTLED)
                if correction.action == "relabel":
                    labelled.append(replace(held, y=new))
            elif is_named or old is not None:
                y, answer = new if is_named else renamed(held.y, old, new), held.answer
                if answer and old is not None:
                    first, *shares = answer
                    answer = (
                        renamed(first, old, new),
                        *([renamed(k, old, new), p] for k, p in shares),
                    )
                changed = replace(held, y=y, answer=answer)
                self._nbytes += changed.nbytes - held.nbytes
                (self._samples if held.y is None else self._labels)[name] = changed
        return labelled

    def overflow(self) -> Iterator[Record]:
        """Give up the oldest, until the rest fit."""
        samples, labels = self._samples, self._labels
        while max(len(samples), len(labels)) > self.capacity or self._nbytes > MAX_NBYTES:
            waiting = labels if len(labels) > self.capacity or not samples else samples
            is_patient = waiting is samples and self._patience >= 1
            self._patience -= is_patient
            lost = self._take(next(reversed(waiting) if is_patient else iter(waiting)))
            assert lost
            if waiting is samples:
                self._remember(lost, _GIVEN_UP)
            yield lost

    def state_dict(self) -> State:
        packed = [
            record.packed() for held in (self._samples, self._labels) for record in held.values()
        ]
        return {
            "lengths": np.array([len(record) for record in packed], np.int64),
            "records": np.frombuffer(bytearray().join(packed), np.uint8),
            "gone": np.array(list(self._gone.items()), np.int64),
            "patience": self._patience,
        }

    def load_state_dict(self, state: State) -> None:
        for packed in np.split(state["records"].numpy(), state["lengths"].numpy().cumsum())[:-1]:
            self.join(Record.unpacked(packed.tobytes()))
        self._gone, self._patience = OrderedDict(state["gone"].tolist()), state["patience"]

    def copy(self) -> "Pending":
        twin = Pending(self.capacity)
        for held in (*self._samples.values(), *self._labels.values()):
            twin._put(held)
        twin._gone, twin._patience = self._gone.copy(), self._patience
        return twin

    def _put(self, record: Record) -> None:
        (self._samples if record.y is None else self._labels)[str(record.id)] = record
        self._nbytes += record.nbytes

    def _take(self, name: str) -> Record | None:
        if held := self._samples.pop(name, None) or self._labels.pop(name, None):
            self._nbytes -= held.nbytes
        return held

    def _remember(self, record: Record, fate: int) -> None:
        self._gone[_hash(record)] = fate
        if len(self._gone) > REMEMBERED * self.capacity:
            self._gone.popitem(last=False)


def _hash(record: Record) -> int:
    return key_hash(str(record.id).encode(errors="surrogatepass"))
