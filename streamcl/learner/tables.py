"""Whole tables through the compiled path, with no row read on its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streamcl.compiled.layout import CHUNK_ROWS
from streamcl.learner.session import ABSENT, Answer, Checked, Row, Session
from streamcl.samples.keys import Key, PackedKeys
from streamcl.samples.spelled import MAX_MAGNITUDE
from streamcl.samples.tables import Table, as_table


def learn_table(
    session: Session,
    xs: Any,
    ys: list[Any],
    weights: np.ndarray,
    keys: Sequence[Key | None],
    answers: list[Answer] | None = None,
) -> bool:
    """All or none. False, with nothing done, where the rows must be read one by one.

    Any list of `answers` gets that for each row, from just before it is learned.
    """
    state, asks = session.state, answers is not None
    if not (state.compiled or (state.inputs.takes_features and not state.engine)):
        return False
    if not weights.all() or (state.engine and state.engine.wanted.weights):
        return False
    if not (table := as_table(xs)) or len(table) != len(ys):
        return False

    def row(place: int, has_input: bool = True) -> Row:
        x = table.sample(place) if has_input else ABSENT
        return Row(x, ys[place], None, keys[place], weights.item(place))

    is_amount = not state.target.has_labels()
    if not set(map(type, ys)) <= ({float, int, bool} if is_amount else {str, int, bool}):
        return not asks and _learn_each(session, table, row)
    if is_amount and not (
        max(map(abs, ys)) <= MAX_MAGNITUDE and np.isfinite(np.array(ys, float)).all()
    ):
        return False
    codes = {} if is_amount else {label: code for code, label in enumerate(dict.fromkeys(ys))}
    packed = PackedKeys.of(keys) if keys.count(None) < len(keys) else None
    # These rows ask for as much room as all do.
    places = [
        0,
        *table.fullest(),
        np.argmax(weights != 1),
        packed.lengths.argmax() if packed else 0,
    ]
    rows = [*map(row, dict.fromkeys(map(int, places))), *(Row(ABSENT, label) for label in codes)]
    if not (checked := _settled(session, table, rows, asks)):
        return False
    targets = np.array(ys, float) if is_amount else np.array(list(map(codes.__getitem__, ys)))
    start, indices, classes = 0, np.zeros(0), -1
    while start < len(ys):
        path: Any = session.state.compiled  # The network may have been widened.
        if classes != len(known := path.engine.byte_budget.labels.indices):
            indices, classes = np.array([known.get(y, -1) for y in codes], float), len(known)
        chunk = targets[start : start + CHUNK_ROWS]
        chunk = chunk if is_amount else indices[chunk]
        found = path.learn_table(table, start, chunk, weights, packed, asks)
        if answers is not None and len(found):
            answers += session.as_answers(found, in_full=True)
        elif answers is not None:
            answers.append(session.answer_in_full(table.sample(start), None))
        if not len(found):
            _learn_in_full(session, row(start), checked)
        start += len(found) or 1
    return True


def _learn_each(session: Session, table: Table, row: Callable[..., Row]) -> bool:
    """With such targets as lists, each row takes a call. Its input needs no reading."""
    with_inputs = {0, *table.fullest()}
    rows = [row(place, place in with_inputs) for place in range(len(table))]
    if not (checked := _settled(session, table, rows, is_asked=False)):
        return False
    for place, sample in enumerate(checked.samples):
        path: Any = session.state.compiled
        if not path.learn_beside(table, place, sample):
            _learn_in_full(session, row(place), checked)
    return True


def _settled(session: Session, table: Table, rows: list[Row], is_asked: bool) -> Checked | None:
    checked = session.check(rows)
    if not ((path := checked.state.compiled) and path.takes(table, is_asked)):
        return None
    session.settle(checked)
    return checked


def _learn_in_full(session: Session, row: Row, table: Checked) -> None:
    """A row that the compiled path has not taken. The rest of its table keeps its room."""
    session.commit(session.check([row])._replace(reservation=table.reservation))
