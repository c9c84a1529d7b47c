"""A learner neither reads nor changes the torch settings of the program around it."""

import threading
from contextlib import contextmanager

import pytest
import torch
from helpers import feed, make, network_for, samples, state_of, tiny_network
from torch import nn

import streamcl
from streamcl.core.host import ExactArithmetic

STREAM = samples(60)


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("method", ["default", "slda", "tree-sar", "artihippo"])
@pytest.mark.parametrize(
    "mode",
    [lambda: torch.device("meta"), lambda: torch.autocast("cpu"), torch.inference_mode, in_float64],
    ids=["default device", "autocast", "inference", "default type"],
)
@pytest.mark.slow
def test_the_callers_modes_change_no_result(method, mode, tmp_path):
    plain, module = feed(make(method), STREAM), network_for(method)
    with mode():
        feed(make(method, backbone=module), STREAM[:30]).save(tmp_path / "saved")
        learner = feed(streamcl.load(tmp_path / "saved", backbone=module), STREAM[30:])
        answer, state = learner.predict_proba_one(STREAM[0][0]), state_of(learner)
    assert (answer, state) == (plain.predict_proba_one(STREAM[0][0]), state_of(plain))


def test_a_runner_leaves_the_global_generator_to_its_host():
    """The host draws in the middle of every training pass."""
    drawn = []

    class Meanwhile(nn.Module):
        def forward(self, x):
            if threading.current_thread().name == "streamcl-writer":
                (host := threading.Thread(target=lambda: drawn.append(torch.rand(())))).start()
                host.join()
            return x

    def learner():
        settings = {"augment": "randaugment"}
        return make(backbone=tiny_network().append(Meanwhile()), settings=settings)

    torch.manual_seed(5)
    (runner := streamcl.Runner(learner())).run(STREAM)
    torch.manual_seed(5)
    assert len(drawn) > 10
    assert drawn == [torch.rand(()) for _ in drawn]
    assert state_of(runner.learner) == state_of(feed(learner(), STREAM))


def test_a_gpu_computes_exactly_and_repeatably_and_gets_its_flags_back(monkeypatch):
    backends = torch.backends

    def flags():
        cudnn = backends.cudnn
        return cudnn.conv.fp32_precision, cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic

    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    assert flags() == ("tf32", True, True, False)
    with ExactArithmetic(torch.device("cuda")):
        assert flags() == ("ieee", False, False, True)
        assert not backends.cuda.cudnn_sdp_enabled()
    assert backends.cuda.cudnn_sdp_enabled()
    assert flags() == ("tf32", True, True, False)


def test_a_pass_runs_in_exact_fp32_whatever_the_host_chose():
    module, seen = tiny_network(), set()
    module.register_forward_hook(lambda *_: seen.add(torch.get_float32_matmul_precision()))
    learner = make(backbone=module, image_size=8, settings={"precision": "fp32"})
    torch.set_float32_matmul_precision("medium")
    try:
        feed(learner, STREAM).predict_one(STREAM[0][0])
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
