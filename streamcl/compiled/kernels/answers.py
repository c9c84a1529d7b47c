"""`Predictor.answer_one`, and `Mixture.observe`, which takes over what that has worked out."""

import numpy as np

from streamcl.compiled.kernels import window
from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.inputs import decoded, spread_of, standard_of
from streamcl.compiled.kernels.native import Pointer, State, viewed
from streamcl.compiled.kernels.network import examine
from streamcl.compiled.kernels.numerics import dot, softmax
from streamcl.compiled.kernels.of_classes import (
    answer_alone,
    answer_served,
    at_class_votes,
    read_classes,
    read_network,
    score_class,
    trusts,
)
from streamcl.compiled.kernels.of_numbers import at_number_votes, read_numbers, score_number
from streamcl.engine.recent.mixture import IN_HINDSIGHT, SEARCH_FLOPS
from streamcl.engine.recent.of_classes import LINEAR_RATE as CLASS_RATE
from streamcl.engine.recent.of_classes import MIN_RETURNS
from streamcl.engine.recent.of_numbers import LINEAR_RATE as NUMBER_RATE


@jit
def _look_at_row(s: State) -> bool:
    """Unless `row` is the one that was last looked at. Returns whether its outputs are finite."""
    row, last = viewed(s.row, np.int64), viewed(s.examined_row, np.int64)
    differs = s.is_examined != 1 + s.tokens
    for i in range(s.width + 2 * s.tokens):
        differs |= row[i] != last[i]
        last[i] = row[i]
    if differs:
        s.is_examined, s.has_readings = 0, 0
        if not examine(s, s.row, s.tokens, s.embedding, s.outputs):
            return False
        if s.window:
            window.search(s)
        s.is_examined = 1 + s.tokens
    return True


@jit
def _read(s: State, linear: Pointer, end: int) -> None:
    """`has_readings` is the `end` of those that `readings` holds."""
    if s.has_readings != end:
        s.has_readings = end
        if s.is_amount:
            read_numbers(s, linear, end)
        else:
            read_classes(s, linear, end)


@jit
def answer(s: State, out: Pointer) -> bool:
    if not _look_at_row(s):
        return False
    size = s.window_size[0] if s.window else 0
    if s.is_amount:
        out[0] = decoded(s, s.outputs[0])
        if size:
            _read(s, s.linear, size)
            out[0] += dot(s.mixture_weights, s.readings, s.readers) * spread_of(s)
    elif not s.window:
        for label in range(s.classes):
            out[label] = s.outputs[label] * (s.factor[0] if s.watches else 1.0)
            out[label] += s.offsets[label] if s.has_prior else 0.0
        softmax(out, s.classes)
    else:
        if s.returns[0] < MIN_RETURNS:
            s.nearest = window.nearest(s)
        if size and trusts(s):
            _read(s, s.linear, size)
            answer_served(s, out, s.evens)
        else:
            read_network(s)
            answer_alone(s, out)
    return True


@jit
def readers_flops(s: State) -> int:
    """`QuickReaders.arrival_flops`."""
    searching = s.window_size[0] * (SEARCH_FLOPS * s.window_used[0] + 36)
    products = 2 * max(s.classes, 2) * (s.width + 1 + 4 * s.readers)
    return s.row_flops + searching + 7 * products + s.readers * s.readers * s.readers


@jit
def show_readers(s: State, label: int, amount: float) -> None:
    size = s.window_size[0]
    is_counting = not s.is_amount and s.returns[0] < MIN_RETURNS
    if is_counting and size and s.window_labels[size - 1] != label:
        s.returns[0] += s.has_come[label]
    if _look_at_row(s):
        linear = _linear_of_then(s)
        end = size - s.lag[0]
        if end > 0:
            weight = IN_HINDSIGHT if s.lag[0] and window.nearest(s) >= end else 1.0
            _read(s, linear, end)
            if s.is_amount:
                score_number(s, amount, weight)
                at_number_votes(s, amount, end)
            else:
                score_class(s, label, weight)
                at_class_votes(s, label, end)
            window.reweigh(s, end)
        window.add(s, label, amount, decoded(s, s.outputs[0]) if s.is_amount else 0.0)
        s.seen[0] += 1
        s.length[0] += (dot(s.embedding, s.embedding, s.width) - s.length[0]) / min(s.seen[0], 200)
        _teach(s, s.linear, s.window_size[0] - 1)
    if not s.is_amount:
        s.has_come[label] = 1


@jit
def _linear_of_then(s: State) -> Pointer:
    lag = s.lag[0]
    if not lag:
        s.behind[0] = 0
        return s.linear
    for i in range(0 if s.behind[0] else s.linear_values):
        s.delayed[i] = s.linear[i]
    for _ in range(min(2, s.behind[0] - lag)):
        _teach(s, s.delayed, max(0, s.window_size[0] - s.behind[0]))
        s.behind[0] -= 1
    s.behind[0] += 1
    return s.delayed


@jit
def _teach(s: State, linear: Pointer, place: int) -> None:
    used, x, steps, count = (
        s.window_used[0],
        s.embeddings,
        s.chances,
        2 if s.is_amount else s.classes,
    )
    for i in range(used):
        x[i] = s.window_embeddings[i * s.window + place]
    window.applied(s, linear, x, steps, count)
    if s.is_amount:
        target = standard_of(s, s.window_amounts[place])
        error = target - standard_of(s, s.window_amounts[s.window + place])
        steps[0], steps[1] = NUMBER_RATE * (target - steps[0]), NUMBER_RATE * (error - steps[1])
    else:
        softmax(steps, count)
        for label in range(count):
            steps[label] = CLASS_RATE * ((label == s.window_labels[place]) - steps[label])
    length = max(max(s.length[0], dot(x, x, used) / 2), 1e-6)
    for label in range(count):
        weights, step = linear + label * (s.width + 1), np.float32(steps[label] / length)
        for i in range(used):
            weights[i] += step * x[i]
        weights[s.width] += steps[label] / 10
