"""Keys that are longer than a slot has room for. The slot holds a short alias in their place.

So one long key costs its own bytes, and not that many for every slot. Once widening the slots would
take fewer bytes than the table does, they are widened.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from streamcl.core.state import Part, State, with_rows
from streamcl.memory.store import KEY, Store
from streamcl.samples.keys import KEY_STEP, MAX_KEY_NBYTES

_ENTRY = np.dtype([("alias", f"S{KEY_STEP}"), ("key", f"S{MAX_KEY_NBYTES + 1}")])
#: No packed key ends in it.
_MARK = b"#"


def alias(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=KEY_STEP - 1).digest() + _MARK


class LongKeys(Part):
    item = "keys"

    def __init__(self) -> None:
        self.entries = np.zeros(0, _ENTRY)
        #: The entries in use, and those that the memory has made room for.
        self.used = self.room = 0

    def nbytes(self, class_rows: int) -> int:
        return self.room * _ENTRY.itemsize

    def held_as(self, key: bytes, width: int) -> bytes:
        """What a slot of this width holds for it. A long one needs a free row."""
        if len(key) <= width or not width:
            return key
        if len(self.entries) != self.room:
            self.entries = with_rows(self.entries[: self.used], self.room)
        self.entries[self.used] = alias(key), key
        self.used += 1
        return alias(key)

    def whole(self, held: bytes) -> bytes:
        if not held.endswith(_MARK):
            return bytes(held)
        return bytes(self.entries["key"][(self.entries["alias"] == held).argmax()])

    def freed_by(self, width: int) -> int:
        """The bytes that slots of this width would make needless."""
        lengths = np.strings.str_len(self.entries["key"][: self.used])
        return int(np.count_nonzero(lengths <= width)) * _ENTRY.itemsize

    def collect(self, stores: Sequence[Store]) -> None:
        """Put the keys that now fit into their slots, and drop those that no slot names."""
        if not self.used:
            return
        entries = np.unique(self.entries[: self.used])
        fits, named = (
            np.strings.str_len(entries["key"]) <= max(store.key_width for store in stores),
            np.zeros(len(entries), bool),
        )
        for store in (store for store in stores if store.key_width):
            column = store.column(KEY)
            rows = entries["alias"].searchsorted(column).clip(max=len(entries) - 1)
            is_alias = entries["alias"][rows] == column
            column[is_alias & fits[rows]] = entries["key"][rows[is_alias & fits[rows]]]
            named = named | np.isin(np.arange(len(entries)), rows[is_alias])
        kept = entries[named & ~fits]
        self.used, self.room = len(kept), min(self.room, 2 * len(kept))
        self.entries = with_rows(kept, self.room)

    def state_dict(self) -> State:
        return {"rows": self.room, "entries": self.entries[: self.used].view(np.uint8)}

    def load_state_dict(self, state: State) -> None:
        entries = np.frombuffer(state["entries"].numpy().tobytes(), _ENTRY)
        self.used, self.room = len(entries), state["rows"]
        self.entries = with_rows(entries, self.room)
