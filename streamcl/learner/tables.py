"""Whole tables of numbers through the compiled path, with no row read on its own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamcl.compiled.layout import CHUNK_ROWS
from streamcl.learner.session import ABSENT, Checked, Row, Session
from streamcl.samples.features import name_hashes
from streamcl.samples.frames import as_numbers
from streamcl.samples.keys import Key
from streamcl.samples.spelled import MAX_MAGNITUDE


class Table(NamedTuple):
    values: np.ndarray
    #: The columns' names or, for vectors, their number.
    names: Any

    def sample(self, place: int) -> Any:
        row = self.values[place]
        return (
            row if isinstance(self.names, int) else dict(zip(self.names, row.tolist(), strict=True))
        )


def as_table(xs: object) -> Table | None:
    """None for any other samples, and for a table that must be refused."""
    if not (found := as_numbers(xs)) or not found[0].size or (abs(found[0]) > MAX_MAGNITUDE).any():
        return None
    values, names = found
    return Table(values, values.shape[1] if names is None else names)


def learn_table(
    session: Session, table: Table, ys: list[Any], weights: np.ndarray, keys: Sequence[Key | None]
) -> bool:
    """All or none. False, with nothing done, where the rows must be read one by one."""
    if (session.state.engine and not session.state.compiled) or len(ys) != len(table.values):
        return False
    if not weights.all() or (session.state.engine and session.state.engine.wanted.weights):
        return False
    types, is_amount = set(map(type, ys)), not session.state.target.has_labels()
    is_plain = types <= ({float, int, bool} if is_amount else {str, int, bool})
    if not is_plain or keys.count(None) < len(keys):
        return _learn_each(session, table, list(zip(ys, keys, weights.tolist(), strict=True)))
    if is_amount and not (
        max(map(abs, ys)) <= MAX_MAGNITUDE and np.isfinite(np.array(ys, float)).all()
    ):
        return False
    codes = {} if is_amount else {label: code for code, label in enumerate(dict.fromkeys(ys))}
    first = Row(table.sample(0), ys[0], weight=weights.item(np.argmax(weights != 1)))
    checked = session.check([first, *(Row(ABSENT, label) for label in codes)])
    if not ((path := checked.state.compiled) and _has_columns(path.columns, table)):
        return False
    session.settle(checked)
    targets = np.array(ys, float) if is_amount else np.array(list(map(codes.__getitem__, ys)))
    start, indices, classes = 0, np.zeros(0), -1
    while start < len(ys):
        path = session.state.compiled or path  # The network may have been widened.
        if classes != len(known := path.engine.byte_budget.labels.indices):
            indices, classes = np.array([known.get(y, -1) for y in codes], float), len(known)
        chunk = targets[start : start + CHUNK_ROWS]
        rows = table.values[start : start + CHUNK_ROWS]
        chunk, own = chunk if is_amount else indices[chunk], weights[start : start + CHUNK_ROWS]
        if not (taken := path.learn_table(rows, table.names, chunk, own)):
            _learn_in_full(
                session, Row(table.sample(start), ys[start], weight=own.item(0)), checked
            )
        start += taken or 1
    return True


def _learn_each(session: Session, table: Table, rest: list[tuple[Any, Key | None, float]]) -> bool:
    """With keys or such targets as lists, each row takes a call. Its numbers need no reading."""

    def row(place: int, has_input: bool) -> Row:
        y, key, weight = rest[place]
        return Row(table.sample(place) if has_input else ABSENT, y, None, key, weight)

    checked = session.check(row(place, place == 0) for place in range(len(rest)))
    if not ((path := checked.state.compiled) and _has_columns(path.columns, table)):
        return False
    session.settle(checked)
    for place, sample in enumerate(checked.samples):
        if not (session.state.compiled or path).learn_beside(table.sample(place), sample):
            _learn_in_full(session, row(place, True), checked)
    return True


def _learn_in_full(session: Session, row: Row, table: Checked) -> None:
    """A row that the compiled path has not taken. The rest of its table keeps its room."""
    session.commit(session.check([row])._replace(reservation=table.reservation))


def decode_table(session: Session, table: Table) -> np.ndarray:
    """For a session that has an `answering_path`: a row for each sample, as `decode_one` gives."""

    def parts() -> Iterator[Any]:
        start = 0
        for rows in session.answering_path.answer_table(table.values, table.names):
            yield session.decode_one(table.sample(start), None) if rows is None else rows
            start += 1 if rows is None else len(rows)

    return np.concatenate(list(parts()))


def _has_columns(columns: Any, table: Table) -> bool:
    """Otherwise some rows would have tokens, whose room must be checked row by row."""
    if isinstance(table.names, int):
        return True
    keys = name_hashes(table.names)
    if keys is None or any(~key in columns.places for key in keys):
        return False
    return len(set(keys) - columns.places.keys()) <= len(columns.keys) - columns.taken
