"""The price of a language model's passes at any lengths, from traces at a few short ones."""

import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from streamcl.core.shape import Shape
from streamcl.networks.generation.model import LanguageModel
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import Trace, copied, first_that_runs, token_ids, trace_module

#: Costs are quadratic in the encoder's length and the decoder's. These steps of 2 tokens fix them.
_STEPS = ((0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (1, 1))
#: A model of up to this many weights is traced on a real copy, which is twice as quick as on meta.
MAX_COPIED = 400_000_000


class _NoShortcuts(TorchFunctionMode):
    """transformers asks whether it may skip a mask, and a meta tensor has no values to say."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__bool__ and args[0].is_meta:
            return False
        return function(*args, **(kwargs or {}))


def trace_language_model(module: LanguageModel, prompt: int, answer: int, rows: int) -> Trace:
    """For a batch of the longest samples."""
    is_large = sum(weight.numel() for weight in module.parameters()) > MAX_COPIED

    def traced(across: int, down: int, real: tuple[slice, ...] = ()) -> Trace:
        split = 2 + 2 * across if module.has_encoder else 0
        options = {"split": split, "real": real}
        work = partial(trace_module, module, partial(token_ids, rows), options=options)
        with _NoShortcuts() if is_large else nullcontext():
            return first_that_runs(work, [Shape(split + 2 + 2 * down, 1, 1)], "token ids")

    short = tuple(traced(*steps) for steps in _STEPS[: 6 if module.has_encoder else 3])
    every, but_one = slice(None), slice(1, None)
    encoder = traced(0, 1, (but_one, every)) if module.has_encoder else short[1]
    savings = tuple(_saved(short[1], less) for less in (encoder, traced(0, 1, (every, but_one))))
    shape = Shape(prompt, 1, 1)
    trace = replace(short[0], short=short, savings=savings, input_shape=shape, feature_width=0)
    lengths = (prompt, answer) if module.has_encoder else (0, prompt + answer)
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

    vocabulary = math.ceil((tokens - trace.rows) * token_flops)  # The traces have one a row.
    backward = map(fit, *(one.backward_by_depth for one in short))
    return replace(
        trace,
        forward_flops=fit(*(one.forward_flops for one in short)) + vocabulary,
        fixed_forward_flops=fit(*(one.fixed_forward_flops for one in short)),
        backward_by_depth=[flops and flops + vocabulary for flops in backward],
        probeable={name: fit(*(one.probeable[name] for one in short)) for name in trace.probeable},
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
            cast(LanguageModel, copied(module, device)).look(
                torch.zeros(1, 3, side, side, device=device)
            )
        return counter.flops

    return first_that_runs(count, [Shape(side, side, 3)])
