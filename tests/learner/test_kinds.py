"""Every kind of sample and of target: in both precisions, and through pickle and deepcopy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    ADAPTERS,
    SHORT_STREAM_SETTINGS,
    WRITERS,
    engine_of,
    events,
    feed,
    in_tiers,
    make,
    samples,
    state_of,
    tiny_network,
    vectors,
)
from tiny_models import save_text_model, texts

import streamcl
from streamcl.core.rng import seeded
from streamcl.testing.language_models import lessons, tiny_language_model
from streamcl.testing.subjects import GenerativeSubject

ROOMY = streamcl.Budget(updates_per_sample=0.5, memory="1MiB")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """By name: the arguments for it, and a stream."""
    text = save_text_model("distilbert", tmp_path_factory.mktemp("text"))
    with seeded(0):
        dense = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.GELU())
    return {
        "images": ({"backbone": "compact:4"}, samples(120, classes=3)),
        "texts": ({"backbone": text, "max_tokens": 12}, texts(120, np.random.default_rng(0))),
        "vectors": ({"backbone": dense}, vectors(120)),
        "dicts": ({"backbone": "mlp:16"}, events(120)),
    }


@pytest.mark.parametrize("target", ["class", "number"])
@pytest.mark.parametrize("kind", ["images", "texts", "vectors", "dicts"])
def test_it_learns_in_either_precision(kinds, kind, target, precision):
    options, stream = kinds[kind]
    if target == "number":
        stream = [(x, 10.0 * (y == stream[0][1])) for x, y in stream]
    settings = {"precision": precision, "learning_rate": 0.01, "weight_average": 0.8}
    learner = feed(
        make("balanced-er", target=target, budget=ROOMY, settings=settings, **options), stream * 2
    )
    assert engine_of(learner).network.bf16 == (precision == "bf16")
    inputs, truths = zip(*stream, strict=True)
    for answers in (learner.predict_many(inputs), list(map(learner.predict_one, inputs))):
        if target == "number":
            assert np.abs(np.subtract(answers, truths)).mean() < 0.5 * np.std(truths)
        else:
            assert np.mean(np.array(answers) == truths) > 0.85


@pytest.mark.parametrize("architecture", ["t5", "llama", "idefics3"])
def test_it_learns_to_generate_in_either_precision(architecture, precision):
    images = [samples(1)[0][0]] * (architecture == "idefics3")
    lesson = [(streamcl.Prompt("red cat", images), "one"), (streamcl.Prompt("dog"), "three")]
    settings = {"rank": 8, "alpha": 16, "learning_rate": 0.01, "batch_size": 4, "answer_tokens": 4}
    learner = streamcl.create(
        target="text",
        backbone=tiny_language_model(architecture),
        max_tokens=8,
        settings=settings,
        budget=streamcl.Budget(updates_per_sample=2),
        device="cpu",
    )
    assert engine_of(learner).network.bf16 == (precision == "bf16")
    assert learner.predict_one(lesson[0][0]) != "one"
    assert feed(learner, lesson * 20).predict_many(x for x, _ in lesson) == ["one", "three"]


def assert_copies_go_on_alike(learner, stream):
    """Before any sample, and then after an update and a prediction."""
    first = pickle.loads(pickle.dumps(learner))
    middle = len(stream) * 2 // 3
    feed(learner, stream[:middle]).predict_one(stream[0][0])
    copies = copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))
    wanted = state_of(feed(learner, stream[middle:]))
    assert learner.usage.steps
    assert state_of(feed(first, stream)) == wanted
    for other in copies:
        assert other.usage.samples == middle
        assert state_of(feed(other, stream[middle:])) == wanted


@pytest.mark.parametrize("method", in_tiers(streamcl.methods()))
def test_every_method_survives_copying_with_a_users_module(method):
    assert_copies_go_on_alike(make(method), samples(36))


@pytest.mark.parametrize("kind", ["images", "texts", "vectors", "dicts"])
@pytest.mark.parametrize(
    "method",
    in_tiers([m for m in streamcl.methods() if m != "artihippo"], quick=("default", "slda")),
)
def test_every_kind_of_sample_survives_copying(kinds, method, kind):
    options, stream = kinds[kind]
    if kind == "images" and method in ADAPTERS:
        options = {"backbone": "timm:test_vit", "image_size": 16}
    settings, budget = SHORT_STREAM_SETTINGS.get(method), streamcl.Budget(updates_per_sample=0.3)
    assert_copies_go_on_alike(
        make(method, budget=budget, settings=settings, **options), stream[:36]
    )


@pytest.mark.parametrize("method", in_tiers(WRITERS, quick=["default"]))
def test_a_generative_learner_survives_copying(method):
    assert_copies_go_on_alike(GenerativeSubject(method, {}).make(), lessons(18))


def test_a_copy_keeps_the_layers_that_the_user_put_in_eval_mode():
    module = tiny_network()
    module[1].eval()
    learner = make("er", backbone=module, settings={"weight_average": 0}, target="number")
    assert_copies_go_on_alike(learner, [(x, float(y[1:])) for x, y in samples(36)])


def test_a_copy_refuses_what_the_original_would():
    other = copy.deepcopy(streamcl.create(settings={"augment": "shift"}))
    with pytest.raises(ValueError, match="augment has no effect"):
        feed(other, events(1))
