"""Probabilities that follow the stream's rates."""

import numpy as np
import pytest
from helpers import feed, vectors

import streamcl
from streamcl.engine.prior import ClassPrior


def shares_after(labels):
    (prior := ClassPrior()).grow(max(labels) + 1)
    for arrival, label in enumerate(labels, start=1):
        prior.observe(label, arrival)
    prior.settle()
    return np.exp(prior.offsets) / np.exp(prior.offsets).sum()


def test_a_steady_stream_has_its_real_shares():
    assert shares_after(([0] * 29 + [1]) * 40) == pytest.approx([29 / 30, 1 / 30], rel=0.02)


@pytest.mark.parametrize("sizes", [[300, 20, 100], [1] * 9, [2] * 9])
def test_a_sorted_file_has_even_ones(sizes):
    assert shares_after(np.repeat(range(len(sizes)), sizes)) == pytest.approx(
        1 / len(sizes), rel=0.01
    )


def test_classes_that_rise_and_fade_have_nearly_even_ones():
    times = np.random.default_rng(0).normal(np.arange(10) / 10, 0.1, (1000, 10))
    shares = shares_after((times.ravel().argsort() % 10)[:6000])[:8]
    assert shares.max() < 1.6 * shares.min()


def test_a_new_class_is_not_buried_and_an_old_stray_one_is():
    shares = shares_after([3] + [0, 1] * 2000 + [0, 1, 2] * 5)
    assert shares[2] > 0.2
    assert shares[3] < 0.001


def clicks(count, seed):
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(count, 3))
    return list(
        zip(xs, (rng.random(count) < 1 / (1 + np.exp(3.8 - xs[:, 0]))).tolist(), strict=True)
    )


@pytest.mark.parametrize("horizon", [None, 1])
def test_a_rare_class_gets_its_rate(horizon):
    learner, chances, stream = streamcl.create(horizon=horizon), [], clicks(3500, 0)
    for x, y in stream:
        chances.append(learner.predict_proba_one(x).get(True, 0))
        learner.learn_one(x, y)
    assert np.mean(chances[500:]) == pytest.approx(np.mean([y for _, y in stream[500:]]), rel=0.15)


def test_an_even_prior_ignores_the_rate():
    learner = feed(streamcl.create(settings={"prior": "even"}), clicks(1000, 0))
    assert (
        np.mean([p[True] for p in learner.predict_proba_many(x for x, _ in clicks(200, 1))]) > 0.2
    )


def test_forgetting_samples_takes_them_out_of_the_shares():
    learner = streamcl.create(
        "ncm", backbone="linear", settings={"prior": "stream", "watching": False}
    )
    for number in range(400):
        learner.learn_one([0.0], number % 2, key=number % 8)
    learner.forget(keys=[1, 3, 5])
    assert learner.predict_proba_one([0.0])[1] == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("options", [{"target": "number"}, {"method": "ridge"}, {"method": "er"}])
def test_a_prior_that_nothing_reads_is_refused(options):
    with pytest.raises(ValueError, match="prior"):
        streamcl.create(settings={"prior": "stream"}, **options)


def test_the_prior_and_the_drift_test_are_billed():
    def spent(**settings):
        budget = streamcl.Budget(updates_per_sample=1)
        learner = streamcl.create(budget=budget, settings={"watching": 0.9} | settings)
        usage = feed(learner, vectors(100)[:20]).usage
        after = feed(learner, vectors(100)[20:]).usage
        assert after.steps - usage.steps == 80
        return np.array(
            [after.flops_by_item[n] - usage.flops_by_item[n] for n in ("statistics", "watching")]
        )

    plain = spent(prior="even", drift=False)
    # 80 updates on a head of 16 rows, and 80 predictions among three classes.
    assert (spent(prior="stream", drift=False) - plain).tolist() == [80 * 16 * 70, 80 * 3 * 18]
    assert (spent(prior="even", drift=True) - plain).tolist() == [0, 80 * 48]
