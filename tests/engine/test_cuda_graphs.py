"""What the GPU path needs, proved on a CPU: fixed shapes and addresses."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch
from graph_cases import CASES
from helpers import (
    CLOSED_FORM,
    SHORT_STREAM_SETTINGS,
    engine_of,
    feed,
    make,
    network_for,
    samples,
    state_of,
    tiny_network,
)
from replay import TapeRecorder, taped
from torch import nn

import streamcl
from streamcl import Budget
from streamcl.core.rng import RngScope
from streamcl.engine.step.cuda_graphs import CudaRecorder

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
@pytest.mark.slow
def test_replayed_graphs_equal_eager_bit_for_bit(method, settings):
    """Across new classes, a grown head, a shrunk memory, boundaries, dropout and freeze depths."""
    options = {"image_size": 8} | ({"settings": settings} if settings else {})
    eager, graphed = make(method, **options), make(method, **options)
    recorder = taped(graphed)
    assert state_of(feed(graphed, STREAM)) == state_of(feed(eager, STREAM))
    assert 4 <= recorder.captures < graphed.usage.steps / 2


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "number" in n else pytest.mark.slow) for n in CASES]
)
def test_every_kind_of_sample_learns_on_the_tape_as_it_does_eagerly(name):
    eager, graphed = (CASES[name].learner("cpu") for _ in "ab")
    stream = CASES[name].stream()
    recorder = taped(feed(graphed, stream[:1]))
    assert state_of(feed(graphed, stream[1:])) == state_of(feed(eager, stream))
    assert 2 <= recorder.captures < graphed.usage.steps / 4


@pytest.mark.parametrize(
    ("version", "offset", "threads", "expected"),
    [
        ("2.11", 0, 2, "copy begin own work"),
        ("2.11", 4, 1, "copy begin own work"),
        ("2.11", 4, 2, ""),
        ("2.13", 4, 2, "begin work"),
    ],
)
def test_a_capture_leaves_the_default_generator_and_the_caches_alone(
    version, offset, threads, expected, monkeypatch
):
    cuda, states = mock.MagicMock(), []
    default = cuda.default_generators.__getitem__.return_value
    default.get_offset.return_value = offset
    default.clone_state.return_value, default.graphsafe_get_state.return_value = "copy", "own"
    default.graphsafe_set_state.side_effect = states.append
    cuda.CUDAGraph().capture_begin.side_effect = lambda *_, **__: states.append("begin")
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    with pytest.raises(ZeroDivisionError if expected else RuntimeError):
        CudaRecorder(RngScope()).capture(lambda: states.append("work") or 1 / 0)
    assert states == expected.split()
    assert cuda.CUDAGraph().capture_end.call_count == bool(expected)
    assert not cuda.empty_cache.called


def test_there_is_one_graph_forward_and_one_a_depth_and_they_survive_new_classes():
    learner = make("al", image_size=8, budget=Budget(updates_per_sample=1, memory="48KiB"))
    recorder = taped(learner)
    depths = feed(learner, samples(200, classes=16)).usage.steps_by_freeze_depth
    assert len(learner.classes) > 12
    assert len(depths) > 1
    assert recorder.captures == 1 + len(depths)


def test_a_forget_keeps_the_graphs():
    def taught(learner):
        for key, (x, y) in enumerate(samples(60)):
            learner.learn_one(x, y, key=key)
            if key > 40:
                assert learner.forget(keys=[key - 3]) == 1
        return state_of(learner)

    eager, graphed = (make("er", image_size=8) for _ in "ab")
    for learner in (eager, graphed):
        learner.learn_one(*samples(1)[0], key=1000)
    recorder = taped(graphed)
    assert taught(graphed) == taught(eager)
    assert recorder.captures == 2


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
    Drifting.calls = 0  # The attempt calls it twice more, which leaves it in step.
    with pytest.warns(UserWarning, match=f"CUDA graphs are off.*{cause}") as caught:
        feed(graphed, STREAM)
    assert len(caught) == 1
    Drifting.calls = 0
    assert state_of(graphed) == state_of(feed(eager, STREAM))


def test_two_learners_never_capture_at_once():
    inside, overlaps = threading.Semaphore(), []

    class Slow(TapeRecorder):
        def capture(self, work):
            overlaps.append(not inside.acquire(blocking=False))
            time.sleep(0.1)
            inside.release()
            return super().capture(work)

    learners = [make("er", image_size=8) for _ in "ab"]
    for learner in learners:
        taped(learner, Slow())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(feed, learners, [STREAM[:10]] * 2))
    assert overlaps == [False] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("method", GRAPHED_METHODS)
def test_cuda_graphs_capture_and_agree_with_eager(method):
    def answers(graphs):
        settings = SHORT_STREAM_SETTINGS.get(method, {}) | {
            "cuda_graphs": graphs,
            "precision": "fp32",
        }
        learner = feed(make(method, device="cuda", settings=settings), STREAM)
        assert bool(engine_of(learner).schedule.train_step.graphs.by_depth) == graphs
        return learner.predict_proba_one(STREAM[0][0])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graphs")
        assert answers(True) == pytest.approx(answers(False), abs=0.02)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize("name", CASES)
def test_on_cuda_every_kind_of_sample_learns_with_graphs_as_it_does_eagerly(name):
    case = CASES[name]
    graphed, eager = (
        feed(case.learner("cuda", cuda_graphs=g), case.stream()) for g in (True, False)
    )
    assert engine_of(graphed).schedule.train_step.graphs.by_depth
    for ours, theirs in zip(
        *(engine_of(one).network.parameters() for one in (graphed, eager)), strict=True
    ):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:CUDA graphs.*before torch 2.13")
@pytest.mark.parametrize("seed", range(20))
def test_on_cuda_another_thread_draws_undisturbed_while_a_learner_starts(seed):
    with torch.random.fork_rng([0]), ThreadPoolExecutor(1) as pool:
        torch.cuda.manual_seed(seed)
        drawn = [torch.randn((), device="cuda").item()]
        learning = pool.submit(feed, make(device="cuda", seed=seed), STREAM[:40])
        while not wait([learning], 0.0002).done:
            drawn.append(torch.randn((), device="cuda").item())
        torch.cuda.manual_seed(seed)
        assert drawn == [torch.randn((), device="cuda").item() for _ in drawn]
    assert min(len(drawn), learning.result().usage.steps) > 5


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:CUDA graphs")
def test_on_cuda_capturing_again_takes_no_more_memory():
    learner, reserved = make("er", device="cuda", budget=Budget(updates_per_sample=1)), []
    for rows in range(12):  # The head grows at every 16th class.
        feed(learner, [(STREAM[n][0], 16 * rows + n) for n in range(16)] * 2)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[2] < 16 * 2**20


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:CUDA graphs")
def test_on_cuda_a_runner_uses_graphs():
    (runner := streamcl.Runner(make(device="cuda"))).run(STREAM)
    assert engine_of(runner.learner).schedule.train_step.graphs.by_depth
    assert state_of(runner.learner) == state_of(feed(make(device="cuda"), STREAM))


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
