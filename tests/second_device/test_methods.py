"""Every method on a device that is not the CPU, with nothing in the library patched."""

import numpy as np
import pytest
from helpers import (
    CLOSED_FORM,
    SHORT_STREAM_SETTINGS,
    events,
    feed,
    make,
    samples,
    state_of,
)
from stand_in import NAME, waits
from tiny_models import save_text_model, texts

import streamcl

METHODS = streamcl.methods()
DRAWING_BY_USE = ("default", "al-sar", "al", "sar", "tree-sar", "artihippo")


@pytest.fixture(scope="module")
def text_backbone(tmp_path_factory):
    return save_text_model("distilbert", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("method", METHODS)
def test_the_contract(method):
    streamcl.check_method(method, device=NAME)


@pytest.mark.parametrize("method", METHODS)
def test_an_update_makes_the_host_wait_at_most_once(method):
    settings = dict(SHORT_STREAM_SETTINGS.get(method, {}))
    if "segment_samples" in settings:  # A boundary is no part of an update, and may wait.
        settings["segment_samples"] = 1000
    learner = feed(make(method, device=NAME, settings=settings), samples(100))
    before = learner.usage.steps
    waits.clear()
    feed(learner, samples(30))
    found, steps = list(waits), learner.usage.steps - before
    assert steps > 5
    assert found == ["download"] * (steps if method in DRAWING_BY_USE else 0)


@pytest.mark.parametrize("kind", ["texts", "dicts"])
@pytest.mark.parametrize("method", [method for method in METHODS if method != "artihippo"])
def test_it_learns_predicts_and_resumes_on(kind, method, text_backbone, tmp_path):
    options = {"backbone": "linear" if method in CLOSED_FORM else "mlp:8", "max_features": 16}
    stream = events(44)
    if kind == "texts":
        options = {"backbone": text_backbone, "max_tokens": 8}
        stream = texts(44, np.random.default_rng(0))
    rate = 1 if method in CLOSED_FORM else 0.2
    options["budget"] = streamcl.Budget(updates_per_sample=rate, memory="1MiB")
    learner = feed(make(method, device=NAME, **options), stream[:33])
    learner.save(tmp_path / "saved")
    resumed, on_cpu = (streamcl.load(tmp_path / "saved", device=name) for name in (NAME, "cpu"))
    answer = learner.predict_proba_one(stream[0][0])
    assert answer == pytest.approx(on_cpu.predict_proba_one(stream[0][0]), abs=0.03)
    before, state = learner.usage.steps, state_of(feed(learner, stream[33:]))
    assert learner.usage.steps > before > 0
    assert state_of(feed(resumed, stream[33:])) == state


@pytest.mark.parametrize("method", ["default", "slda", "lb-cl", "artihippo"])
def test_a_whole_run(method):
    options = {"backbone": "timm:test_vit", "image_size": 16, "stream": "tasks", "tasks": 2}
    options |= {"updates_per_sample": 1 if method == "slda" else "1/8", "eval_every": 30}
    if method == "artihippo":
        options |= {"settings": SHORT_STREAM_SETTINGS[method], "updates_per_sample": "1/2"}
    result = streamcl.evaluate(samples(60), method=method, device=NAME, **options)
    assert result["hardware"]["device"] == f"{NAME}:0"
    assert result["steps"] > 0
    assert 0 < result["a_last"] <= 1


@pytest.mark.parametrize("method", ["default", "tree-sar"])
def test_bf16_and_randaugment(method):
    settings = SHORT_STREAM_SETTINGS.get(method, {}) | {
        "precision": "bf16",
        "augment": "randaugment",
    }
    one, two = (feed(make(method, device=NAME, settings=settings), samples(30)) for _ in "ab")
    assert one.usage.steps > 5
    assert state_of(one) == state_of(two)
