"""Vectors and feature dicts."""

import datetime as dt
import pickle
from decimal import Decimal
from functools import reduce

import numpy as np
import pytest
import torch
from helpers import (
    ADAPTERS,
    CLOSED_FORM,
    events,
    feed,
    samples,
    small_learner,
    state_of,
    tiny_network,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from river import checks, compose, datasets, evaluate, metrics, preprocessing
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.samples.columns import Columns, KeyedColumns
from streamcl.samples.features import read_features
from streamcl.testing.contract import tensor_nbytes

VALUES = st.one_of(st.none(), st.floats(-1e6, 1e6, width=32), st.text(max_size=2), st.booleans())
DICTS = st.dictionaries(st.one_of(st.text(max_size=3), st.integers(2, 50)), VALUES, max_size=30)


def accuracy(learner, stream):
    answers = learner.predict_many(x for x, _ in stream)
    return np.mean([answer == y for answer, (_, y) in zip(answers, stream, strict=True)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_from_unscaled_numbers_and_categories(device):
    learner = feed(streamcl.create(device=device), events(400))
    assert learner.plan == "default on mlp:64, batch 32"
    assert accuracy(learner, events(200, seed=1)) > 0.92


def test_a_key_that_comes_late_is_learned():
    stream = [({"old": x["huge"]}, y) for x, y in events(100)] + events(500)
    assert accuracy(feed(streamcl.create(), stream), events(200, seed=1)) > 0.9


def test_words_count_for_being_there_even_in_shared_columns():
    rng = np.random.default_rng(0)
    stream = [({f"early{n}": 1 for n in range(48)}, False)]
    stream += [({f"word{n}": 1}, bool(n % 2)) for n in rng.integers(3, size=200)]
    learner = feed(streamcl.create(max_features=64), stream)
    assert accuracy(learner, stream[-20:]) == 1


@given(st.lists(st.lists(VALUES.filter(lambda v: not isinstance(v, str)), min_size=2, max_size=2)))
def test_the_statistics_are_those_of_the_present_values(rows):
    rows = [[1.0, 2.0], *rows[:3]]  # Among more, a wild one would be left out.
    columns = Columns(2)
    for row in rows:
        columns.observe(read_features(row))
    table = np.array(rows, float)
    means, scales, offsets = columns.standardisation()
    spreads = np.nanstd(table, 0)
    assert means == pytest.approx(np.nanmean(table, 0), rel=1e-5, abs=1e-6)
    assert 1 / scales == pytest.approx(np.where(spreads > 0, spreads, 1), rel=1e-5)
    assert offsets == pytest.approx(np.isnan(table).mean(0))


def test_one_wild_value_does_not_flatten_a_feature():
    columns = Columns(1)
    for value in [*np.random.default_rng(0).normal(size=1000), 1e30]:
        columns.observe(read_features([value]))
    assert 0.25 < columns.standardisation()[1, 0] < 1


@given(st.lists(DICTS, max_size=5), st.randoms())
def test_the_order_of_keys_changes_nothing(rows, random):
    one, other = KeyedColumns(16), KeyedColumns(16)
    for row in rows:
        shuffled = dict(random.sample(list(row.items()), len(row)))
        placed = one.observe(read_features(row)), other.observe(read_features(shuffled))
        np.testing.assert_array_equal(*placed)


def test_equal_samples_in_other_types_are_one_sample():
    moment = dt.datetime(1970, 1, 2)
    plain = read_features({"n": 2.0, "flag": 1, "at": moment, "kind": "a"})
    for at in (moment, moment.date(), np.datetime64(moment, "ns"), moment.replace(tzinfo=dt.UTC)):
        other = {"n": Decimal(2), np.str_("flag"): np.True_, "at": at, "kind": np.str_("a")}
        assert (read_features(other | {"gone": None, "blank": ""}) == plain).all()
    for vector in ((1, 2), np.array([1, 2], np.uint8), torch.tensor([1, 2], dtype=torch.bfloat16)):
        assert read_features(vector).tolist() == [1, 2]


@pytest.mark.parametrize(
    "method", ["default", "al-sar", "der++", "mir", "gdumb", "icarl", "slda", "ridge", "lb-cl"]
)
@pytest.mark.slow
def test_every_engine_keeps_its_budget_and_resumes(method, tmp_path):
    settings = {"layers": "all", "rank": 2, "segment_samples": 30} if method in ADAPTERS else None
    budget = streamcl.Budget("60k", "96KiB")
    backbone = "linear" if method in CLOSED_FORM else "mlp:8"
    options = {"method": method, "backbone": backbone, "budget": budget, "settings": settings}
    whole, stream = small_learner(**options, max_features=16), events(80)
    with FlopCounterMode(display=False) as counter:
        feed(whole, stream[:37]).save(tmp_path / "saved")
        usage = feed(whole, stream[37:]).usage
    assert usage.steps
    assert counter.get_total_flops() <= usage.flops <= 80 * 60_000
    assert tensor_nbytes(whole) <= usage.nbytes <= 96 * 1024
    assert state_of(feed(streamcl.load(tmp_path / "saved"), stream[37:])) == state_of(whole)


def test_predictions_hold_between_updates_though_keys_and_statistics_move():
    learner, probe = feed(small_learner(), events(100)), {"tiny": 1e-4, "new": 5}
    while learner.samples_until_update < 3:
        feed(learner, events(1))
    before, state = learner.predict_proba_one(probe), state_of(learner)
    assert state_of(learner) == state
    learner.learn_one({"tiny": 7, "new": 1}, "low")
    assert learner.predict_proba_one(probe) == before


def test_vectors_suit_a_closed_form_head_and_your_own_module():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    vectors = 5 * np.eye(3)[labels] + rng.normal(size=(200, 3))
    for options in ({"method": "slda", "backbone": "auto"}, {"backbone": nn.Linear(3, 8)}):
        learner = streamcl.create(**options)
        learner.learn_many(vectors, labels)
        assert learner.predict_many(5 * np.eye(3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "bad", "cause"),
    [
        ([1, 2], [1, 2, 3], "vectors of 2 numbers, not 3"),
        ([1, 2], {"a": 1}, "not dicts"),
        ([1, 2], np.array([1, np.inf]), "feature 1 is infinite"),
        ([1, 2], [1, "a"], "put categories in a dict"),
        ([1, 2], [], "empty"),
        ([1, 2], np.zeros((8, 8), np.uint8), r"not ndarray of shape \(8, 8\)"),
        ({"a": 1}, [1], "not vectors"),
        ({"a": 1}, {"new": 1, "a": 10**400}, "feature 'a' is infinite or beyond"),
        ({"a": 1}, {"a": [1j]}, "feature 'a.0' must be a number"),
        ({"a": 1}, {"a": {"b": 1}, "a.b": 2}, "two features are called 'a.b'"),
        ({"a": 1}, {"a": [0] * 70_000}, "over 65,536 values"),
        ({"a": 1}, {"a": reduce(lambda inner, _: [inner], range(40), 1)}, "more than 32 deep"),
        ({"a": 1}, {1.5: 1}, "a feature's name"),
        ({"a": 1}, dict.fromkeys(range(70_000), 1), "at most 65,536"),
        (np.zeros((8, 8), np.uint8), {"a": 1}, "takes images"),
    ],
)
def test_bad_features_are_named_and_change_nothing(first, bad, cause):
    learner = feed(small_learner(), [(first, "a")])
    before = state_of(learner)
    for call in (
        lambda: learner.learn_many([first, bad], [1, 2]),
        lambda: learner.predict_one(bad),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert state_of(learner) == before


def test_a_refused_first_batch_settles_nothing():
    learner = small_learner()
    for batch in ([[1, 2], [1]], [[1, 2], np.zeros((8, 8), np.uint8)]):
        with pytest.raises((TypeError, ValueError), match="takes"):
            learner.learn_many(batch, ["a", "b"])
    assert state_of(learner) == state_of(small_learner())


def test_rivers_own_checks_pass_with_nothing_waived():
    model = streamcl.RiverClassifier()
    assert not model._unit_test_skips()
    checks.check_estimator(model)


def test_it_works_in_a_pipeline_with_late_labels():
    model = compose.Discard("age_of_domain") | preprocessing.MinMaxScaler()
    model |= streamcl.RiverClassifier()
    stream, both = datasets.Phishing().take(400), metrics.Accuracy() + metrics.LogLoss()
    score, loss = evaluate.progressive_val_score(stream, model, both, delay=20).get()
    assert score > 0.8
    assert loss < 1


def test_it_takes_images_and_pickles_with_your_own_module():
    budget = streamcl.Budget(updates_per_sample=1, memory="256KiB")
    model = streamcl.RiverClassifier(backbone=tiny_network(), budget=budget)
    for image, label in (stream := samples(100, classes=2)):
        model.learn_one({"image": Image.fromarray(image)}, label)
    copy = pickle.loads(pickle.dumps(model))
    assert [copy.predict_one(x) for x, _ in stream[-9:]] == [y for _, y in stream[-9:]]
    assert model._raw_memory_usage == model.learner.usage.nbytes
    assert model.clone().predict_proba_one(image) == {}


def test_it_takes_a_freeze_depth_and_opens_a_pickle_that_has_none():
    model = streamcl.RiverClassifier("er", "mlp:8", freeze_depth=1).clone()
    assert list(feed(model, events(40)).learner.usage.steps_by_freeze_depth) == [1]
    state = streamcl.RiverClassifier().__getstate__()
    del state["freeze_depth"]
    (older := object.__new__(streamcl.RiverClassifier)).__setstate__(state)
    assert older.clone().freeze_depth is None
