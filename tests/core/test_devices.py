"""Choosing a device. tests/second_device runs on one that is not the CPU."""

from copy import deepcopy

import pytest
import torch
from helpers import events, feed, make, samples, state_of, tiny_network, vectors

import streamcl
from streamcl.core import devices
from streamcl.core.errors import InvalidValueError
from streamcl.learner.public import session_of


@pytest.fixture
def probed(monkeypatch):
    """Two GPUs are seen. The list gains each device that is tried."""
    monkeypatch.setattr(devices, "probe", (tried := []).append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    return tried


def test_auto_takes_the_current_gpu_once_it_passes_the_probe(probed):
    learner = streamcl.create()
    assert ("(auto)" in repr(learner), probed) == (True, [])
    assert session_of(learner).state.device() == torch.device("cuda:1")
    assert probed == [torch.device("cuda:1")]
    with pytest.raises(ValueError, match="sees 2 of its kind"):
        streamcl.create(device="cuda:2")


@pytest.mark.parametrize("options", [{}, {"budget": "live-small"}, {"backbone": "mlp:8"}], ids=str)
@pytest.mark.parametrize("stream", [events(30), vectors(30)], ids=["dicts", "vectors"])
def test_beside_a_gpu_a_table_stays_compiled_and_never_touches_it(
    options, stream, probed, tmp_path
):
    (learner := feed(streamcl.create(**options), stream)).save(tmp_path / "saved")
    for one in (learner, streamcl.load(tmp_path / "saved"), deepcopy(learner), learner.refit()):
        assert session_of(one).state.compiled
    assert streamcl.evaluate(stream, **options)["hardware"]["device"] == "cpu"
    assert not probed


def test_auto_takes_the_cpu_where_the_gpu_fails_the_probe(probed, monkeypatch):
    def fail(device):
        raise InvalidValueError(f"{device} has no kernel image")

    monkeypatch.setattr(devices, "probe", fail)
    with pytest.warns(UserWarning, match="runs on the CPU: cuda:1 has no kernel image"):
        assert "(cpu)" in repr(feed(make(device="auto"), samples(3)))
    with pytest.raises(ValueError, match="no kernel image"):
        make(device="cuda")


def test_a_pickle_opens_where_its_device_is_missing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    original, opened = feed(make(), samples(20)), object.__new__(streamcl.Learner)
    with pytest.warns(UserWarning, match="takes the device .auto.*cuda:0. is not available"):
        opened.__setstate__(original.__getstate__() | {"device": "cuda:0"})
    assert state_of(opened) == state_of(original)
    assert make(device="auto").__getstate__()["device"] == "auto"


@pytest.mark.parametrize("failing", ["copy_", "to"])
def test_running_out_of_memory_in_load_is_reported_as_that(failing, tmp_path, monkeypatch):
    feed(make(), samples(20)).save(tmp_path / "saved")
    module = tiny_network()

    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, failing, fail)
    with pytest.raises(torch.OutOfMemoryError):
        streamcl.load(tmp_path / "saved", backbone=module)
