"""The quick readers of classes. Each gives logits, and their weights minimise the log loss."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import (
    F32,
    F64,
    I32,
    I64,
    U8,
    clipped,
    dot,
    fill,
    highest,
    softmax,
    total,
)
from streamcl.rules.chances import ChanceState, note_chances
from streamcl.rules.mixture import (
    DECAY,
    FEW,
    LinearState,
    MixtureState,
    applied,
    fading,
    look_back,
    newton_step,
    take,
)
from streamcl.rules.prior import BiasState, add_to_tally, step_biases
from streamcl.rules.window import Search, WindowState, nearest, reweigh

NETWORK, PRIOR, LAST, LATELY, LINEAR, NEAREST, NEAREST_OF_FEW, VOTES, WIDE_VOTES, COUNTS = range(10)
#: For the readers `LAST` and `LATELY`.
FADINGS = fading(0.3, 8), fading(0.97, 160)
#: The share that every reader leaves to all classes together, and the network's lowest logit.
FLOOR, LOWEST_LOGIT = 0.01, -30.0
#: The distance of a class that has no sample in the window.
FAR = 1.5
#: In a file that is sorted by class, repeating the last label never fails, and yet says nothing of
#: any other sample. So until known classes have come back this often, the quick readers answer
#: only where runs are this short, and for a sample whose nearest is one of the newest few.
MIN_RETURNS, SHORT_RUN, NEWEST = 3, 20, 4
#: Newton's steps are long, and a few wrong labels would turn the answer over to the last label. So
#: the weights that answer follow them by at most this share, on each sample where that pays.
FOLLOWING, FULL_GAIN = 0.1, 0.25
#: A class's votes are added up in this many sums, so that no addition waits for the last one.
BANKS = 8
_REACHES = tuple(map(len, FADINGS))


class ClassState(NamedTuple):
    classes: int
    evens: int
    served: F64
    lead: F64
    has_come: U8
    returns: I64
    bias: BiasState
    evidence: ChanceState
    #: What the network says of the sample: its outputs, their calibration, and the prior.
    outputs: F64
    factor: F64
    offsets: F64
    #: Spare: one number for each class, and three for each class and bank.
    chances: F64
    banks: F64


def answer_class(
    c: ClassState, m: MixtureState, r: LinearState, w: WindowState, found: Search, chances: F64
) -> None:
    size, come = w.size[0], 0
    trusts = c.returns[0] >= MIN_RETURNS
    if not trusts and nearest(found.distances, size) >= size - NEWEST:
        for label in range(c.classes):
            come += c.has_come[label]
        trusts = r.seen[0] <= SHORT_RUN * come
    if size and trusts:
        _read(c, m, w, found, r.linear, size)
        _served(c, m.readings, m.readers, chances, c.evens)
    else:
        _read_network(c, m.readings)
        _alone(m.readings, c.classes, chances)


def observe_class(
    c: ClassState,
    m: MixtureState,
    r: LinearState,
    w: WindowState,
    found: Search,
    embedding: F32,
    sample: tuple[int, int, float],
) -> None:
    """Take a sample that the network has yet to learn: its label, its key and its weight."""
    label, key, own_weight = sample
    if c.returns[0] < MIN_RETURNS and w.size[0] and w.labels[w.size[0] - 1] != label:
        c.returns[0] += c.has_come[label]
    end, weight = look_back(r, w, found)
    if end > 0:
        _read(c, m, w, found, r.delayed if r.lag[0] else r.linear, end)
        # No reader could have named a class whose first label had not yet come.
        if c.has_come[label] and (not r.lag[0] or m.readings[COUNTS * c.classes + label] != 0):
            _score(c, m, label, weight * own_weight, own_weight)
        _at_votes(m.votes, found.closeness, w.labels, label, end)
        reweigh(w.metric, w.used[0], found, m.votes, end)
    take(r, w, embedding, label, key, (0.0, 0.0))
    c.has_come[label] = True


def _read_network(c: ClassState, readings: F64) -> None:
    top = c.outputs[highest(c.outputs, c.classes)]
    for label in range(c.classes):
        readings[label] = max((c.outputs[label] - top) * c.factor[0], LOWEST_LOGIT)
        readings[PRIOR * c.classes + label] = c.offsets[label]


def _read(
    c: ClassState, m: MixtureState, w: WindowState, found: Search, linear: F32, end: int
) -> None:
    """A row for each reader, which knows the window's samples before `end`."""
    if m.read_up_to[0] == end:
        return
    m.read_up_to[0], classes, labels, rows = end, c.classes, w.labels, m.readings
    _read_network(c, rows)
    fill(rows[LAST * classes :], (m.readers - LAST) * classes, 0.0)
    start = 0
    for reader in range(len(_REACHES)):
        shares, reach = rows[(LAST + reader) * classes :], _REACHES[reader]
        for back in range(1, min(reach, end) + 1):
            shares[labels[end - back]] += m.fadings[start + reach - back]
        _log_shares(shares, classes)
        start += reach
    applied(linear, w.width, found.query, w.used[0], rows[LINEAR * classes :], classes)
    least, of_few = rows[NEAREST * classes :], rows[NEAREST_OF_FEW * classes :]
    votes, wide, counts = (
        rows[VOTES * classes :],
        rows[WIDE_VOTES * classes :],
        rows[COUNTS * classes :],
    )
    distances, closeness, banks = found.distances, found.closeness, c.banks
    fill(least, 2 * classes, FAR)
    fill(banks, 3 * BANKS * classes, 0.0)
    for j in range(end):
        label, close = labels[j], closeness[j]
        bank = 3 * (label * BANKS + (j & BANKS - 1))
        banks[bank] += close * close
        banks[bank + 1] += close
        banks[bank + 2] += 1
        if distances[j] < least[label]:
            least[label] = distances[j]
    for i in range(BANKS * classes):
        votes[i // BANKS] += banks[3 * i]
        wide[i // BANKS] += banks[3 * i + 1]
        counts[i // BANKS] += banks[3 * i + 2]
    for j in range(max(0, end - FEW), end):
        of_few[labels[j]] = min(of_few[labels[j]], distances[j])
    for label in range(2 * classes):
        least[label] = -math.log(least[label])
    for label in range(classes):
        counts[label] = math.log(1 + counts[label])
    _log_shares(votes, classes)
    _log_shares(wide, classes)


def _log_shares(totals: F64, classes: int) -> None:
    whole, floor = total(totals, classes), math.log(FLOOR / classes)
    for label in range(classes):
        totals[label] = (
            math.log(totals[label] / whole + FLOOR / classes) if totals[label] else floor
        )


def _weigh(weights: F64, readings: F64, readers: int, classes: int, logits: F64) -> None:
    fill(logits, classes, 0.0)
    for reader in range(readers):
        row, weight = readings[reader * classes :], weights[reader]
        for label in range(classes):
            logits[label] += weight * row[label]


def _alone(readings: F64, classes: int, chances: F64) -> None:
    for label in range(classes):
        chances[label] = readings[label] + readings[PRIOR * classes + label]
    softmax(chances, classes)


def _served(c: ClassState, readings: F64, readers: int, chances: F64, evens: int) -> None:
    _weigh(c.served, readings, readers, c.classes, chances)
    for label in range(c.classes):
        chances[label] += c.bias.biases[label] - evens * readings[COUNTS * c.classes + label]
    softmax(chances, c.classes)


def _score(c: ClassState, m: MixtureState, label: int, weight: float, own_weight: float) -> None:
    classes, count, readings, chances = c.classes, m.readers, m.readings, c.chances
    _served(c, readings, count, chances, 0)
    fill(c.bias.tally, 2 * classes, 0.0)
    add_to_tally(c.bias, chances, label, classes, own_weight)
    if c.evens:
        _served(c, readings, count, chances, 1)
    note_chances(c.evidence, chances, label, classes, own_weight)
    step_biases(c.bias, 1, classes)
    _weigh(c.served, readings, count, classes, chances)
    softmax(chances, classes)
    served = math.log(chances[label] + 1e-9)
    _alone(readings, classes, chances)
    c.lead[0] = DECAY * c.lead[0] + clipped(served - math.log(chances[label] + 1e-9), -1.0, 1.0)
    _weigh(m.weights, readings, count, classes, chances)
    softmax(chances, classes)
    share = FOLLOWING * clipped((math.log(chances[label] + 1e-9) - served) / FULL_GAIN, 0.0, 1.0)
    ascent, curvature, weighed = m.system, m.system[count:], c.bias.tally
    for i in range(count):
        c.served[i] += share * (m.weights[i] - c.served[i])
        centred = readings[i * classes :]
        mean = dot(centred, chances, classes)
        for other in range(classes):
            centred[other] -= mean
            weighed[other] = centred[other] * chances[other]
        ascent[i] = weight * centred[label]
        for j in range(i + 1):
            # The Hessian alone vanishes at a confident mistake, where the step would be wild.
            hessian = dot(weighed, readings[j * classes :], classes)
            term = hessian + centred[label] * readings[j * classes + label]
            curvature[i * count + j] = curvature[j * count + i] = weight / 2 * term
    newton_step(m)


def _at_votes(votes: F64, closeness: F64, labels: I32, label: int, end: int) -> None:
    for j in range(end):
        votes[j] = closeness[j] * closeness[j] if labels[j] == label else 0.0
    whole = dot(closeness, closeness, end)
    right = total(votes, end) / whole
    scale = 1 / (whole * (right + 2 * FLOOR))
    for j in range(end):
        votes[j] = (closeness[j] * closeness[j] * right - votes[j]) * scale
