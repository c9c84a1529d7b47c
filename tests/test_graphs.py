"""What the GPU path needs, proved on a CPU: fixed shapes and addresses, and few host reads."""

import warnings

import pytest
import torch
from helpers import CLOSED_FORM, feed, make, network_for, samples, state_of, tiny_network
from replay import TapeRecorder, taped
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import streamcl
from streamcl import Budget
from streamcl.engine.graphs import waits_for_device

EAGER = (*CLOSED_FORM, "artihippo")
GRAPHED_METHODS = [method for method in streamcl.methods() if method not in EAGER]
STREAM = samples(150, classes=20)


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, None) for method in GRAPHED_METHODS),
        ("al-sar", {"similarity_groups": 4, "muon_rate": 0.03, "augment": "randaugment"}),
        ("default", {"precision": "bf16"}),
    ],
)
def test_replayed_graphs_equal_eager_bit_for_bit(method, settings):
    """Across new classes, a grown head, a shrunk memory, boundaries, dropout and freeze depths."""
    options = {"image_size": 8} | ({"settings": settings} if settings else {})
    eager, graphed = make(method, **options), make(method, **options)
    recorder = taped(graphed)
    assert state_of(feed(graphed, STREAM)) == state_of(feed(eager, STREAM))
    assert 4 <= recorder.captures < graphed.usage.steps / 2


def test_there_is_one_graph_forward_and_one_a_depth_and_they_survive_new_classes():
    learner = make("al", image_size=8, budget=Budget(updates_per_sample=1, memory="48KiB"))
    recorder = taped(learner)
    depths = feed(learner, samples(200, classes=16)).usage.steps_by_freeze_depth
    assert len(learner.classes) > 12
    assert len(depths) > 1
    assert recorder.captures == 1 + len(depths)


class Drifting(nn.Module):
    """Its Python does something new on each call, which a graph cannot follow."""

    calls = 0

    def forward(self, x):
        Drifting.calls += 1
        return x * (1 + Drifting.calls % 2)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.isfinite().all() else x.nan_to_num()


class Failing(TapeRecorder):
    def __init__(self, at):
        self.at = at

    def capture(self, work):
        captured = super().capture(work)
        if self.captures == self.at:
            raise RuntimeError("CUDA error: out of luck\nA long stack follows.")
        return captured


class Skipping(TapeRecorder):
    """Its backward graphs do nothing."""

    def capture(self, work):
        replay, result = super().capture(work)
        return (replay if result else lambda: None), result


@pytest.mark.parametrize(
    ("layer", "recorder", "cause"),
    [
        (nn.Identity, lambda: Failing(1), "out of luck. The setting"),
        (nn.Identity, lambda: Failing(2), "out of luck"),
        (nn.Identity, lambda: Failing(4), "out of luck"),
        (nn.Identity, Skipping, "differs from the eager one"),
        (Branching, TapeRecorder, "makes the host wait"),
        (Drifting, TapeRecorder, "differs from the eager one"),
    ],
)
def test_a_bad_graph_gives_one_warning_and_the_eager_result(layer, recorder, cause):
    eager, graphed = (make(backbone=tiny_network().append(layer()), image_size=8) for _ in "ab")
    taped(graphed, recorder())
    with pytest.warns(UserWarning, match=f"CUDA graphs are off.*{cause}") as caught:
        feed(graphed, STREAM)
    assert len(caught) == 1
    feed(eager, STREAM)
    if layer is Drifting:  # Its count of calls is outside the learner.
        assert graphed.usage.samples == len(STREAM)
    else:
        assert state_of(graphed) == state_of(eager)


class HostReads:
    """Counts what would make a host wait, were these tensors on a GPU."""

    def __init__(self):
        self.count = 0
        reads = self

        class Calls(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                reads.count += function.__name__ in ("cpu", "tolist", "__array__")
                return function(*args, **(kwargs or {}))

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                output = operator(*args, **(kwargs or {}))
                reads.count += waits_for_device(operator, args, output)
                return output

        self.calls, self.operators = Calls(), Operators()

    def of(self, work):
        with self.calls, self.operators:
            work()
        return self.count


@pytest.mark.parametrize(
    "read", [float, torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]]
)
def test_the_counter_sees_each_kind_of_read(read):
    assert HostReads().of(lambda: read(torch.ones(1))) == 1


@pytest.mark.parametrize("method", streamcl.methods())
def test_an_update_reads_the_device_at_most_once(method):
    # A boundary, which is no part of an update, may read the device.
    settings = make(method).settings
    if "segment_samples" in settings:
        settings["segment_samples"] = 1000
    learner = make(method, settings=settings)
    before = feed(learner, samples(100)).usage.steps
    reads = HostReads().of(lambda: feed(learner, samples(60)))
    steps = learner.usage.steps - before
    assert steps > 10
    drawing_by_use = ("default", "al-sar", "al", "sar", "tree-sar", "artihippo")
    assert reads == (steps if method in drawing_by_use else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", GRAPHED_METHODS)
def test_cuda_graphs_capture_and_agree_with_eager(method):
    def answers(graphs):
        settings = make(method).settings | {"cuda_graphs": graphs, "precision": "fp32"}
        learner = feed(make(method, device="cuda", settings=settings), STREAM)
        assert bool(learner._state.engine.graphs.by_depth) == graphs
        return learner.predict_proba_one(STREAM[0][0])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graphs")
        assert answers(True) == pytest.approx(answers(False), abs=0.02)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize("backbone", ["resnet32", "auto"])
@pytest.mark.parametrize("method", ["default", "al-sar", "er"])
def test_on_cuda_an_update_waits_at_most_once(method, backbone):
    budget, stream = Budget(updates_per_sample=1), samples(60, side=32)
    learner = feed(
        make(method, backbone=backbone, budget=budget, freeze_depth=0, device="cuda"), stream
    )
    before = learner.usage.steps
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            feed(learner, stream)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
    assert waits == (0 if method == "er" else learner.usage.steps - before)


@pytest.mark.gpu
def test_on_cuda_a_module_that_cannot_be_captured_goes_on_eagerly():
    learner = make(backbone=tiny_network().append(Branching()), device="cuda")
    with pytest.warns(UserWarning, match="CUDA graphs are off"):
        assert feed(learner, STREAM).usage.steps > 30


@pytest.mark.gpu
@pytest.mark.parametrize("method", streamcl.methods())
def test_a_checkpoint_goes_from_the_cpu_to_cuda_and_back_unchanged(method, tmp_path):
    original = feed(make(method), STREAM[:100])
    original.save(tmp_path / "saved")
    moved = streamcl.load(tmp_path / "saved", backbone=network_for(method), device="cuda")
    assert state_of(moved) == state_of(original)
    assert feed(moved, STREAM[100:]).usage.steps > original.usage.steps
