"""The stand-in is as strict as the other tests here need, and so is what guards a capture."""

import pytest
import torch
from helpers import feed, make, samples, state_of
from stand_in import DEVICE, NAME, waits

import streamcl
from streamcl.core import devices
from streamcl.engine.step.cuda_graphs import Uncapturable

WAITING = {
    "float": lambda x: float(x[0]),
    "cpu": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "nonzero": torch.nonzero,
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "tensor": lambda x: torch.tensor([1.0], device=x.device),
    "list": lambda x: x[[0, 1]],
    "host index": lambda x: x[torch.arange(2)],
    "assigned by host index": lambda x: x.index_put_([torch.arange(2)], x.clone()),
}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake):
    with pytest.raises((RuntimeError, TypeError), match=NAME):
        mistake(torch.ones(2, device=DEVICE))


@pytest.mark.parametrize("name", WAITING)
def test_each_wait_is_counted_and_refused_before_a_capture(name):
    x, before = torch.ones(2, device=DEVICE), len(waits)
    with Uncapturable():
        (x * 2).sum()
    assert len(waits) == before
    WAITING[name](x)
    assert len(waits) > before
    with pytest.raises(RuntimeError, match="makes the host wait"), Uncapturable():
        WAITING[name](x)


def test_a_device_that_fails_the_probe_is_refused_by_what_it_lacks(monkeypatch):
    def lacking(_):
        raise TypeError("no float64 here")

    devices.probe.cache_clear()
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lacking)
    with pytest.raises(ValueError, match="fails at float64: no float64 here"):
        streamcl.create(device=NAME)


@pytest.mark.parametrize("device", ["cpu", NAME])
def test_a_default_device_changes_neither_the_weights_nor_what_is_loaded(device, tmp_path):
    def resumed():
        feed(make(backbone="compact:4", budget=None, device=device), samples(20)).save(path)
        return state_of(feed(streamcl.load(path, device=device), samples(5)))

    path = tmp_path / "saved"
    expected = resumed()
    torch.set_default_device(NAME)
    try:
        assert resumed() == expected
    finally:
        torch.set_default_device(None)
