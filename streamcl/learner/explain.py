"""Which fields or words made an answer, found by asking again with some of them changed.

A field is exchanged for a stored sample's, and a word is left out. Nothing in the learner changes.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.host import default_torch_modes
from streamcl.learner.decisions import class_index
from streamcl.learner.session import Session
from streamcl.learner.stored import input_at, read_again, require_inputs
from streamcl.samples.frames import from_row
from streamcl.samples.labels import Label
from streamcl.samples.words import without, words_in

#: About how many questions an explanation takes: of a table, and where an encoder must run.
TABLE_QUESTIONS, ENCODER_QUESTIONS = 1024, 256
#: It compares a sample with so many stored ones, which are chosen among the third number.
MIN_REFERENCES, MAX_REFERENCES, CANDIDATES = 4, 64, 4096
#: Importances take this many times the questions, on up to so many of the newest samples.
IMPORTANCE_FACTOR, MIN_NEWEST, MAX_NEWEST, NEWEST_TEXTS = 8, 8, 512, 64
#: A sample has at most this many fields. Of a text with more words, runs of them are tried first.
MAX_FIELDS, MAX_WORDS, RUNS = 4096, 64, 16
_PAUSE_AFTER = 16
#: Called between questions, with the time that they took.
Pause = Callable[[float], None] | None


class _Asker:
    def __init__(self, session: Session, task: Label | None, pause: Pause) -> None:
        self.session, self.state, self.pause = session, session.state, pause
        engine, self.predictor = session.state.engine, session.predictor(task)
        assert engine
        assert self.predictor
        self.engine, self.inputs, self.predictor.memo = engine, engine.inputs, {}
        self.questions = TABLE_QUESTIONS if self.inputs.frozen_values == 0 else ENCODER_QUESTIONS

    def rows(self, inputs: Iterable[np.ndarray]) -> np.ndarray:
        """The probabilities or the number, for each input that has been read."""
        found, remaining = list[np.ndarray](), iter(inputs)
        path, predictor = self.session.answering_path, self.predictor
        assert predictor
        started, most = time.perf_counter(), _PAUSE_AFTER if self.pause else self.questions
        while some := list(islice(remaining, most)):
            if path:
                found += [path.row.copy() for values in some if path.answer(values)]
            else:
                found += [
                    row for batch in predictor.batches(some) for row in predictor.answer(batch)
                ]
            if self.pause:
                self.pause(time.perf_counter() - started)
                started = time.perf_counter()
        return np.array(found)

    def scores(self, inputs: Iterable[np.ndarray], column: int) -> np.ndarray:
        return self.engine.target.additive(self.rows(inputs), column)

    def trusted_slots(self) -> np.ndarray:
        """The oldest first."""
        store = self.engine.memory.store
        slots = np.arange(store.size) if (some := store.trusted()) is None else some
        return slots[store.marks()[slots].argsort(kind="stable")] if len(slots) else slots

    def stored(self, slots: np.ndarray) -> list[np.ndarray]:
        found = (read_again(self.state, slot) for slot in slots.tolist())
        return [values for values in found if values is not None]


@default_torch_modes()
def explain(
    session: Session, x: object, label: Label | None, task: Label | None, pause: Pause = None
) -> dict[Any, float]:
    require_explanations(session)
    values = session.read(x)
    if label is not None and not session.state.target.has_labels():
        raise InvalidValueError(f"{session.state.target.subject} has no label to explain")
    if not session.predictor(task):
        return {}
    asker = _Asker(session, task, pause)
    if not len(row := asker.rows([values])[0]):  # No sample has had a label yet.
        return {}
    column = int(row.argmax())
    if label is not None:
        column = session.classes.index(asker.engine.labels[class_index(session.state, label)])
    if asker.inputs.has_fields:
        parts = _of_fields(asker, values, asker.inputs.fields_of(x, values), column)
    else:
        parts = _of_words(asker, from_row(x, of_text=True), column)
    size: Any = float if session.state.target.has_labels() else abs
    return dict(sorted(parts.items(), key=lambda part: -size(part[1])))


@default_torch_modes()
def importances(session: Session, pause: Pause = None) -> dict[Any, float]:
    require_explanations(session)
    if not session.predictor():
        return {}
    asker = _Asker(session, None, pause)
    if asker.inputs.frozen_values != 0 or not asker.inputs.has_fields:
        require_inputs(session.state)
    sizes = _by_permuting(asker) if asker.inputs.has_fields else _by_explaining(asker)
    whole = sum(sizes.values()) or 1
    return {name: size / whole for name, size in sorted(sizes.items(), key=lambda one: -one[1])}


def require_explanations(session: Session) -> None:
    state = session.state
    if not state.target.is_additive:
        raise InvalidTypeError(f"{state.target.subject} has no explanations")
    if state.engine and not (state.kinds[0].has_fields or state.kinds[0].name == "texts"):
        raise InvalidTypeError(f"{state.kinds[0].name} have no fields or words to explain by")


def _of_fields(
    asker: _Asker, values: np.ndarray, names: Sequence[Any], column: int
) -> dict[Any, float]:
    """Shapley values: from each reference to the sample, a field at a time, in a random order."""
    if (count := len(names)) > MAX_FIELDS:
        raise InvalidValueError(f"an explanation has at most {MAX_FIELDS:,} fields, not {count:,}")
    wanted = int(np.clip(asker.questions // (count + 1), MIN_REFERENCES, MAX_REFERENCES))
    references = asker.stored(_representative(asker, wanted)) or [asker.inputs.blank(values)]
    owners_of, rng = asker.inputs.owners(names, values), np.random.default_rng(0)
    parts, ranks = np.zeros(count), np.arange(count)
    for number, reference in enumerate(references):
        ranks = count - 1 - ranks if number % 2 else rng.permutation(count)
        mixed, own = _mixer(values, reference, owners_of), np.append(ranks, count)
        scores = asker.scores((mixed(own < step) for step in range(count + 1)), column)
        parts += np.diff(scores)[ranks]
    return dict(zip(names, (parts / len(references)).tolist(), strict=True))


def _representative(asker: _Asker, count: int) -> np.ndarray:
    """Slots whose mean is that of the store, by herding."""
    if len(slots := asker.trusted_slots()) <= count:
        return slots
    slots = np.random.default_rng(0).permutation(slots)[:CANDIDATES]
    points = asker.engine.schedule.stored.embeddings(asker.engine.memory.store, slots).astype(float)
    points -= points.mean(0)
    costs, chosen = np.square(points).sum(1) / 2, []
    for _ in range(count):
        chosen.append(best := costs.argmin())
        costs += points @ points[best]
        costs[best] = np.inf
    return slots[chosen]


def _mixer(
    first: np.ndarray,
    second: np.ndarray,
    owners_of: Callable[[np.ndarray], np.ndarray],
    keeps_others: bool = False,
) -> Callable[[np.ndarray], np.ndarray]:
    """From whether each field is the first sample's, to the input. The last is for no field."""
    both, owners = np.concatenate([first, second]), np.append(owners_of(first), owners_of(second))
    order = np.lexsort([owners, *([both["kind"]] if both.dtype.names else [])])
    order = order[keeps_others | (owners[order] >= 0)]
    both, owners, is_first = both[order], owners[order], order < len(first)
    return lambda takes_first: both[takes_first[owners] == is_first]


def _by_permuting(asker: _Asker) -> dict[Any, float]:
    """How far the answers move, when a field is exchanged among the newest samples."""
    newest = asker.stored(asker.trusted_slots()[-MAX_NEWEST:])
    if len(newest) < 2:
        return {}
    names = asker.inputs.fields_among(newest)[:MAX_FIELDS]
    most = max(MIN_NEWEST, IMPORTANCE_FACTOR * asker.questions // (len(names) + 1))
    order = np.random.default_rng(0).permutation(len(newest))[:most]
    owners_of, sizes = asker.inputs.owners(names, newest[0][:0]), np.zeros(len(names) + 1)
    for own, other in zip(order, np.roll(order, 1), strict=True):
        pair = newest[own], newest[other]
        mixed, fields = _mixer(*pair, owners_of, keeps_others=True), np.arange(len(sizes))
        present = np.unique(np.concatenate(list(map(owners_of, pair)))) % len(sizes)
        rows = asker.rows(mixed(fields != field) for field in (-1, *present))
        sizes[present] += np.abs(rows[1:] - rows[0]).sum(1)
    found = dict(zip(names, sizes.tolist(), strict=False))
    return found | ({None: sizes.item(-1)} if sizes[-1] else {})


def _of_words(asker: _Asker, text: str, column: int) -> dict[Any, float]:
    def falls(runs: list[list[str]]) -> np.ndarray:
        texts = (without(text, {*run}) for run in ([], *runs))
        scores = asker.scores((asker.session.read(one) for one in texts), column)
        return scores[0] - scores[1:]

    forms = list(words := words_in(text))
    while len(forms) > MAX_WORDS:
        runs = [run.tolist() for run in np.array_split(np.array(forms, object), RUNS)]
        kept = np.sort(np.argsort(-np.abs(falls(runs)))[: RUNS // 4])
        forms = [form for place in kept for form in runs[place]]
    found = falls([[form] for form in forms]).tolist()
    return {words[form]: fall for form, fall in zip(forms, found, strict=True)}


def _by_explaining(asker: _Asker) -> dict[Any, float]:
    """How much each word has spoken for the answers to the newest texts."""
    sizes = Counter[Any]()
    for text in _newest_texts(asker):
        if len(row := asker.rows([asker.session.read(text)])[0]):
            for word, part in _of_words(asker, text, int(row.argmax())).items():
                sizes[word.casefold()] += abs(part)  # type: ignore[assignment]
    return dict(sizes)


def _newest_texts(asker: _Asker) -> Iterator[str]:
    """As many as the questions allow."""
    left, store = IMPORTANCE_FACTOR * asker.questions, asker.engine.memory.store
    for slot in asker.trusted_slots()[::-1][:NEWEST_TEXTS].tolist():
        if left > 0 and (text := input_at(asker.state, store, slot)):
            left -= len(words_in(text))
            yield text
