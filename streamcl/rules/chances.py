"""For each class: the probabilities that it was recently given, and how often they came true."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F32, F64, I32, clipped, softmax
from streamcl.rules.threshold import FIRST_LOGIT, MAX_LABELS, chance_of

#: The bins are even in log-odds.
LOWEST, STEP, BINS = -10.0, 1 / 7, 128
#: A class's counts reach back over about this share of its own samples, within these limits. So a
#: rare class is judged over a longer time than a common one.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 3, 30.0, 700.0
#: For each class, and for the fading of one.
CLASS_FLOPS, FADING_FLOPS = 6, 2 * BINS


class ChanceState(NamedTuple):
    #: A row for each of the first `classes`.
    hits: F32
    totals: F32
    #: Its samples so far, and how many of them the counts stand for.
    seen: F32
    held: F32
    classes: int
    #: Spare, with a number for each class.
    chances: F64


def note_chances(e: ChanceState, chances: F64, label: int, classes: int, weight: float) -> None:
    """A learner that knows one class has nothing to choose between."""
    if classes < 2:
        return
    if label < e.classes:
        _note_hit(e, label, chances[label], weight)
    for other in range(min(classes, e.classes)):
        e.totals[other * BINS + bin_of(chances[other])] += weight


def note_logits(
    e: ChanceState,
    logits: F64,
    factor: float,
    offsets: F64,
    labels: I32,
    weights: F64,
    shape: tuple[int, int],
) -> None:
    (rows, classes), chances = shape, e.chances
    for i in range(rows):
        for label in range(classes):
            chances[label] = logits[i * classes + label] * factor + offsets[label]
        softmax(chances, classes)
        note_chances(e, chances, labels[i], classes, weights[i])


def note_lists(
    e: ChanceState, outputs: F64, line: F64, lists: I32, weights: F64, shape: tuple[int, int]
) -> None:
    """`line` calibrates the outputs. The first class stands for no label."""
    (rows, classes), chances = shape, e.chances
    kept = min(classes, e.classes)
    for i in range(rows):
        for label in range(1, kept):
            logit = outputs[i * classes + label] + FIRST_LOGIT
            chances[label] = chance_of(line[0] * logit + line[1])
        for j in range(i * MAX_LABELS, (i + 1) * MAX_LABELS):
            if 0 < lists[j] < kept:
                _note_hit(e, lists[j], chances[lists[j]], weights[i])
        for label in range(1, kept):
            e.totals[label * BINS + bin_of(chances[label])] += weights[i]


def bin_of(chance: float) -> int:
    logit = math.log((chance + 1e-30) / (1 - chance + 1e-15))
    return int(clipped((logit - LOWEST) / STEP, 0.0, BINS - 1.0))


def _note_hit(e: ChanceState, label: int, chance: float, weight: float) -> None:
    reach = clipped(NEWEST_SHARE * e.seen[label], MIN_REACH, MAX_REACH)
    kept = min(1.0, (reach - 1) / max(1.0, e.held[label]))
    hits, totals = e.hits[label * BINS :], e.totals[label * BINS :]
    for place in range(BINS):  # What fades to nothing would become a slow subnormal number.
        hits[place] = hits[place] * kept if hits[place] > 1e-20 else 0.0
        totals[place] = totals[place] * kept if totals[place] > 1e-20 else 0.0
    e.seen[label] = min(e.seen[label] + 1.0, MAX_REACH / NEWEST_SHARE)
    e.held[label] = e.held[label] * kept + 1
    hits[bin_of(chance)] += weight
