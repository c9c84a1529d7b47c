"""Keys, relabel, forget, rename, neighbours and refit."""

import numpy as np
import pytest
from helpers import CLOSED_FORM, events, feed, make, network_for, samples, state_of

import streamcl
from streamcl import Budget
from streamcl.testing.contract import tensor_nbytes

STREAM = samples(48)
UNWATCHED = {"watching": False}


def keyed(learner, stream):
    learner.learn_many(*zip(*stream, strict=True), keys=[f"key-{n}" for n in range(len(stream))])
    return learner


@pytest.mark.parametrize("method", [m for m in streamcl.methods() if m != "artihippo"])
def test_every_method_takes_every_correction_and_goes_on(method, tmp_path):
    learner, (image, _) = keyed(make(method), STREAM), STREAM[-1]
    assert 0 <= learner.usage.nbytes - tensor_nbytes(learner) < 2048
    assert learner.usage.nbytes_by_item["keys"] > 0
    assert learner.relabel("key-47", "mended") == 1
    assert ("key-47", "mended") in [(n.key, n.label) for n in learner.neighbours(image, 3)]
    assert (learner.forget(keys=["key-47", "never given"]), learner.forget(keys=["key-47"])) == (
        1,
        0,
    )
    assert learner.forget(label="c1") > 0
    learner.rename("c0", "first")
    learner.rename("c2", "c3")
    assert learner.classes == ["first", "c3", "mended"]
    assert list(learner.predict_proba_one(image)) == learner.classes
    saved = state_of(learner)
    assert not any(gone in saved for gone in (image.tobytes(), b"key-47", b'\\"c1\\"'))
    (tmp_path / "saved").write_bytes(saved)
    resumed = streamcl.load(tmp_path / "saved", backbone=network_for(method), device="cpu")
    assert state_of(feed(resumed, STREAM[:12])) == state_of(feed(learner, STREAM[:12]))


@pytest.mark.parametrize("method", ["default", "er", "slda", "lb-cl"])
def test_a_learner_that_has_forgotten_everything_learns_again(method):
    learner = keyed(make(method), STREAM)
    learner.forget(keys=[f"key-{n}" for n in range(48)])
    assert learner.neighbours(STREAM[0][0]) == []
    for label in learner.classes:
        learner.forget(label=label)
    assert learner.predict_one(STREAM[0][0]) is None
    assert feed(learner, STREAM[:12]).predict_one(STREAM[0][0]) == "c0"


@pytest.mark.parametrize("method", CLOSED_FORM[:3])
@pytest.mark.parametrize("kind", ["images", "vectors", "images, without a memory"])
def test_a_closed_form_head_ends_as_if_it_had_been_told_so_at_first(method, kind):
    stream, options = STREAM, {"settings": UNWATCHED | {"keeps_features": "," not in kind}}
    if kind == "vectors":
        stream, options["backbone"] = [(x[0].ravel()[:5] / 1, y) for x, y in STREAM], "linear"
    corrected, told = (make(method, budget=Budget("10M"), **options) for _ in range(2))
    keyed(corrected, stream).relabel("key-40", "c0")
    corrected.forget(keys=["key-41"])
    corrected.rename("c3", "c1")
    corrected.learn_one(*stream[0])
    truth = [(x, "c1" if y == "c3" else y) for x, y in stream]
    feed(told, [*truth[:40], (stream[40][0], "c0"), *truth[42:], stream[0]])
    between = (stream[0][0] // 2 + stream[-1][0] // 2).astype(stream[0][0].dtype)
    assert corrected.predict_proba_one(between) == pytest.approx(
        told.predict_proba_one(between), abs=1e-5
    )
    assert corrected.usage.correction_flops > 0


def test_keys_are_shared_typed_and_take_slots():
    learner = feed(make("balanced-er"), STREAM)
    slots = learner.usage.memory_slots
    for key in (7, 7, "7", "k" * 200):
        learner.learn_one(*STREAM[0], key=key)
    assert learner.usage.memory_slots < slots
    assert (learner.relabel(7, "c1"), learner.forget(keys=["7"])) == (2, 1)
    assert learner.usage.peak_nbytes <= 48 * 1024


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda learner: learner.learn_one(*STREAM[0], key=1.5), "string or an integer"),
        (lambda learner: learner.learn_one(*STREAM[0], key="k" * 300), "at most 256"),
        (lambda learner: learner.forget(keys="key-1"), "must be a list"),
        (lambda learner: learner.forget(keys=["key-1", None]), "string or an integer"),
        (lambda learner: learner.forget(), "keys or a label"),
        (lambda learner: learner.rename("nobody", "c0"), "no class 'nobody'"),
        (lambda learner: learner.relabel("key-1", "x" * 50_000), "too small"),
    ],
)
def test_a_bad_correction_changes_nothing(call, cause):
    before = state_of(learner := keyed(make("default"), STREAM))
    with pytest.raises((TypeError, ValueError), match=cause):
        call(learner)
    assert state_of(learner) == before


def test_artihippo_renames_and_refuses_the_rest_by_name():
    learner = keyed(make("artihippo"), STREAM)
    learner.rename("c0", "first")
    assert learner.classes[0] == "first"
    for call in (lambda: learner.forget(label="c1"), lambda: learner.rename("c1", "c2")):
        with pytest.raises(ValueError, match="artihippo cannot"):
            call()


def test_a_refit_owes_nothing_to_a_forgotten_sample():
    def refit(secret):
        learner = keyed(streamcl.create(), stream := events(200))
        learner.learn_one(stream[0][0] | {"tiny": secret}, "low", key="secret")
        learner.forget(keys=["secret"])
        return learner.refit()

    fresh = refit(3e-4)
    assert state_of(fresh) == state_of(refit(-5e-4))
    assert np.mean([fresh.predict_one(x) == y for x, y in events(100, 1)]) > 0.85
    assert fresh.neighbours(events(200)[5][0], 1) == [
        streamcl.Neighbour("key-5", events(200)[5][1], 1)
    ]
