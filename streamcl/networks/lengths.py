"""Tracing a model of token ids at several lengths, and testing what is inferred for the others."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.rng import seeded
from streamcl.core.shape import Shape
from streamcl.core.torch_private import without_autocast, without_dispatch_modes
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.tokens import PADDING
from streamcl.networks.trace import TEXT_LENGTHS, AsOnRealTensors, Trace, copied, trace_module

#: Up to this many weights, short passes are quicker on real tensors than on meta ones.
MAX_REAL_WEIGHTS = 400_000_000
#: How far a price that was inferred may lie from the one that is counted.
TOLERANCE = 0.002
Found = TypeVar("Found")


class LengthTracer:
    def __init__(self, module: Any, rows: int) -> None:
        self.rows, self.family = rows, module.model.config.model_type
        self.is_large = sum(weight.numel() for weight in module.parameters()) > MAX_REAL_WEIGHTS
        self.twin = cache(partial(copied, module, shares=True))
        self.first: Trace | None = None

    def trace(self, length: int, **options: Any) -> Trace:
        def work(module: nn.Module, ids: Tensor) -> Trace:
            run = partial(module, **options)
            return trace_module(module, run, ids, Shape(length, 1, 1), self.first)

        trace = self._on_a_twin(work, self.rows, length, self.is_large)
        if not self.first:
            trace = self.first = self._with_evaluation(trace, length, options)
        return trace

    def agrees(self, inferred: Trace, length: int, **options: Any) -> bool:
        """Whether one row of this length costs what `inferred` says."""

        def work(module: nn.Module, ids: Tensor) -> int:
            with torch.no_grad(), OperatorCounter() as counter:
                module(ids, **options)
            return counter.flops

        counted = self._on_a_twin(work, 1, length, True)
        return abs(inferred.forward_flops_of(1) - counted) <= TOLERANCE * counted

    def _with_evaluation(self, trace: Trace, length: int, options: dict[str, Any]) -> Trace:
        def draws(module: nn.Module, ids: Tensor) -> bool:
            with ExitStack() as undo, torch.no_grad(), OperatorCounter() as counter:
                for layer in module.modules():
                    undo.callback(setattr, layer, "training", layer.training)
                    layer.training = False
                module(ids, **options)
            return counter.draws

        if "training" in trace.draws and self._on_a_twin(draws, 1, length, self.is_large):
            return replace(trace, draws=trace.draws | {"evaluation"})
        return trace

    def _on_a_twin(
        self, work: Callable[[nn.Module, Tensor], Found], rows: int, length: int, on_meta: bool
    ) -> Found:
        ids = torch.ones(rows, length, dtype=torch.int64)
        ids[0, -1] = PADDING
        # A counter that the user runs around us must not take pricing for work.
        with without_dispatch_modes(), seeded(0), torch.inference_mode(False), without_autocast():
            # The model is foreign code, and may fail in any way.
            if on_meta:
                with suppress(Exception), AsOnRealTensors(decides=True):
                    return work(self.twin("meta"), ids.to("meta"))
            try:
                return work(self.twin("cpu"), ids)
            except MemoryError:
                raise
            except Exception as error:
                raise InvalidValueError(
                    f"this {self.family} model cannot be run on {length} tokens: {error!r}"
                ) from error


def trace_text_backbone(module: Any, size: tuple[int, int], rows: int) -> Trace:
    tracer, longest = LengthTracer(module, rows), module.windows.size if module.windows else size[0]
    short = tuple(map(tracer.trace, TEXT_LENGTHS))
    trace = replace(short[0], short=short, windows=module.windows)
    is_quadratic = tracer.agrees(trace.at(longest), longest)
    return (trace if is_quadratic else replace(trace, exact=cache(tracer.trace))).at(size[0])
