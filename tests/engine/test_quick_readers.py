"""Learning at two speeds: the readers of the recent past, and their weights."""

import copy

import numpy as np
import pytest
from helpers import engine_of, feed, in_tiers, make, samples, state_of, tiny_network
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.engine.recent.mixture import Slow
from streamcl.engine.recent.of_classes import ClassMixture
from streamcl.engine.recent.window import Window
from streamcl.learner.config import UNCHOSEN
from streamcl.rules.window import METRIC_DECAY, METRIC_RATE, NEAR, add, reweigh, search
from streamcl.samples.classes import Classes
from streamcl.testing.contract import tensor_nbytes


def runs(count, seed=0, stay=0.9):
    """The inputs say nothing, and a label is likely to repeat."""
    rng, label, stream = np.random.default_rng(seed), 0, []
    for _ in range(count):
        label = label if rng.random() < stay else int(rng.integers(3))
        stream.append(({"noise": float(rng.normal())}, label))
    return stream


def prequential(learner, stream, horizon=1):
    answers = []
    for place, (x, _) in enumerate(stream):
        answers.append(learner.predict_one(x))
        if place >= horizon - 1:
            learner.learn_one(*stream[place - horizon + 1])
    return answers


def late_accuracy(learner, stream):
    return np.mean(
        [a == y for a, (_, y) in zip(prequential(learner, stream), stream, strict=True)][200:]
    )


@pytest.mark.parametrize("options", [{}, {"method": "slda", "backbone": "linear"}], ids=str)
def test_with_a_horizon_of_one_it_uses_the_last_labels(options):
    assert late_accuracy(streamcl.create(horizon=1, **options), runs(600)) > 0.85
    assert late_accuracy(streamcl.create(**options), runs(600)) < 0.6


def test_labels_that_come_late_are_not_trusted_as_fresh_ones():
    def log_loss(horizon):
        learner, stream, losses = streamcl.create(horizon=horizon), runs(1400), []
        for (x, y), due in zip(stream[59:], stream, strict=False):
            losses.append(-np.log(learner.predict_proba_one(x).get(y, 1)))
            learner.learn_one(*due)
        return np.mean(losses[650:])

    # Labels 60 samples old say nothing here, and even chances lose log 3.
    assert log_loss(60) < 1.2 * np.log(3)
    assert log_loss(1) > 1.8 * np.log(3)


def test_with_no_horizon_the_last_samples_do_not_decide():
    stream, ending = runs(900, stay=0), [({"noise": 0.1 * n}, 1) for n in range(12)]
    chances = feed(streamcl.create(), stream + ending).predict_proba_one({"noise": 0.5})
    assert chances == pytest.approx(dict.fromkeys(range(3), 1 / 3), abs=0.1)


def test_numbers_follow_a_wandering_level():
    rng = np.random.default_rng(0)
    xs, level = rng.normal(size=1000), rng.normal(size=1000).cumsum()
    stream = [({"x": float(x)}, float(y)) for x, y in zip(xs, 3 * xs + level, strict=True)]
    answers = prequential(streamcl.RiverRegressor(), stream)
    # A step of the level cannot be foreseen, and has a mean size of 0.8.
    assert np.abs(answers - (3 * xs + level))[500:].mean() < 1.3


@pytest.mark.parametrize("length", [15, 150])
def test_a_file_sorted_by_class_does_not_teach_it_to_repeat_the_last_label(length):
    rng = np.random.default_rng(0)
    labels = np.repeat(range(5), length)
    inputs = 6 * np.eye(5)[labels] + rng.normal(size=(len(labels), 5))
    plain, quick = (
        feed(streamcl.create(horizon=h), list(zip(inputs, labels, strict=True))) for h in (None, 1)
    )
    asked = inputs + rng.normal(size=inputs.shape) / 2
    scores = [np.mean(learner.predict_many(asked) == labels) for learner in (plain, quick)]
    assert scores[1] >= scores[0] - 0.03


def test_a_frozen_backbones_features_are_read_at_no_further_pass():
    def usage(horizon):
        frozen = tiny_network().requires_grad_(False)
        return feed(
            streamcl.create(backbone=frozen, horizon=horizon), samples(40)
        ).usage.flops_by_item

    plain, quick = usage(None), usage(1)
    assert (quick["forward"], plain["quick_readers"]) == (plain["forward"], 0)
    assert 0 < quick["quick_readers"] < quick["forward"]


@pytest.mark.parametrize("horizon", [1, 7])
@pytest.mark.parametrize("kind", ["classes", "numbers", "images", "closed form"])
def test_they_are_billed_counted_and_saved(kind, horizon, tmp_path):
    budget, stream = Budget("400k", "200KiB"), runs(150)
    options = {
        "numbers": {"target": "number"},
        "images": {"backbone": "compact:4"},
        "closed form": {"method": "ncm", "backbone": "linear"},
    }.get(kind, {})
    stream = samples(150, classes=20) if kind == "images" else stream
    learner = streamcl.create(budget=budget, horizon=horizon, device="cpu", **options)
    with FlopCounterMode(display=False) as counter:
        feed(learner, stream[:77]).save(tmp_path / "saved")
        usage = feed(learner, stream[77:]).usage
    assert counter.get_total_flops() <= usage.flops <= usage.flop_budget == 150 * 400_000
    assert min(usage.flops_by_item["quick_readers"], usage.nbytes_by_item["quick_readers"]) > 0
    assert tensor_nbytes(learner) <= usage.nbytes <= 200 * 1024
    resumed = feed(streamcl.load(tmp_path / "saved"), stream[77:])
    learner.predict_many(x for x, _ in stream[:5])
    assert (resumed.horizon, state_of(resumed)) == (horizon, state_of(learner))


@pytest.mark.parametrize(
    "method", in_tiers([m for m in streamcl.methods() if m != "artihippo"], ["icarl"])
)
def test_every_method_takes_a_horizon(method):
    budget, stream = Budget(updates_per_sample=0.3, memory="200KiB"), samples(45)
    learner = feed(make(method, horizon=2, budget=budget), stream[:35])
    twin = feed(copy.deepcopy(learner), stream[35:])
    assert state_of(twin) == state_of(feed(learner, stream[35:]))
    assert learner.usage.flops_by_item["quick_readers"] > 0
    assert sum(learner.predict_proba_one(stream[0][0]).values()) == pytest.approx(1)


def test_a_budget_too_short_for_them_still_holds():
    learner = feed(make("default", horizon=1, budget=Budget("20k", "48KiB")), samples(60))
    assert learner.usage.flops_by_item["quick_readers"] == 0
    assert learner.usage.flops <= learner.usage.flop_budget


def test_corrections_reach_the_window():
    learner = streamcl.create(horizon=1, settings={"drift": False})  # A long run is like a change.
    for key, (x, y) in enumerate([*runs(400), *[({"noise": 0.123456}, 2)] * 6]):
        learner.learn_one(x, y, key=min(key, 400))
    window, asked = engine_of(learner).schedule.mixture.window, {"noise": 0.1}
    assert learner.predict_one(asked) == 2
    assert (learner.relabel(400, 0), learner.predict_one(asked)) == (6, 0)
    assert (learner.forget(keys=[400]), window.size) == (6, 400)
    assert not window.embeddings[:, 400:].any()
    learner.rename(1, 2)
    learner.forget(label=0)
    assert (learner.classes, set(window.labels[: window.size])) == ([2], {0})
    assert feed(learner, runs(20, stay=0)).predict_proba_one(asked).keys() == {0, 1, 2}


def test_a_batch_gets_the_answers_of_one_at_a_time():
    learner, asked = feed(streamcl.create(horizon=1), runs(120)), [x for x, _ in runs(5, 1)]
    assert streamcl.create().predict_proba_many(asked) == [{}] * 5
    for x, chances in zip(asked, learner.predict_proba_many(asked), strict=True):
        assert chances == pytest.approx(learner.predict_proba_one(x), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"horizon": 0}, "from 1"),
        ({"horizon": 1.5}, "integer"),
        ({"method": "artihippo", "horizon": 1}, "no quick"),
    ],
)
def test_a_horizon_that_cannot_be_used_is_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        streamcl.create(**options)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(2, 9))
def test_the_search_and_its_gradient_match_their_definitions(seed, size):
    rng, window = np.random.default_rng(seed), Window(16, 4)
    points, asked = rng.normal(size=(size, 4)).astype("f4"), rng.normal(size=4).astype("f4")
    for point in points:
        add(window.state(), point, 0, 0, (0, 0))
    sums = np.sqrt(abs(points - asked)).sum(1)
    search(window.state(), asked, found := window.room_to_search(np.empty))
    assert found.distances[:size] == pytest.approx(sums**2 / np.mean(sums**2) + NEAR, rel=1e-4)

    def loss(log_weights):
        return at_votes @ np.log((np.sqrt(abs(points - asked)) @ np.exp(log_weights)) ** -8)

    at_votes = rng.normal(size=size) / 10
    step = np.array([loss(-1e-5 * axis) - loss(1e-5 * axis) for axis in np.eye(4)]) / 2e-5
    reweigh(window.metric, 4, found, at_votes, size)
    assert window.metric == pytest.approx(
        METRIC_RATE * METRIC_DECAY * (step - step.mean()), abs=1e-4
    )


def test_the_delayed_linear_reader_is_the_one_of_a_horizon_ago():
    rng, history = np.random.default_rng(0), []
    mixture = ClassMixture(Window(64, 3), Classes(UNCHOSEN), False)
    mixture.grow(2)
    mixture.set_horizon(6)
    for embedding in rng.normal(size=(40, 3)).astype("f4"):
        history.append(mixture.linear.copy())
        unit = embedding / np.linalg.norm(embedding)  # So that every step has one scale.
        mixture.observe(Slow(unit, np.zeros(2), 1, None), int(unit[0] > 0), 0, b"")
    assert mixture.delayed == pytest.approx(history[-6], abs=1e-4)
