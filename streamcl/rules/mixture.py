"""What the quick readers of classes and of numbers share: a linear reader, and the Newton step."""

from typing import NamedTuple

import numpy as np

from streamcl.rules.arrays import F32, F64, I64, dot, softmax
from streamcl.rules.columns import ScaleState, standard_of
from streamcl.rules.window import Search, WindowState, add, nearest

#: The curvature fades by this with each sample, and starts as this many samples would leave it.
DECAY, RIDGE = 0.9995, 3.0
#: The newest samples, for the readers that look at few.
FEW = 48
#: The network cannot be put back as it stood. So a sample counts for only this much, if the one
#: nearest to it was learned after it was asked about.
IN_HINDSIGHT = 0.15
#: The linear reader's, for classes and for numbers.
CLASS_RATE, NUMBER_RATE = 1.5, 0.3
#: For a coordinate of a sample in the window: a difference, its size, a root, a weighted sum
#: and, in learning, the metric's gradient.
SEARCH_FLOPS = 7


class LinearState(NamedTuple):
    #: The weights and then the bias: now, and as they stood `behind` samples ago.
    linear: F32
    delayed: F32
    values: int
    outputs: int
    lag: I64
    behind: I64
    length: F64
    seen: I64
    #: Whether its targets are numbers, which have this scale.
    is_amount: int
    scale: ScaleState
    #: Spare: a sample's coordinates, and a number for each output.
    x: F32
    steps: F64


class MixtureState(NamedTuple):
    readers: int
    weights: F64
    curvature: F64
    start: F64
    fadings: F64
    #: Spare: the readers' outputs, and the samples that they had; for the Newton step; and three
    #: numbers for each sample of the window.
    readings: F64
    read_up_to: I64
    system: F64
    votes: F64


def fading(decay: float, count: int) -> np.ndarray:
    """Weights for the newest samples, the oldest first."""
    return decay ** np.arange(count)[::-1]


def readers_flops(
    size: int, used: int, width: int, outputs: int, readers: int, learning: bool
) -> int:
    """Of one sample's answer or, with `learning`, of taking it, at the most."""
    # An arrival may bring coordinates into use, but only once the window has been searched.
    searching = size * (SEARCH_FLOPS * used + 36)
    products = 2 * max(outputs, 2) * (width + 1 + 4 * readers)
    return searching + (7 * products + readers * readers * readers if learning else products)


def applied(linear: F32, width: int, x: F32, used: int, outputs: F64, count: int) -> None:
    """To the coordinates that are in use."""
    for label in range(count):
        weights = linear[label * (width + 1) :]
        outputs[label] = dot(weights, x, used) + weights[width]


def teach(r: LinearState, w: WindowState, linear: F32, place: int) -> None:
    """One step of normalised gradient descent, on a sample of the window."""
    used, x, steps = w.used[0], r.x, r.steps
    for i in range(used):
        x[i] = w.embeddings[i * w.rows + place]
    applied(linear, w.width, x, used, steps, r.outputs)
    if r.is_amount:
        target = standard_of(r.scale, w.amounts[place])
        error = target - standard_of(r.scale, w.amounts[w.rows + place])
        steps[0], steps[1] = NUMBER_RATE * (target - steps[0]), NUMBER_RATE * (error - steps[1])
    else:
        softmax(steps, r.outputs)
        for label in range(r.outputs):
            steps[label] = CLASS_RATE * ((label == w.labels[place]) - steps[label])
    length = max(max(r.length[0], dot(x, x, used) / 2), 1e-6)
    for label in range(r.outputs):
        weights, step = linear[label * (w.width + 1) :], np.float32(steps[label] / length)
        for i in range(used):
            weights[i] += step * x[i]
        weights[w.width] += steps[label] / 10


def look_back(r: LinearState, w: WindowState, found: Search) -> tuple[int, float]:
    """How many samples the window had when this one was asked about, and what this one counts for.

    With a lag, `delayed` becomes the linear reader of that time. It catches up gradually.
    """
    lag, size, linear, delayed = r.lag[0], w.size[0], r.linear, r.delayed
    if not lag:
        r.behind[0] = 0
        return size, 1.0
    for i in range(0 if r.behind[0] else r.values):
        delayed[i] = linear[i]
    for _ in range(min(2, r.behind[0] - lag)):
        teach(r, w, delayed, max(0, size - r.behind[0]))
        r.behind[0] -= 1
    r.behind[0] += 1
    return size - lag, IN_HINDSIGHT if nearest(found.distances, size) >= size - lag else 1.0


def take(
    r: LinearState,
    w: WindowState,
    embedding: F32,
    label: int,
    key: int,
    amounts: tuple[float, float],
) -> None:
    """Into the window and the linear reader."""
    add(w, embedding, label, key, amounts)
    r.seen[0] += 1
    r.length[0] += (dot(embedding, embedding, w.width) - r.length[0]) / min(r.seen[0], 200)
    teach(r, w, r.linear, w.size[0] - 1)


def newton_step(m: MixtureState) -> None:
    """From `system`, which has the ascent and then the curvature."""
    count, kept, weights, fade = m.readers, m.curvature, m.weights, (1 - DECAY) * RIDGE
    ascent, curvature = m.system, m.system[count:]
    for i in range(count * count):
        curvature[i] = kept[i] = DECAY * kept[i] + curvature[i]
    for i in range(count):
        curvature[i * count + i] = kept[i * count + i] = kept[i * count + i] + fade
        ascent[i] -= fade * (weights[i] - m.start[i])
    for i in range(count):  # It is positive definite, and so needs no pivots.
        for j in range(i + 1, count):
            factor = curvature[j * count + i] / curvature[i * count + i]
            ascent[j] -= factor * ascent[i]
            for k in range(i + 1, count):
                curvature[j * count + k] -= factor * curvature[i * count + k]
    for i in range(count - 1, -1, -1):
        for k in range(i + 1, count):
            ascent[i] -= curvature[i * count + k] * ascent[k]
        ascent[i] /= curvature[i * count + i]
        weights[i] += ascent[i]
