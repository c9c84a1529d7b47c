"""The price of a language model's passes at any lengths, from traces at a few short ones."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import torch

from streamcl.core.shape import Shape
from streamcl.networks.generation.model import LanguageModel
from streamcl.networks.lengths import LengthTracer
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import Trace, copied, first_that_runs

#: Costs are quadratic in the encoder's length and the decoder's. These steps of 2 tokens fix them.
_STEPS = ((0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (1, 1))


def trace_language_model(module: LanguageModel, prompt: int, answer: int, rows: int) -> Trace:
    """For a batch of the longest samples."""
    tracer, sided = LengthTracer(module, rows), module.has_encoder

    def traced(encoder: int, decoder: int, real: tuple[slice, ...] = ()) -> Trace:
        return tracer.trace(sided * encoder + decoder, split=sided * encoder, real=real)

    short = tuple(traced(2 + 2 * x, 2 + 2 * y) for x, y in _STEPS[: 6 if sided else 3])
    trace = replace(short[0], short=short, input_shape=Shape(prompt, 1, 1), feature_width=0)
    lengths = (prompt, answer) if sided else (0, prompt + answer)
    inferred = at_lengths(trace, *lengths, rows, module.token_flops)
    if tracer.agrees(inferred, sum(lengths), split=lengths[0]):
        every, but_one = slice(None), slice(1, None)
        encoder = traced(2, 4, (but_one, every)) if sided else short[1]
        fewer = encoder, traced(2, 4, (every, but_one))
        trace = replace(trace, savings=tuple(_saved(short[1], less) for less in fewer))
    else:
        trace = replace(trace, exact=cache(traced))
    return at_lengths(trace, *lengths, rows * answer, module.token_flops)


def at_lengths(
    trace: Trace, encoder: float, decoder: float, tokens: float, token_flops: int
) -> Trace:
    """`tokens` is how many of the batch's positions are projected onto the vocabulary."""
    x, y, short = encoder / 2 - 1, decoder / 2 - 1, trace.short

    def fit(*values: int) -> int:
        first, down, further, *rest = values
        cost = first + y * (down - first) + y * (y - 1) / 2 * (further - 2 * down + first)
        if rest:
            across, beyond, both = rest
            cost += x * (across - first) + x * (x - 1) / 2 * (beyond - 2 * across + first)
            cost += x * y * (both - across - down + first)
        return math.ceil(cost)

    if trace.exact:
        found = trace.exact(math.ceil(encoder), math.ceil(decoder))
    else:
        found = replace(
            trace,
            forward_flops=fit(*(one.forward_flops for one in short)),
            fixed_forward_flops=fit(*(one.fixed_forward_flops for one in short)),
            backward_by_depth=list(map(fit, *(one.backward_by_depth for one in short))),
            probeable={n: fit(*(one.probeable[n] for one in short)) for n in trace.probeable},
        )
    vocabulary = math.ceil((tokens - trace.rows) * token_flops)  # The traces have one a row.
    return replace(
        trace,
        forward_flops=found.forward_flops + vocabulary,
        fixed_forward_flops=found.fixed_forward_flops,
        backward_by_depth=[flops and flops + vocabulary for flops in found.backward_by_depth],
        probeable=found.probeable,
    )


def without_padding(trace: Trace, padded: Sequence[int]) -> Trace:
    """`padded` counts the encoder's and the decoder's positions that skip the frozen layers."""
    forward, *backward = (np.array(padded) @ np.array(trace.savings)).tolist()
    return replace(
        trace,
        forward_flops=trace.forward_flops - forward,
        backward_by_depth=list(map(operator.sub, trace.backward_by_depth, backward)),
    )


def _saved(whole: Trace, less: Trace) -> tuple[int, ...]:
    backward = map(operator.sub, whole.backward_by_depth, less.backward_by_depth)
    return whole.forward_flops - less.forward_flops, *backward


def tower_flops(module: LanguageModel, side: int) -> int:
    """For one image."""

    def count(shape: Shape, device: str) -> int:
        with torch.no_grad(), OperatorCounter() as counter:
            cast(LanguageModel, copied(module, device, shares=True)).look(
                torch.zeros(1, 3, side, side, device=device)
            )
        return counter.flops

    return first_that_runs(count, [Shape(side, side, 3)])
