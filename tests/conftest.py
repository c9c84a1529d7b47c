import gc
from unittest import mock

import pytest
import torch
from hypothesis import settings
from tiny_models import save_image_model, save_text_model

import streamcl.core.devices
from streamcl.core import jit
from streamcl.learner import choice
from streamcl.recipes.registry import RECIPES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # tensors here are too small to share out


def pytest_addoption(parser):
    parser.addoption(
        "--cpu-precision",
        choices=("fp32", "bf16"),
        help="what `auto` chooses on a CPU, whatever this one has",
    )


def pytest_configure(config):
    with mock.patch("logging.Logger.warning"):
        jit.announce()  # It would otherwise be logged in whichever test first compiles.
    if precision := config.getoption("--cpu-precision"):
        streamcl.core.devices.has_native_bf16 = _as_if(precision)


def _as_if(precision, usual=streamcl.core.devices.has_native_bf16):
    return lambda device: precision == "bf16" if device.type == "cpu" else usual(device)


def pytest_collection_finish():
    """Each full collection would walk the million objects that importing has made."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def cpu_has(monkeypatch):
    """Call it with "fp32" or "bf16", to have `auto` choose that on any CPU."""
    return lambda name: monkeypatch.setattr(streamcl.core.devices, "has_native_bf16", _as_if(name))


@pytest.fixture(params=["fp32", "bf16"])
def precision(request, cpu_has):
    cpu_has(request.param)
    return request.param


@pytest.fixture
def fp32(monkeypatch):
    """For comparisons with fp32 oracles, on CPUs where `auto` would choose bf16."""
    monkeypatch.setattr(streamcl.core.devices, "has_native_bf16", lambda device: False)


@pytest.fixture
def own_methods(monkeypatch):
    """Forget, after a test, the methods that it registered."""
    monkeypatch.setattr("streamcl.core.plugins.loaded", [])
    before = set(RECIPES)
    yield
    for name in set(RECIPES) - before:
        del RECIPES[name]


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return save_text_model("distilbert", tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def tiny_defaults(monkeypatch, text_model, tmp_path_factory):
    """Tiny random models, in place of those that a first sample would download."""
    image_model = save_image_model(tmp_path_factory.mktemp("viewer"))
    for model, name in ((choice.TEXT_MODEL, text_model), (choice.IMAGE_MODEL, image_model)):
        monkeypatch.setattr(model, "name", name)
    return text_model, image_model
