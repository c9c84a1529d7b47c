"""Replaying the two halves of an update as CUDA graphs, each checked against eager at first use.

A graph repeats its kernels on the same addresses and runs no Python. So whatever changes between
updates must come in through the feed, or be state that is changed in place.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from streamcl.core.rng import RngScope
from streamcl.core.torch_private import TorchDispatchMode, index_put_impl, to_copy, tree_leaves

Feed = Mapping[str, Tensor]
#: Each list is compared as one vector, so its tensors should be of one scale.
TensorGroups = Sequence[Sequence[Tensor]]
Result = TypeVar("Result")
#: How far a graph may stray, as a share of the eager change. GPU sums vary in their order.
TOLERANCE = 0.1
#: torch allows one capture at a time in a process.
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class Forward:
    """What a forward pass leaves for the host and for the backward pass."""

    feed: Feed
    loss: Tensor
    features: Tensor
    #: The freezer's choice.
    depth: Tensor | None
    #: The probe's per-sample gradients, which the backward pass fills.
    probed: Tensor | None
    #: The gradient at the vocabulary's outputs.
    at_wide: Tensor | None = None
    #: Each sample's plain loss, for the recorder.
    losses: Tensor | None = None


class Recorder(Protocol):
    def side_stream(self) -> AbstractContextManager[None]:
        """Where graphs are captured. Eager runs in here warm it up."""

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """On the side stream: what repeats `work`, and the result whose tensors it refills."""


class CudaRecorder:
    """Its graphs share one pool of memory, since they never run at once.

    A learner keeps one for good: torch holds on to the memory of each stream and pool that it used.
    """

    def __init__(self, rng_scope: RngScope) -> None:
        self.device = rng_scope.device
        self.generator = rng_scope.generators[self.device]
        self.stream = torch.cuda.Stream(self.device)
        self.pool = torch.cuda.graph_pool_handle()
        #: A pool cannot be used again once its last graph has gone.
        self._latest: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # Later ones find it themselves.
            graph.register_generator_state(self.generator)
        with self._default_generator_aside() if torch.__version__ < "2.13" else nullcontext():
            # `torch.cuda.graph` would also wait for the device, and empty the process's caches.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
        self._latest = graph
        return graph.replay, result

    @contextmanager
    def _default_generator_aside(self) -> Iterator[None]:
        """An older torch's capture claims its state, and is given a copy to claim.

        Another thread's draw would still fail while the copy stands in, so that is not risked.
        """
        default = torch.cuda.default_generators[self.stream.device.index]
        if default.get_offset() and threading.active_count() > 1:
            raise RuntimeError(
                "this process draws random numbers on the GPU and has other threads, whose draws "
                "a capture could break before torch 2.13"
            )
        own = default.graphsafe_get_state()
        default.graphsafe_set_state(default.clone_state())
        try:
            yield
        finally:
            default.graphsafe_set_state(own)


class Uncapturable(TorchDispatchMode):
    """Refuses what would break a capture, before a broken one can leave torch's state stuck."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = operator(*args, **(kwargs or {}))
        if waits_for_device(operator, args, output):
            raise RuntimeError(f"{operator} makes the host wait for the device")
        return output


def waits_for_device(operator: Any, args: Sequence[Any], output: Any) -> bool:
    """It reads a value, sizes its output by values, or copies to or from the host."""
    aten, packet = torch.ops.aten, operator.overloadpacket
    if packet is aten.lift_fresh:  # All that shows of `torch.tensor` and `new_tensor`.
        return not output.is_cpu
    indexes = packet in (aten.index, aten.index_put, aten.index_put_, index_put_impl)
    if indexes and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return True
    if indexes or packet in (to_copy, aten.copy_):
        tensors = [leaf for leaf in tree_leaves((args, output)) if isinstance(leaf, Tensor)]
        return len({tensor.is_cpu for tensor in tensors}) > 1
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


class Graphs:
    """One graph for the forward pass, and one for each freeze depth's backward pass and step."""

    def __init__(self, make_recorder: Callable[[], Recorder] | None, rng_scope: RngScope) -> None:
        self.rng_scope = rng_scope
        #: None runs everything eagerly.
        self.make_recorder = make_recorder
        self.layout: Hashable = None
        self.recorder: Recorder | None = None
        self.captured: tuple[Callable[[], None], Forward] | None = None
        self.by_depth: dict[int, Callable[[], None]] = {}

    def forward(
        self,
        work: Callable[[Feed], Forward],
        feed: Feed,
        layout: Hashable,
        state: Callable[[], TensorGroups],
    ) -> Forward:
        """`state` gives all that an update changes. A new `layout` drops every graph."""
        if self.make_recorder is None:
            return work(feed)
        if self.captured and layout == self.layout:
            replay, result = self.captured
            for name, tensor in feed.items():
                result.feed[name].copy_(tensor)
            replay()
            return result

        self._drop()
        self.layout, self.recorder = layout, self.recorder or self.make_recorder()
        fixed = {name: tensor.clone() for name, tensor in feed.items()}

        def run() -> Forward:
            # Saved through hooks, tensors escape autograd's check that no step has changed them.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                return work(fixed)

        self.captured = self._first_use(run, state(), lambda done: [done.loss, done.features])
        return self.captured[1] if self.captured else work(feed)

    def backward(
        self, work: Callable[[bool], None], depth: int, state: Callable[[], TensorGroups]
    ) -> None:
        """`work` is told whether to keep autograd's graph for other depths."""
        if not self.captured:
            work(False)
        elif depth in self.by_depth:
            self.by_depth[depth]()
        elif captured := self._first_use(lambda: work(True), state(), lambda _: []):
            self.by_depth[depth] = captured[0]
        else:
            work(False)

    def _first_use(
        self,
        work: Callable[[], Result],
        state: TensorGroups,
        outputs: Callable[[Result], list[Tensor]],
    ) -> tuple[Callable[[], None], Result] | None:
        """Capture `work` and replay it once; or leave the state as it was, and give up graphs."""
        assert self.recorder
        recorder, tensors = self.recorder, [tensor for group in state for tensor in group]
        before = _copies(tensors)
        try:
            with recorder.side_stream():
                with self.rng_scope.forked(), Uncapturable():
                    expected = _copies(outputs(work()))
                eager = _copies(tensors)
                _restore(tensors, before)
                with _CAPTURING, self.rng_scope.forked():
                    replay, result = recorder.capture(work)
            _restore(tensors, before)
            with self.rng_scope.forked():
                replay()
            for found, wanted in zip(outputs(result), expected, strict=True):
                _compare([found], [wanted], [torch.zeros_like(wanted)])
            start = 0
            for group in state:
                _compare(group, eager[start:], before[start:])
                start += len(group)
        except RuntimeError as error:
            _restore(tensors, before)
            self.make_recorder = self.recorder = None
            self._drop()
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(
                "CUDA graphs are off for this learner, which goes on eagerly and more slowly: "
                f"{cause}. The setting cuda_graphs=False skips the attempt",
                stacklevel=2,
            )
            return None
        return replay, result

    def _drop(self) -> None:
        self.captured, self.by_depth = None, {}


def _copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def _restore(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


@torch.no_grad()
def _compare(found: Sequence[Tensor], eager: Sequence[Tensor], before: Sequence[Tensor]) -> None:
    def distance(tensors: Sequence[Tensor]) -> float:
        pairs = zip(tensors[: len(found)], eager, strict=False)
        return float(sum((a.double() - b.double()).square().sum() for a, b in pairs)) ** 0.5

    if not distance(found) <= TOLERANCE * distance(before):
        raise RuntimeError("a graph's result differs from the eager one")
