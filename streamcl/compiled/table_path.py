"""Many rows of a table in one compiled call, with the results of one row at a time."""

from typing import Any

import numpy as np

from streamcl.compiled.layout import CHUNK_ROWS, LEARN, PLACES, TEST_THEN_TRAIN
from streamcl.compiled.path import CompiledPath
from streamcl.samples.keys import PackedKeys
from streamcl.samples.kind import Encoded
from streamcl.samples.sparse import most_wanted
from streamcl.samples.tables import MixedTable, Table

_SAMPLES, _DONE, _STARTS, _ANSWERS, _KEY, _KEY_LENGTH, _KEY_HASHES = map(
    PLACES.__getitem__, "samples done starts answers key key_length key_hashes".split()
)


class TablePath(CompiledPath):
    def takes(self, table: Table, is_asked: bool = False) -> bool:
        """Whether its numbers find columns. The room for any tokens goes by its `fullest` row."""
        columns, keys = self.columns, table.number_keys
        if isinstance(table, MixedTable):
            is_known = not is_asked or all(name in self.key_names for name in table.names)
            if not (self.has_tokens and columns.reads_words and is_known):
                return False
        if keys is None or (keys and not self.is_keyed) or any(~k in columns.places for k in keys):
            return False
        return not keys or len(keys - columns.places.keys()) <= len(columns.keys) - columns.taken

    def answer_table(self, table: Table, start: int) -> np.ndarray:
        """For some rows from `start` on; for none, if it cannot answer the first."""
        values, count = self._aim(table, start), min(CHUNK_ROWS, len(table) - start)
        rows = np.empty((count, len(self.row)))
        if values:
            self._answer(values, rows.ctypes.data, count)
        return rows[: values and self._words[_DONE]]

    def learn_table(
        self,
        table: Table,
        start: int,
        targets: np.ndarray,
        weights: np.ndarray,
        keys: PackedKeys | None,
        asks: bool,
    ) -> np.ndarray:
        """Some rows from `start` on, whose `targets` are amounts or classes' indices.

        Returns a row for each that it took: if it `asks`, the answer from just before.
        """
        rows = slice(start, start + len(targets))
        # The general engine makes room for the first weight, and for a longer key.
        fits = (weights[rows] == 1) | self._weighing.is_on
        fits &= keys.lengths[rows] <= self.engine.memory.store.key_width if keys else True
        count = min(_leading(fits), self._count_content(table, rows)) * bool(self.engine.labels)
        self._prepare(table.longest)
        words, answers = self._words, np.empty((count, asks * len(self.row)))
        words[_KEY_LENGTH], words[_ANSWERS] = (
            keys.bytes.itemsize if keys else 0,
            answers.ctypes.data,
        )
        if keys:
            words[_KEY], words[_KEY_HASHES] = (own[start:].ctypes.data for own in keys[:2])
        mode = TEST_THEN_TRAIN if asks else LEARN
        given = targets[:count], weights[start : start + count]
        return answers[: count and self._learn_rows(table, start, *given, mode)]

    def learn_beside(self, table: Table, place: int, sample: Encoded) -> bool:
        """One row of a table, whose `sample` has been checked without its input."""
        if not (self._takes(sample) and self._count_content(table, slice(place, place + 1))):
            return False
        self._prepare(table.longest)
        self._put_target(sample)
        self._put_key(sample.key)
        return self._learn_rows(table, place, self._buffer[:1], sample.weight) > 0

    def _count_content(self, table: Table, rows: slice) -> int:
        """How many of the first have no call for a wider network, which the host would count."""
        if not isinstance(table, MixedTable):
            return CHUNK_ROWS
        has_room = self.columns.places.keys() >= table.number_keys
        return _leading(table.widths[rows] <= most_wanted(self.columns.width, has_room))

    def _aim(self, table: Table, start: int) -> int:
        """The address for a call on the rows from `start` on; 0 if they are no features of ours."""
        if not isinstance(table, MixedTable):
            return self._name(table.names) and table.values[start:].ctypes.data
        self._prepare(table.longest)
        self._names, self._words[_STARTS] = None, table.starts[start:].ctypes.data
        return table.values.ctypes.data

    def _learn_rows(
        self, table: Table, start: int, targets: np.ndarray, weights: Any, mode: int = LEARN
    ) -> int:
        if not (values := self._aim(table, start)):
            return 0
        before = self._words[_SAMPLES]
        try:
            return self._learn(values, targets.ctypes.data, len(targets), weights, mode=mode)
        finally:
            if self.key_names and (taken := self._words[_SAMPLES] - before):
                self.key_names.see_rows(table.names, table.present(slice(start, start + taken)))


def _leading(flags: Any) -> int:
    """How many of the first are true."""
    return int(np.append(flags, False).argmin())
