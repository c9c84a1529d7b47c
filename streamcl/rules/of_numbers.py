"""The quick readers of numbers. Each gives a correction to the network's standardised answer.

Their weights minimise the squared error, which is the log loss of a Gaussian.
"""

from streamcl.rules.arrays import F32, F64, clipped, dot, total
from streamcl.rules.columns import ScaleState, decoded, floored, spread_of, standard, standard_of
from streamcl.rules.intervals import IntervalState, note_error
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
from streamcl.rules.window import Search, WindowState, reweigh

FADINGS = fading(0.3, 8), fading(0.9, 48), fading(0.995, 1000)
_REACHES = tuple(map(len, FADINGS))


def answer_number(
    m: MixtureState, r: LinearState, w: WindowState, found: Search, own: float
) -> float:
    """`own` is the network's output."""
    if not w.size[0]:
        return _corrected(r.scale, own, 0.0)
    _read(m, r.scale, w, found, r.linear, own, w.size[0])
    return _corrected(r.scale, own, dot(m.weights, m.readings, m.readers))


def _corrected(scale: ScaleState, own: float, correction: float) -> float:
    """Recent samples say little of an answer beyond all the targets."""
    answer, spread = decoded(scale, own), spread_of(scale)
    beyond = (answer - clipped(answer, scale.lowest[0], scale.highest[0])) / spread
    return floored(scale, answer + correction * spread / (1 + beyond * beyond))


def observe_number(
    m: MixtureState,
    r: LinearState,
    w: WindowState,
    found: Search,
    embedding: F32,
    noise: F64,
    evidence: IntervalState,
    sample: tuple[float, float, int, float],
) -> None:
    """Take a sample that the network has yet to learn: its output, target, key and weight."""
    own, amount, key, own_weight = sample
    end, weight = look_back(r, w, found)
    if end > 0:
        _read(m, r.scale, w, found, r.delayed if r.lag[0] else r.linear, own, end)
        target, count, readings = standard_of(r.scale, amount), m.readers, m.readings
        correction = dot(m.weights, readings, count)
        error, answer = target - own - correction, _corrected(r.scale, own, correction)
        note_error(evidence, r.scale, embedding, w.width, (answer, amount, own_weight))
        noise[0] += max(1 - DECAY, 4 / (r.seen[0] + 4)) * (error * error + 1e-12 - noise[0])
        weight = weight * own_weight / noise[0]
        for i in range(count):
            m.system[i] = weight * error * readings[i]
            for j in range(count):
                m.system[count + i * count + j] = weight * readings[i] * readings[j]
        newton_step(m)
        _at_votes(m.votes, m.votes[w.rows :], target, end)
        reweigh(w.metric, w.used[0], found, m.votes, end)
    take(r, w, embedding, 0, key, (amount, decoded(r.scale, own)))


def _mean(values: F64, weights: F64, reach: int, end: int) -> float:
    """Of the last `reach` before `end`, or of as many as there are."""
    count = min(reach, end)
    newest = weights[reach - count :]
    return dot(values[end - count :], newest, count) / total(newest, count)


def _read(
    m: MixtureState,
    scale: ScaleState,
    w: WindowState,
    found: Search,
    linear: F32,
    own: float,
    end: int,
) -> None:
    """After the window's own votes, `votes` keeps the standard targets and the errors."""
    if m.read_up_to[0] == end:
        return
    m.read_up_to[0], mean, spread, reach = end, scale.mean[0], spread_of(scale), scale.reach[0]
    votes, amounts, answers = m.votes, w.amounts, w.amounts[w.rows :]
    targets, errors, closeness = votes[w.rows :], votes[2 * w.rows :], found.closeness
    for j in range(end):
        targets[j] = standard(amounts[j], mean, spread, reach)
        errors[j] = targets[j] - standard(answers[j], mean, spread, reach)
        votes[j] = closeness[j] * closeness[j]
    rows, fadings = m.readings, m.fadings
    for length in _REACHES:
        rows[0] = _mean(targets, fadings, length, end) - own
        rows[1] = _mean(errors, fadings, length, end)
        rows, fadings = rows[2:], fadings[length:]
    rows[0], rows[1] = _mean(targets, votes, end, end) - own, _mean(errors, votes, end, end)
    few, newest = min(FEW, end), min(_REACHES[0], end)
    rows[2] = _mean(errors, votes[end - few :], few, end)
    # Amounts often err by a share of their size, which is their distance from 0.
    for j in range(newest):
        m.system[j] = abs(standard_of(scale, answers[end - newest + j]) + mean / spread)
    size = _mean(m.system, m.fadings, _REACHES[0], newest)
    rows[3] = m.readings[1] * (min(3.0, (abs(own + mean / spread) + 0.1) / (size + 0.1)) - 1)
    applied(linear, w.width, found.query, w.used[0], rows[4:], 2)
    rows[4] -= own


def _at_votes(votes: F64, targets: F64, target: float, end: int) -> None:
    """Of the squared error, over what the voters' own spread leads one to expect."""
    whole = total(votes, end)
    mean = dot(votes, targets, end) / whole
    for j in range(end):
        targets[j] -= mean
        votes[j] *= targets[j]
    error = mean - target
    scale = error / (error * error + dot(votes, targets, end) / whole + 1e-12) / whole
    for j in range(end):
        votes[j] *= scale
