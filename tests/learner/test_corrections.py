"""Keys, relabel, forget, rename, neighbours and refit."""

import copy

import numpy as np
import pytest
from helpers import CLOSED_FORM, engine_of, events, feed, make, network_for, samples, state_of
from hypothesis import given, settings
from hypothesis import strategies as st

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
    # With no memory, it cannot know that "mended" has lost its only sample.
    assert learner.classes == ["first", "c3"] + ["mended"] * (not learner.usage.memory_slots)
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
    assert "mlp:8" in fresh.refit(backbone="mlp:8").plan
    assert state_of(fresh) == state_of(refit(-5e-4))
    assert np.mean([fresh.predict_one(x) == y for x, y in events(100, 1)]) > 0.85
    assert fresh.neighbours(events(200)[5][0], 1) == [
        streamcl.Neighbour("key-5", events(200)[5][1], 1)
    ]


ACCOUNT = 4532015112830366.0


@pytest.mark.parametrize("method", ["default", "slda", "kernel"])
@pytest.mark.parametrize("others", ["none", "small", "alike", "absent", "constant"])
@pytest.mark.parametrize("count", [3, 60])
def test_a_forgotten_value_is_in_no_statistic(method, others, count):
    learner, rng = streamcl.create(method, backbone="auto", device="cpu"), np.random.default_rng(0)
    learner.learn_one({"account": ACCOUNT, "z": 0.0}, True, key="first")
    draw = {"small": rng.normal, "alike": lambda: rng.integers(4e15, 5e15), "constant": lambda: 7}
    stream = [
        {"account": draw.get(others, lambda: None)(), "z": z} for z in rng.normal(size=count + 100)
    ]
    feed(learner, [(x, x["z"] > 0) for x in stream[: count * (others != "none")]])
    assert learner.forget(keys=["first"]) == 1
    assert not any(
        form(ACCOUNT).tobytes() in state_of(learner) for form in (np.float64, np.float32)
    )
    feed(learner, [(x, x["z"] > 0) for x in stream[count:]])
    assert learner.predict_many(stream[0] | {"z": z} for z in (-1.5, 1.5)) == [False, True]


def test_a_forgotten_target_is_in_no_statistic():
    learner = streamcl.create(target="number")
    learner.learn_many([[1], [2], [3]], [ACCOUNT, 5, 6], keys=range(3))
    learner.forget(keys=[0])
    assert np.float64(ACCOUNT).tobytes() not in state_of(learner)
    assert learner.predict_one([2]) == pytest.approx(5.5, abs=1)


@pytest.mark.parametrize("method", ["default", "slda", "kernel"])
def test_a_correction_that_touches_nothing_changes_nothing(method):
    learner = streamcl.create(method, backbone="auto", horizon=1, device="cpu")
    learner.learn_many([[1e12], [1], [-1], [2]], [True, True, False, True], keys=range(4))
    before = state_of(learner)
    assert learner.forget(keys=[9], label="none") == learner.relabel(9, "new") == 0
    learner.rename(True, True)
    assert state_of(learner) == before


def test_a_wild_value_is_still_found_after_another_sample_is_forgotten():
    learner, xs = streamcl.create(), np.random.default_rng(0).normal(size=(500, 1))
    learner.learn_many([[1e12], [1], [-1], [2]], [True, True, False, True], keys=range(4))
    learner.forget(keys=[3])
    learner.learn_many(xs[:400], xs[:400, 0] > 0)
    assert np.mean(learner.predict_many(xs[400:]) == (xs[400:, 0] > 0)) > 0.93


@pytest.mark.parametrize("place", [0, 700])
def test_one_long_key_takes_no_room_from_the_others(place):
    def slots(long):
        learner = streamcl.create(budget=streamcl.Budget("10k", "64KiB"), backbone="mlp:8")
        keys = [long if number == place else number for number in range(1500)]
        learner.learn_many([[number] for number in range(1500)], [0, 1] * 750, keys=keys)
        return learner.usage.memory_slots

    assert slots("k" * 256) > 0.97 * slots("k")


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([1, 7, 8, 36, 256]), min_size=1, max_size=4),
    st.sampled_from(["default", "kernel"]),
)
def test_keys_of_any_lengths_are_found_saved_and_counted(lengths, method):
    learner = streamcl.create(
        method, budget=streamcl.Budget("10k" if method == "default" else None, "128KiB")
    )
    keys = [f"{number:#>{lengths[number % len(lengths)]}}" for number in range(90)]
    learner.learn_many([[number] for number in range(60)], [0] * 60, keys=keys[:60])
    twin = copy.deepcopy(learner)
    for one in (learner, twin):
        one.learn_many([[number] for number in range(60, 90)], [1] * 30, keys=keys[60:])
        assert one.forget(keys=keys[11:15]) == 4
    assert state_of(twin) == state_of(learner)
    assert {one.key for one in learner.neighbours([0], 99)} == {*keys[:11], *keys[15:]}
    assert not any(key.encode() in state_of(learner) for key in keys[11:15] if len(key) > 6)
    assert tensor_nbytes(learner) <= learner.usage.nbytes <= 128 * 1024


@pytest.mark.parametrize(
    "options",
    [{}, {"horizon": 1}, {"target": "labels"}, {"method": "kernel", "backbone": "linear"}],
    ids=str,
)
def test_a_typo_that_is_relabelled_back_leaves_no_class(options):
    xs, ys = zip(*events(400), strict=True)
    form = (lambda y: [y]) if "target" in options else str
    learner = streamcl.create(**options)
    learner.learn_many(xs, list(map(form, ys)), keys=range(400))
    classes, before = learner.classes, learner.predict_many(xs)
    learner.relabel(200, form("typo")), learner.relabel(200, form(ys[200]))
    learner.rename("typo", "low")  # It is gone already.
    assert learner.classes == classes
    assert sum(a == b for a, b in zip(learner.predict_many(xs), before, strict=True)) > 385


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 1}, {"method": "kernel", "backbone": "linear"}], ids=str
)
def test_a_relabelled_number_is_learned(options):
    learner, xs = streamcl.create(target="number", **options), np.linspace(0, 1, 40)[:, None]
    learner.learn_many(xs, [*(10 * xs[:30, 0]), *[-50.0] * 10], keys=range(40))
    assert [learner.relabel(key, 10 * xs[key, 0]) for key in range(30, 40)] == [1] * 10
    learner.learn_many(np.tile(xs[:20], (20, 1)), np.tile(10 * xs[:20, 0], 20))
    assert learner.predict_one([0.9]) == pytest.approx(9, abs=1.5)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_forgetting_wrong_labels_lifts_their_quarantine_and_their_mark_on_the_calibration(
    one_by_one,
):
    xs, ys = zip(*events(700), strict=True)
    learner = streamcl.create()
    learner.learn_many(xs[:600], ys[:600])
    monitor, flipped = engine_of(learner).monitor, {"low": "high", "high": "low"}
    learner.learn_many(xs[600:640], map(flipped.get, ys[600:640]), keys=range(40))
    assert engine_of(learner).memory.store.drawable < 600
    for keys in [[key] for key in range(40)] if one_by_one else [range(40)]:
        learner.forget(keys=keys)
    assert engine_of(learner).memory.store.drawable == 600
    assert monitor.calibration.factor > 0.6
