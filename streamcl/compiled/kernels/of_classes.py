"""`ClassMixture`. Here `closeness` is a distance to the power of -2, and a vote is its square."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer, State
from streamcl.compiled.kernels.numerics import clipped, dot, fill, highest, softmax, total
from streamcl.compiled.kernels.prior import add_to_tally, step_biases
from streamcl.compiled.kernels.window import applied, newton_step
from streamcl.compiled.layout import BANKS
from streamcl.engine.recent.mixture import DECAY, FEW
from streamcl.engine.recent.of_classes import (
    COUNTS,
    FAR,
    FLOOR,
    FOLLOWING,
    FULL_GAIN,
    LAST,
    LINEAR,
    LOWEST_LOGIT,
    MIN_RETURNS,
    NEAREST,
    NEAREST_OF_FEW,
    NEWEST,
    PRIOR,
    SHARES,
    SHORT_RUN,
    VOTES,
    WIDE_VOTES,
    ClassMixture,
)

_REACHES, _CAUTION = tuple(map(len, SHARES.values())), float(ClassMixture.caution)


@jit
def read_network(s: State) -> None:
    top, scale = s.outputs[highest(s.outputs, s.classes)], s.factor[0] if s.watches else 1.0
    for label in range(s.classes):
        s.readings[label] = max((s.outputs[label] - top) * scale, float(LOWEST_LOGIT))
        s.readings[PRIOR * s.classes + label] = s.offsets[label] if s.has_prior else 0.0


@jit
def read_classes(s: State, linear: Pointer, end: int) -> None:
    classes, labels, found, distances = s.classes, s.window_labels, s.readings, s.distances
    read_network(s)
    fill(found + LAST * classes, (s.readers - LAST) * classes, 0.0)
    fadings, shares = s.fadings, found + LAST * classes
    for reach in _REACHES:
        for back in range(1, min(reach, end) + 1):
            shares[labels[end - back]] += fadings[reach - back]
        _log_shares(shares, classes)
        fadings, shares = fadings + reach, shares + classes
    applied(s, linear, s.query, found + LINEAR * classes, classes)
    nearest, of_few = found + NEAREST * classes, found + NEAREST_OF_FEW * classes
    votes, wide, counts = (
        found + VOTES * classes,
        found + WIDE_VOTES * classes,
        found + COUNTS * classes,
    )
    fill(nearest, 2 * classes, FAR)
    closeness, banks = s.closeness, s.banks
    fill(banks, 3 * BANKS * classes, 0.0)
    for j in range(end):
        label, close = labels[j], closeness[j]
        bank = banks + 3 * (label * BANKS + (j & BANKS - 1))
        bank[0], bank[1], bank[2] = bank[0] + close * close, bank[1] + close, bank[2] + 1
        if distances[j] < nearest[label]:
            nearest[label] = distances[j]
    for i in range(BANKS * classes):
        votes[i // BANKS] += banks[3 * i]
        wide[i // BANKS] += banks[3 * i + 1]
        counts[i // BANKS] += banks[3 * i + 2]
    for j in range(max(0, end - FEW), end):
        of_few[labels[j]] = min(of_few[labels[j]], distances[j])
    for label in range(2 * classes):
        nearest[label] = -math.log(nearest[label])
    for label in range(classes):
        counts[label] = math.log(1 + counts[label])
    _log_shares(votes, classes)
    _log_shares(wide, classes)


@jit
def _log_shares(totals: Pointer, classes: int) -> None:
    whole, floor = total(totals, classes), math.log(FLOOR / classes)
    for label in range(classes):
        totals[label] = (
            math.log(totals[label] / whole + FLOOR / classes) if totals[label] else floor
        )


@jit
def weigh(s: State, weights: Pointer, logits: Pointer) -> None:
    fill(logits, s.classes, 0.0)
    for reader in range(s.readers):
        readings, weight = s.readings + reader * s.classes, weights[reader]
        for label in range(s.classes):
            logits[label] += weight * readings[label]


@jit
def trusts(s: State) -> bool:
    if s.returns[0] >= MIN_RETURNS:
        return True
    come = 0
    for label in range(s.classes):
        come += s.has_come[label]
    return s.nearest >= s.window_size[0] - NEWEST and s.seen[0] <= SHORT_RUN * come


@jit
def answer_alone(s: State, chances: Pointer) -> None:
    for label in range(s.classes):
        chances[label] = s.readings[label] + s.readings[PRIOR * s.classes + label]
    softmax(chances, s.classes)


@jit
def answer_served(s: State, chances: Pointer, evens: int) -> None:
    weigh(s, s.served, chances)
    for label in range(s.classes):
        chances[label] += s.biases[label] - evens * s.readings[COUNTS * s.classes + label]
    softmax(chances, s.classes)


@jit
def score_class(s: State, label: int, weight: float) -> None:
    classes, count, readings, chances = s.classes, s.readers, s.readings, s.chances
    if not s.has_come[label] or (s.lag[0] and not readings[COUNTS * classes + label]):
        return
    answer_served(s, chances, 0)
    fill(s.tally, 2 * classes, 0.0)
    add_to_tally(s, chances, label)
    step_biases(s, s.biases, s.information, s.predictions, 1, _CAUTION)
    weigh(s, s.served, chances)
    softmax(chances, classes)
    served = math.log(chances[label] + 1e-9)
    answer_alone(s, chances)
    s.lead[0] = DECAY * s.lead[0] + clipped(served - math.log(chances[label] + 1e-9), -1.0, 1.0)
    weigh(s, s.mixture_weights, chances)
    softmax(chances, classes)
    share = FOLLOWING * clipped((math.log(chances[label] + 1e-9) - served) / FULL_GAIN, 0.0, 1.0)
    ascent, curvature, weighed = s.system, s.system + count, s.tally
    for i in range(count):
        s.served[i] += share * (s.mixture_weights[i] - s.served[i])
        centred = readings + i * classes
        mean = dot(centred, chances, classes)
        for other in range(classes):
            centred[other] -= mean
            weighed[other] = centred[other] * chances[other]
        ascent[i] = weight * centred[label]
        for j in range(i + 1):
            term = (
                dot(weighed, readings + j * classes, classes)
                + centred[label] * readings[j * classes + label]
            )
            curvature[i * count + j] = curvature[j * count + i] = weight / 2 * term
    newton_step(s, ascent, curvature, LAST)


@jit
def at_class_votes(s: State, label: int, end: int) -> None:
    votes, closeness, labels = s.votes, s.closeness, s.window_labels
    for j in range(end):
        votes[j] = closeness[j] * closeness[j] if labels[j] == label else 0.0
    whole = dot(closeness, closeness, end)
    right = total(votes, end) / whole
    scale = 1 / (whole * (right + 2 * FLOOR))
    for j in range(end):
        votes[j] = (closeness[j] * closeness[j] * right - votes[j]) * scale
