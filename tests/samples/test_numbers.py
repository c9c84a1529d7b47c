"""Targets that are numbers."""

import re

import numpy as np
import pytest
from helpers import SHORT_STREAM_SETTINGS, feed, make, samples, state_of
from river import checks, multioutput

import streamcl


def prices(count, seed=0, slope=500):
    rng = np.random.default_rng(seed)
    return [({"size": x, "noise": z}, 1e9 + slope * x) for x, z in rng.normal(size=(count, 2))]


def error(learner, stream):
    return np.mean([abs(learner.predict_one(x) - y) for x, y in stream])


def test_it_learns_amounts_of_any_offset_despite_a_wild_one_and_resumes(tmp_path):
    learner, stream = streamcl.create(target="number"), prices(500)
    assert learner.predict_one(stream[0][0]) is None
    learner.learn_one(*stream[0])
    assert learner.predict_one(stream[1][0]) == stream[0][1]
    feed(learner, [(stream[1][0], -1e15), *stream[1:400]]).save(tmp_path / "saved")
    resumed = feed(streamcl.load(tmp_path / "saved"), stream[400:])
    assert state_of(resumed) == state_of(feed(learner, stream[400:]))
    assert error(learner, prices(50, 1)) < 60
    assert learner.classes == []
    assert learner.neighbours(stream[7][0], 1)[0].label == stream[7][1]


@pytest.mark.parametrize("horizon", [None, 1])
def test_mostly_zero_targets_keep_their_total_despite_a_wild_one(horizon):
    rng, learner = np.random.default_rng(0), streamcl.create(target="number", horizon=horizon)
    xs, answers = rng.normal(size=(2500, 2)), []
    ys = rng.lognormal(4, 0.5, 2500) * (rng.random(2500) < np.where(xs[:, 0] > 0, 0.2, 0.04))
    for place, (x, y) in enumerate(zip(xs, ys, strict=True)):
        answers.append(learner.predict_one(x))
        learner.learn_one(x, 1e12 if place in (3, 300) else y)
    assert sum(answers[700:]) == pytest.approx(ys[700:].sum(), rel=0.12)


def test_it_follows_a_change_of_rule():
    learner = feed(streamcl.create(target="number"), prices(800) + prices(300, 1, -500))
    assert learner.usage.rule_changes == 1
    assert error(learner, prices(50, 2, -500)) < 100


@pytest.mark.parametrize("method", ["default", "al-sar", "tree-lora"])
def test_numbers_from_images(method):
    stream = [(x, float(x[..., 0].mean())) for x, _ in samples(120)]
    settings = SHORT_STREAM_SETTINGS.get(method, {}) | {"learning_rate": 0.01}
    settings |= {"head_rate": 0.02} if "rank" in settings else {}
    learner = feed(make(method, target="number", settings=settings), stream)
    assert error(learner, stream[-20:]) < 0.7 * np.std([y for _, y in stream[-20:]])


@pytest.mark.parametrize("method", ["slda", "der++", "mir", "icarl", "artihippo"])
def test_methods_for_classes_alone_say_so(method):
    with pytest.raises(
        ValueError, match=f"numbers has no classes, which the loss of {re.escape(method)} needs"
    ):
        make(method, target="number", image_size=8)


@pytest.mark.parametrize("y", ["12", None, float("nan"), 10**400])
def test_a_target_that_is_no_number_is_refused(y):
    with pytest.raises((TypeError, ValueError), match="target"):
        streamcl.create(target="number").learn_one([1], y)


def test_amounts_given_as_labels_get_a_warning():
    with pytest.warns(UserWarning, match='target="number"'):
        feed(streamcl.create(), [(x, round(y)) for x, y in prices(120)])


def test_rivers_checks():
    regressor = streamcl.RiverRegressor(backbone="mlp:8", budget=streamcl.Budget("5k", "128KiB"))
    checks.check_estimator(regressor)


def test_several_labels_a_sample_through_rivers_wrapper():
    model = multioutput.PerOutputClassifier(streamcl.RiverClassifier())
    for x, _ in prices(200):
        model.learn_one(x, {"large": x["size"] > 0, "loud": x["noise"] > 0})
    assert model.predict_one({"size": 2, "noise": -2}) == {"large": True, "loud": False}
