"""A sample that counts as several."""

import copy

import numpy as np
import onnxruntime
import pandas
import pytest
from helpers import engine_of, events, feed, make, samples, small_learner, state_of, vectors
from tiny_models import hard_texts, tiny_encoder

import streamcl
from streamcl.testing.contract import tensor_nbytes


def flips(count, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 3)), rng.integers(2, size=count)


@pytest.mark.parametrize("horizon", [None, 1])
@pytest.mark.parametrize("target", ["class", "number", "labels"])
def test_a_fair_coin_whose_heads_weigh_four(target, horizon):
    (xs, heads), horizon = flips(4000, 0), None if target == "labels" else horizon
    learner = streamcl.create(target=target, horizon=horizon)
    ys = [[1] * head for head in heads] if target == "labels" else heads
    learner.learn_many(xs, ys, weights=1 + 3 * heads)
    asked = flips(300, 1)[0]
    found = learner.predict_many(asked) if target == "number" else learner.predict_proba_many(asked)
    assert np.mean([one if target == "number" else one[1] for one in found]) == pytest.approx(
        0.8, abs=0.03
    )


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_weights_within_a_class_move_its_boundary_whatever_their_unit(unit):
    (xs, heads), learner = flips(6000, 0), streamcl.create()
    learner.learn_many(xs, heads, weights=unit * (1 + 3 * (heads == (xs[:, 0] > 0))))
    left, right = learner.predict_proba_many([[-1, 0, 0], [1, 0, 0]])
    assert (left[1], right[1]) == pytest.approx((0.2, 0.8), abs=0.07)


def test_the_kernel_head_answers_as_with_repeats_and_its_export_does_too(
    text_model, tmp_path, fp32
):
    stream, options = hard_texts(14, 0), {"backbone": text_model, "device": "cpu"}
    weighed, repeated = (
        streamcl.create("kernel", **options, settings={"watching": False, "drift": False})
        for _ in "ab"
    )
    for number, (x, y) in enumerate(stream):
        weighed.learn_one(x, y, weight=1 + number % 5, key=number)
        repeated.learn_many(
            [x] * (1 + number % 5), [y] * (1 + number % 5), keys=[number] * (1 + number % 5)
        )
    for learner in (weighed, repeated):
        learner.forget(keys=[3])  # It also brings the trend up to date.
    asked = [x for x, _ in hard_texts(5, 1)]
    found, wanted = (pandas.DataFrame(one.predict_proba_many(asked)) for one in (weighed, repeated))
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert weighed.usage.flops < repeated.usage.flops / 2
    weighed.export(tmp_path / "out")
    ids = engine_of(weighed).inputs.reduced(engine_of(weighed).inputs.of_words(asked[0]))
    ids = ids[ids >= 0][None].astype(np.int64)
    model = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    (row,) = model.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    np.testing.assert_allclose(row, found.iloc[0], atol=2e-3)


def test_an_adapter_trains_by_them(tmp_path, precision):
    settings = {"rank": 2, "adapter_rate": 0.03}
    even = streamcl.create(backbone=tiny_encoder(tmp_path), device="cpu", settings=settings)
    weighed = copy.deepcopy(even)
    for number, (x, y) in enumerate(hard_texts(60, 0)):
        even.learn_one(x, y)
        weighed.learn_one(x, y, weight=1 + number % 2)
    first, second = (
        engine_of(one).schedule.adapters.step.optimizer.parameters for one in (even, weighed)
    )
    assert all(not first[name].equal(second[name]) for name in first if ".up." in name)


@pytest.mark.parametrize("method", ["default", "kernel"])
def test_they_are_counted_saved_refitted_and_the_same_in_a_batch(method):
    xs, ys = map(list, zip(*vectors(400), strict=True))
    weights = [1] * 150 + [0.5, 0, 3, 1, 2.25] * 50
    budget = streamcl.Budget("300k", "128KiB")
    batch, loop = (small_learner(method=method, budget=budget) for _ in "ab")
    batch.learn_many(np.array(xs[:151]), ys[:151], weights=np.array(weights[:151]))
    batch = copy.deepcopy(batch)
    batch.learn_many(np.array(xs[151:]), ys[151:], weights=pandas.Series(weights[151:]))
    for x, y, weight in zip(xs, ys, weights, strict=True):
        loop.learn_one(x, y, weight=weight)
    assert state_of(batch) == state_of(loop)
    usage = loop.usage
    assert usage.samples == 350
    assert usage.nbytes_by_item["sample_weights"] > 4 * usage.memory_slots
    assert tensor_nbytes(loop) <= usage.nbytes <= usage.peak_nbytes <= usage.byte_budget
    stores = (engine_of(one).memory.store for one in (loop, loop.refit()))
    before, after = (np.unique(store.weights(np.arange(store.size))).tolist() for store in stores)
    assert before == after == [0.5, 1, 2.25, 3]


def test_a_forgotten_or_relabelled_weight_leaves_the_prior():
    (xs, heads), learner = flips(2000, 0), streamcl.create()
    learner.learn_many(xs, heads)
    learner.learn_one([0, 0, 0], 1, weight=9000, key="heavy")
    offsets = engine_of(learner).schedule.prior.offsets
    learner.relabel("heavy", 0)
    assert offsets[0] - offsets[1] == pytest.approx(np.log(10), abs=0.2)
    learner.forget(keys=["heavy"])
    assert offsets[0] - offsets[1] == pytest.approx(0, abs=0.2)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, 1e16, "5", [5]])
def test_a_bad_weight_is_refused_and_changes_nothing(weight):
    learner, ((x, y),) = feed(small_learner(), events(20)), events(1)
    before = state_of(learner)
    with pytest.raises((TypeError, ValueError), match="weight"):
        learner.learn_one(x, y, weight=weight)
    with pytest.raises((TypeError, ValueError), match="weight"):
        learner.learn_many([x, x], [y, y], weights=[1, weight])
    with pytest.raises(ValueError, match="2 labels but 1 weights"):
        learner.learn_many([x, x], [y, y], weights=[1])
    assert state_of(learner) == before


def test_a_method_that_cannot_use_them_refuses_any_but_one():
    learner, ((x, y),) = make("al-sar"), samples(1)
    learner.learn_one(x, y, weight=1)
    with pytest.raises(ValueError, match="al-sar cannot use weights"):
        learner.learn_one(x, y, weight=2)


def test_river_gives_them_as_w():
    model, learner = streamcl.RiverClassifier(), streamcl.create(horizon=1)
    for x, y in events(50):
        model.learn_one(x, y, w=2.5)
        learner.learn_one(x, y, weight=2.5)
    assert state_of(model.learner) == state_of(learner)
