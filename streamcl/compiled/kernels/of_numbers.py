"""`NumberMixture`."""

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.inputs import spread_of, standard, standard_of
from streamcl.compiled.kernels.native import Pointer, State
from streamcl.compiled.kernels.numerics import dot, total
from streamcl.compiled.kernels.window import applied, newton_step
from streamcl.engine.recent.mixture import DECAY, FEW
from streamcl.engine.recent.of_numbers import FADINGS

_REACHES = tuple(map(len, FADINGS))


@jit
def _mean(values: Pointer, weights: Pointer, reach: int, end: int) -> float:
    """Of the last `reach` before `end`, or of as many as there are."""
    count = min(reach, end)
    weights = weights + (reach - count)
    return dot(values + (end - count), weights, count) / total(weights, count)


@jit
def read_numbers(s: State, linear: Pointer, end: int) -> None:
    """After the window's own votes, `votes` keeps the standard targets and the errors."""
    mean, spread, reach, own = s.scale_mean[0], spread_of(s), s.scale_reach[0], s.outputs[0]
    votes, amounts, answers = s.votes, s.window_amounts, s.window_amounts + s.window
    targets, errors, closeness = votes + s.window, votes + 2 * s.window, s.closeness
    for j in range(end):
        targets[j] = standard(amounts[j], mean, spread, reach)
        errors[j] = targets[j] - standard(answers[j], mean, spread, reach)
        votes[j] = closeness[j] * closeness[j]
    found, fadings = s.readings, s.fadings
    for length in _REACHES:
        found[0] = _mean(targets, fadings, length, end) - own
        found[1] = _mean(errors, fadings, length, end)
        found, fadings = found + 2, fadings + length
    found[0], found[1] = _mean(targets, votes, end, end) - own, _mean(errors, votes, end, end)
    few, newest = min(FEW, end), min(_REACHES[0], end)
    found[2] = _mean(errors, votes + (end - few), few, end)
    for j in range(newest):
        s.system[j] = abs(standard_of(s, answers[end - newest + j]) + mean / spread)
    size = _mean(s.system, s.fadings, _REACHES[0], newest)
    found[3] = s.readings[1] * (min(3.0, (abs(own + mean / spread) + 0.1) / (size + 0.1)) - 1)
    applied(s, linear, s.query, found + 4, 2)
    found[4] -= own


@jit
def score_number(s: State, amount: float, weight: float) -> None:
    count, readings, ascent, curvature = s.readers, s.readings, s.system, s.system + s.readers
    error = standard_of(s, amount) - s.outputs[0] - dot(s.mixture_weights, readings, count)
    s.noise[0] += max(1 - DECAY, 4 / (s.seen[0] + 4)) * (error * error + 1e-12 - s.noise[0])
    weight /= s.noise[0]
    for i in range(count):
        ascent[i] = weight * error * readings[i]
        for j in range(count):
            curvature[i * count + j] = weight * readings[i] * readings[j]
    newton_step(s, ascent, curvature, 0)


@jit
def at_number_votes(s: State, amount: float, end: int) -> None:
    votes, targets = s.votes, s.votes + s.window
    whole = total(votes, end)
    mean = dot(votes, targets, end) / whole
    for j in range(end):
        targets[j] -= mean
        votes[j] *= targets[j]
    error = mean - standard_of(s, amount)
    scale = error / (error * error + dot(votes, targets, end) / whole + 1e-12) / whole
    for j in range(end):
        votes[j] *= scale
