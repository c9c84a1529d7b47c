"""Choosing a device. tests/second_device runs on one that is not the CPU."""

import pytest
import torch
from helpers import feed, make, samples, tiny_network

import streamcl
from streamcl.core import devices


def test_auto_puts_the_learner_on_the_current_gpu_once_it_passes_the_probe(monkeypatch):
    monkeypatch.setattr(devices, "probe", (probed := []).append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "(cpu)" in repr(streamcl.create(backbone=tiny_network()))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert "(cuda:1)" in repr(streamcl.create(backbone=tiny_network()))
    assert probed == [torch.device("cuda:1")]
    with pytest.raises(ValueError, match="sees 2 of its kind"):
        streamcl.create(device="cuda:2")


@pytest.mark.parametrize("failing", ["copy_", "to"])
def test_running_out_of_memory_in_load_is_reported_as_that(failing, tmp_path, monkeypatch):
    feed(make(), samples(20)).save(tmp_path / "saved")
    module = tiny_network()

    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, failing, fail)
    with pytest.raises(torch.OutOfMemoryError):
        streamcl.load(tmp_path / "saved", backbone=module)
