"""A CUDA graph's rules, on a CPU: the captured operators run again on the same tensors."""

from contextlib import nullcontext

import torch
from helpers import engine_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from streamcl.engine.step.cuda_graphs import Graphs


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # A graph cannot take a value from the host, as `torch.tensor` or `x[0] = 1` would.
        assert operator is not torch.ops.aten.lift_fresh.default
        output = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        """No Python of the captured code runs, so a number that it computed stays as it was."""
        for operator, args, kwargs, output in self.calls:
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                continue
            again = operator(*args, **kwargs)
            for kept, new in zip(tree_leaves(output), tree_leaves(again), strict=True):
                if kept is not new and kept is not None:
                    kept.copy_(new)


class TapeRecorder:
    captures = 0

    def side_stream(self):
        return nullcontext()

    def capture(self, work):
        self.captures += 1
        with _Tape() as tape:
            result = work()
        return tape.replay, result


def taped(learner, recorder=None):
    """Have a learner whose image size is known use graphs. Returns their recorder."""
    recorder = recorder or TapeRecorder()
    engine = engine_of(learner)
    schedule = engine.schedule
    step = schedule.adapters.step if hasattr(schedule, "adapters") else schedule.train_step
    step.graphs = Graphs(lambda: recorder, step.network.rng_scope)
    return recorder
