"""A setting that nothing would read is refused, as early as that can be known."""

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import SHORT_STREAM_SETTINGS, events, feed, make, samples, state_of, vectors

import streamcl
from streamcl.parts import Objective
from streamcl.server.app import make_app
from streamcl.server.opening import opened
from streamcl.testing.language_models import tiny_language_model

ALL = {"layers": "all"}


@pytest.mark.parametrize(
    ("method", "options", "name"),
    [
        ("slda", {"backbone": "small", "freeze_depth": 2}, "freeze_depth"),
        ("slda", {"backbone": "hf:nothing/is-downloaded", "freeze_depth": 2}, "freeze_depth"),
        ("slda", {"backbone": "small", "settings": {"standardise": False}}, "standardise"),
        ("slda", {"settings": {"drift": True, "keeps_features": False}}, "drift"),
        ("artihippo", {"freeze_depth": 0}, "freeze_depth"),
        ("artihippo", {"settings": {"path": "reuse", "rank": 4}}, "rank"),
        ("seq-lora", {"settings": ALL | {"admission": "balanced"}}, "admission"),
        ("seq-lora", {"settings": ALL | {"replay": "sar", "freshness": 1}}, "freshness"),
        ("seq-lora", {"settings": ALL | {"replay": "fresh", "temperature": 2}}, "temperature"),
        ("seq-lora", {"settings": ALL | {"answer_tokens": 8}}, "answer_tokens"),
        ("tree-sar", {"settings": ALL | {"readout": "head"}}, "readout"),
        ("lb-cl", {"settings": ALL | {"injection": "none", "seed_samples": 2}}, "seed_samples"),
        ("er", {"settings": {"weight_average": 0, "average_span": 2}}, "average_span"),
        ("er", {"settings": {"compression": 4}}, "compression"),
        ("er", {"settings": {"drift": True}}, "drift"),
        ("er", {"backbone": "mlp:8", "settings": {"augment": "shift"}}, "augment"),
        ("er", {"backbone": "linear", "settings": {"storage": "compressed"}}, "storage"),
        ("finetune", {"settings": {"watching": 0.1, "drift": True}}, "drift"),
        ("default", {"target": "number", "settings": {"smoothing": 0.2}}, "smoothing"),
        (
            "default",
            {"budget": streamcl.Budget(memory=None), "settings": {"compression": 4}},
            "compression",
        ),
    ],
)
def test_create_refuses_it_by_name(method, options, name):
    with pytest.raises(ValueError, match=f"^{name} has no effect on {method}, since"):
        make(method, **options)


@pytest.mark.parametrize(
    "settings", [{"head_rate": 0.1}, {"watching": 0.1}, {"max_images": 3}, {"augment": "shift"}]
)
def test_a_generative_learner_refuses_a_classifiers_settings(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} has no effect"):
        streamcl.create(target="text", backbone=tiny_language_model("t5"), settings=settings)


@pytest.mark.parametrize(
    ("options", "name", "suitable"),
    [
        ({"settings": {"augment": "shift"}}, "augment", samples(3)),
        ({"max_features": 16}, "max_features", events(3)),
    ],
)
def test_the_first_sample_may_show_it_and_then_changes_nothing(options, name, suitable):
    learner = streamcl.create("er", **options)
    before = state_of(learner)
    with pytest.raises(ValueError, match=f"^{name} has no effect"):
        feed(learner, vectors(1))
    assert state_of(learner) == before
    assert feed(learner, suitable).usage.samples == 3


def test_the_server_refuses_before_it_acknowledges(tmp_path):
    with (
        opened(tmp_path, {"method_settings": {"augment": "shift"}}, "cpu", 9, {}) as (
            _,
            intake,
        ),
        TestClient(make_app(intake, None)) as client,
    ):
        answer = client.post("/learn", json={"x": {"size": 1}, "y": "a"})
        assert (answer.status_code, answer.json()["detail"][:21]) == (422, "augment has no effect")
        assert intake.journal.is_empty()


@pytest.mark.parametrize("method", streamcl.methods())
def test_another_learners_whole_settings_are_taken(method):
    first = feed(make(method), samples(1))
    assert first.settings.items() >= SHORT_STREAM_SETTINGS.get(method, {}).items()
    assert state_of(feed(make(method, settings=first.settings), samples(1))) == state_of(first)


@pytest.mark.parametrize(
    ("method", "name"), [("default", "resting"), ("tree-sar", "fix_after"), ("tree-lora", "recall")]
)
def test_a_removed_setting_is_unknown(method, name):
    with pytest.raises(ValueError, match=f"unknown setting '{name}'"):
        make(method, settings={name: 0})


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"batch_size": True}, TypeError, "batch_size must be a valid integer or 'auto', not True"),
        ({"weight_average": 1}, ValueError, "weight_average must be less than 1, not 1"),
        ({"average_span": np.inf}, ValueError, "average_span must be a finite number"),
        ({"drift": "yes"}, TypeError, "drift must be a valid boolean"),
        ({"admission": "balance"}, ValueError, "unknown admission 'balance'. Did you mean"),
    ],
)
def test_a_bad_value_is_named(settings, kind, message):
    with pytest.raises(kind, match=message):
        make("er", settings=settings)


@pytest.mark.usefixtures("own_methods")
def test_a_plugins_parts_may_read_any_of_the_bases_settings():
    read = []
    streamcl.register(
        "mine",
        objective=lambda setup: read.append(setup.settings) or Objective(),
        settings={"own": 1},
    )
    feed(make("mine", settings={"own": 2.5, "smoothing": 0.2}), samples(1))
    assert (read[-1].own, read[-1].smoothing, read[-1].learning_rate) == (2.5, 0.2, 0.003)
    with pytest.raises(ValueError, match=r"^average_span has no effect on mine"):
        make("mine", settings={"weight_average": 0, "average_span": 1})
