"""The built-in `mlp` and its head: one sample's answer, and `TrainStep.update`.

In a batch, each unit's samples lie together, so that a layer's norm needs no sum across lanes.
"""

import math

import numpy as np

from streamcl.compiled.kernels.bins import (
    BIN_WEIGHT,
    GAIN,
    differentiate_bins,
    examine_bins,
    forward_bins,
)
from streamcl.compiled.kernels.inputs import along_line, prepare
from streamcl.compiled.kernels.numerics import padded, product
from streamcl.compiled.kernels.tokens import add_tokens
from streamcl.compiled.native import (
    LANES,
    Lanes,
    Pointer,
    State,
    filled,
    load,
    load_first,
    magnitude,
    multiply_add,
    root,
    store,
    store_first,
    with_sign,
    within,
)
from streamcl.engine.model.optimizer import ADAM
from streamcl.recipes.priors import SHARE_RATE
from streamcl.rules.arrays import clipped, decayed, dot, fill, softmax, total
from streamcl.rules.columns import SIZE_POWER, SIZES, relative_spread, spread_of, standard_of
from streamcl.rules.threshold import FIRST_LOGIT, MAX_LABELS, chance_of

NORM_EPSILON = 1e-5
#: Among the tensors: where each layer's four start, and the head's two.
INPUT, RESIDUAL, HEAD = 0, 4, 8
_BETAS, _EPSILON = (ADAM["beta1"], ADAM["beta2"]), np.float32(ADAM["eps"])
#: A moment that fades below this is dropped, before it becomes a slow subnormal number.
_TINY, _HUGE = 1e-35, float(np.finfo(np.float32).max)


def _gelu(x: Lanes) -> tuple[Lanes, Lanes]:
    """Its value and its slope. The normal's tail is Abramowitz and Stegun's 26.2.17."""
    density, t = 0.3989422804 * decayed(0.5 * x * x, 24.0, 5), 1 / (1 + 0.2316419 * magnitude(x))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    below = 0.5 + with_sign(0.5 - density * t * series, x)
    return x * below, below + x * density


def examine(s: State, row: Pointer, tokens: int, embedding: Pointer, outputs: Pointer) -> bool:
    """By the weight average. Returns whether the outputs are finite."""
    hidden, tensors = s.hidden, s.averages
    first, second = s.vector, s.vector + padded(hidden)
    prepare(s, row, s.limits, embedding)
    fill(embedding + s.used, s.width - s.used, 0.0)
    if s.has_line:
        prepare(s, row, s.limits + 2 * s.width, s.inside)
    fill(first, 2 * padded(hidden), 0.0)
    if s.bins:
        examine_bins(s, row, first)
    scores = s.inside if s.has_line else embedding
    _layer_of_one(tensors + INPUT, scores, s.used, s.width, first, hidden)
    _layer_of_one(tensors + RESIDUAL, first, hidden, hidden, second, hidden)
    for unit in range(hidden):
        second[unit] += first[unit]
    for label in range(s.classes):
        outputs[label] = (
            dot(tensors[HEAD] + label * hidden, second, hidden) + tensors[HEAD + 1][label]
        )
    if s.has_line:
        outputs[0] += along_line(s, row) / spread_of(s.scale)
    add_tokens(s, row + s.width, tokens, embedding, outputs)
    return math.isfinite(total(outputs, s.classes))


def _layer_of_one(
    tensors: Pointer, x: Pointer, inputs: int, step: int, out: Pointer, units: int
) -> None:
    """The linear layer adds to `out`."""
    weight, bias, gain, shift = tensors[0], tensors[1], tensors[2], tensors[3]
    for unit in range(units):
        out[unit] += dot(weight + unit * step, x, inputs) + bias[unit]
    mean = total(out, units) / np.float32(units)
    for unit in range(units):
        out[unit] -= mean
    scale = np.float32(1 / math.sqrt(dot(out, out, units) / units + NORM_EPSILON))
    for unit in range(units):
        out[unit] = out[unit] * scale * gain[unit] + shift[unit]
    for unit in range(0, units, LANES):
        store(out + unit, _gelu(load(out + unit))[0])


def _parts(s: State) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Of `scratch`: the inputs by sample; each layer's own part; and the outputs."""
    each = s.lanes * (3 * s.hidden + 1)
    first = s.scratch + s.lanes * padded(max(s.used, s.hidden))
    return s.scratch, first, first + each, first + 2 * each


def forward(s: State) -> Pointer:
    """On the drawn slots. Returns the outputs, a row for each class."""
    (by_sample, first, second, outputs), lanes, hidden = _parts(s), s.lanes, s.hidden
    width, by_column = padded(s.used), s.gradient
    fill(by_sample, lanes * width, 0.0)
    for i in range(s.rows):
        prepare(s, _stored_row(s, i), s.limits + 2 * s.width * s.has_line, by_sample + i * width)
    _transpose(by_column, lanes, by_sample, width, s.used, lanes)
    normed = first + hidden * lanes
    product(normed, s.weights[INPUT], (s.width, 1), by_column, (hidden, s.used, lanes))
    if s.bins:
        forward_bins(s, s.gradient)
        _transpose(first, lanes, s.gradient, padded(hidden), hidden, lanes)
        for i in range(hidden * lanes):
            normed[i] += first[i]
    _activate(s, s.weights + INPUT, first)
    normed = second + hidden * lanes
    product(normed, s.weights[RESIDUAL], (hidden, 1), first, (hidden, hidden, lanes))
    _activate(s, s.weights + RESIDUAL, second)
    for i in range(hidden * lanes):
        second[i] += first[i]
    product(outputs, s.weights[HEAD], (hidden, 1), second, (s.classes, hidden, lanes))
    for label in range(s.classes):
        for i in range(label * lanes, (label + 1) * lanes, LANES):
            store(outputs + i, load(outputs + i) + s.weights[HEAD + 1][label])
    return outputs


def _stored_row(s: State, drawn: int) -> Pointer:
    return s.stored + s.slots[drawn] * (s.width + 2 * s.slot_tokens)


def _transpose(
    out: Pointer, down: int, source: Pointer, step: int, rows: int, columns: int
) -> None:
    """A row's padding becomes 0, since a NaN left there would survive a weight of 0."""
    for row in range(rows):
        for column in range(columns):
            out[row * down + column] = source[column * step + row]
        for column in range(columns, down):
            out[row * down + column] = 0


def _activate(s: State, tensors: Pointer, out: Pointer) -> None:
    """`out` gets a layer's outputs, the normed values, GELU's slopes and the norm's scales.

    The linear layer's product is in the place of the normed values.
    """
    lanes, units, bias, gain, shift = s.lanes, s.hidden, tensors[1], tensors[2], tensors[3]
    normed, slopes, scales = out + units * lanes, out + 2 * units * lanes, out + 3 * units * lanes
    for lane in range(0, lanes, LANES):
        mean = variance = filled(out, 0)
        for unit in range(units):
            mean += load(normed + (unit * lanes + lane)) + bias[unit]
        mean = mean / units
        for unit in range(units):
            offset = load(normed + (unit * lanes + lane)) + bias[unit] - mean
            store(normed + (unit * lanes + lane), offset)
            variance = multiply_add(offset, offset, variance)
        scale = 1 / root(variance / units + NORM_EPSILON)
        store(scales + lane, scale)
        for unit in range(units):
            place = unit * lanes + lane
            value = load(normed + place) * scale
            store(normed + place, value)
            active, slope = _gelu(value * gain[unit] + shift[unit])
            store(out + place, active)
            store(slopes + place, slope)


def differentiate_loss(s: State, outputs: Pointer) -> None:
    """In place: `PriorAdjusted`'s loss, the squared error, or that of each label in a list."""
    rows, lanes, classes, chances, prior = s.rows, s.lanes, s.classes, s.chances, s.tally
    for label in range(classes):
        fill(outputs + (label * lanes + rows), lanes - rows, 0.0)
    if s.is_amount:
        for i in range(rows):
            amount = s.amounts[s.slots[i]] - along_line(s, _stored_row(s, i))
            size = clipped(1 + outputs[i] * relative_spread(s.scale), SIZES[0], SIZES[1])
            outputs[i] = (outputs[i] - standard_of(s.scale, amount)) * size**SIZE_POWER / rows
        return
    if s.has_lists:
        for i in range(rows):
            for label in range(classes):
                logit = outputs[label * lanes + i] + FIRST_LOGIT
                outputs[label * lanes + i] = chance_of(logit) / rows
            for j in range(s.slots[i] * MAX_LABELS, (s.slots[i] + 1) * MAX_LABELS):
                if s.lists[j] >= 0:
                    outputs[s.lists[j] * lanes + i] -= 1 / rows
        return
    fill(prior, classes, 0.0)
    for i in range(rows):
        prior[s.labels[s.slots[i]]] += 1
    for label in range(classes):
        s.shares[label] += SHARE_RATE * (prior[label] / rows - s.shares[label])
        prior[label] = s.shares[label] + SHARE_RATE / classes
        prior[classes + label] = math.log(prior[label])
    smoothing = s.smoothing / total(prior, classes)
    for i in range(rows):
        for label in range(classes):
            chances[label] = outputs[label * lanes + i] + prior[classes + label]
        softmax(chances, classes)
        chances[s.labels[s.slots[i]]] -= 1 - s.smoothing
        for label in range(classes):
            outputs[label * lanes + i] = (chances[label] - smoothing * prior[label]) / rows


def backward(s: State) -> None:
    """Each tensor takes its step, and its average follows, once nothing else needs it."""
    (by_sample, first, second, outputs), lanes, hidden = _parts(s), s.lanes, s.hidden
    above, width = outputs + s.classes * lanes, padded(hidden)
    below, turned = above + hidden * lanes, above + 2 * hidden * lanes
    s.average_steps += 1
    product(above, s.weights[HEAD], (1, hidden), outputs, (hidden, s.classes, lanes))
    _transpose(turned, width, second, lanes, lanes, hidden)
    _step_linear(s, HEAD, outputs, s.classes, turned, hidden, hidden)
    inner = _through_norm(s, RESIDUAL, above, second)
    product(below, s.weights[RESIDUAL], (1, hidden), inner, (hidden, hidden, lanes))
    _transpose(turned, width, first, lanes, lanes, hidden)
    _step_linear(s, RESIDUAL, inner, hidden, turned, hidden, hidden)
    for i in range(hidden * lanes):
        below[i] += above[i]
    inner = _through_norm(s, INPUT, below, first)
    _step_linear(s, INPUT, inner, hidden, by_sample, s.used, s.width)
    if s.pool_bins:
        _transpose(turned, width, inner, lanes, lanes, hidden)
        differentiate_bins(s, turned, s.gradient, s.inside)
        _step(s, GAIN, s.inside, 1, s.used, 0)
        _step(s, BIN_WEIGHT, s.gradient, s.bins, hidden, hidden)


def _through_norm(s: State, start: int, above: Pointer, kept: Pointer) -> Pointer:
    """Returns the gradient at the linear layer's outputs, which takes the slopes' place."""
    lanes, units, gain = s.lanes, s.hidden, s.weights[start + 2]
    normed, found, scales = kept + units * lanes, kept + 2 * units * lanes, kept + 3 * units * lanes
    for i in range(units * lanes):
        found[i] *= above[i]
    at_gain, at_shift = s.gradient, s.gradient + units
    for unit in range(units):
        at_gain[unit] = dot(found + unit * lanes, normed + unit * lanes, lanes)
        at_shift[unit] = total(found + unit * lanes, lanes)
    for lane in range(0, lanes, LANES):
        mean = tilt = filled(found, 0)
        for unit in range(units):
            gradient = load(found + (unit * lanes + lane)) * gain[unit]
            mean += gradient
            tilt = multiply_add(gradient, load(normed + (unit * lanes + lane)), tilt)
        mean, tilt = mean / units, tilt / units
        for unit in range(units):
            place = unit * lanes + lane
            gradient = load(found + place) * gain[unit] - mean - load(normed + place) * tilt
            store(found + place, gradient * load(scales + lane))
    _step(s, start + 2, at_gain, 1, units, 0)
    _step(s, start + 3, at_shift, 1, units, 0)
    return found


def _step_linear(
    s: State, start: int, above: Pointer, units: int, by_sample: Pointer, inputs: int, step: int
) -> None:
    product(s.gradient, above, (s.lanes, 1), by_sample, (units, s.lanes, padded(inputs)))
    if step == padded(inputs) == inputs:
        _step(s, start, s.gradient, 1, units * inputs, 0)
    else:
        _step(s, start, s.gradient, units, inputs, step)
    for unit in range(units):
        s.gradient[unit] = total(above + unit * s.lanes, s.lanes)
    _step(s, start + 1, s.gradient, 1, units, 0)


def _step(s: State, tensor: int, gradients: Pointer, rows: int, columns: int, step: int) -> None:
    """Adam, and `ModelEma.update`. What lies beyond these columns has never had a gradient."""
    s.counters[tensor][0] += 1
    count, rate = (
        float(s.counters[tensor][0]),
        s.head_rate if HEAD <= tensor < BIN_WEIGHT else s.rate,
    )
    size = np.float32(rate / (1 - _BETAS[0] ** count))
    unbiased = np.float32(1 / math.sqrt(1 - _BETAS[1] ** count))
    following = np.float32(max(1 - s.decay, 1 / max(1.0, s.span * s.average_steps)))
    for row in range(rows):
        weights, averages = s.weights[tensor] + row * step, s.averages[tensor] + row * step
        moments, variances = s.moments[tensor] + row * step, s.variances[tensor] + row * step
        found = gradients + row * padded(columns)
        for i in range(0, columns, LANES):
            left = columns - i
            gradient = within(load_first(found + i, left), 0, _HUGE)
            moment, variance = load_first(moments + i, left), load_first(variances + i, left)
            moment = within(moment + (1 - _BETAS[0]) * (gradient - moment), _TINY, math.inf)
            variance += (1 - _BETAS[1]) * (gradient * gradient - variance)
            weight = load_first(weights + i, left) - size * moment / (
                root(variance) * unbiased + _EPSILON
            )
            average = load_first(averages + i, left)
            store_first(moments + i, moment, left)
            store_first(variances + i, within(variance, _TINY, math.inf), left)
            store_first(weights + i, weight, left)
            store_first(averages + i, average + following * (weight - average), left)
