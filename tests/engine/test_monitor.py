"""Changes of rule, calibration, and strange samples."""

import numpy as np
import pytest
from helpers import engine_of, feed, image_of, make, state_of, tiny_network

import streamcl
from streamcl import Budget
from streamcl.engine.monitor.calibration import Calibration
from streamcl.engine.monitor.error_log import ErrorLog
from streamcl.engine.monitor.novelty import SHRINKAGE, NoveltyScore


def quadrants(count, seed, rule=(0, 1, 2, 3), noise=0.0, shift=0.0):
    rng = np.random.default_rng(seed)
    xs = rng.uniform(-1, 1, (count, 2)) + shift * np.array([0, 1])
    labels = np.array(rule)[2 * (xs[:, 0] > 0) + (np.abs(xs[:, 1]) > 0.5)]
    labels = np.where(rng.random(count) < noise, rng.integers(4, size=count), labels)
    return list(zip(xs, labels.tolist(), strict=True))


def accuracy(learner, stream):
    return np.mean(np.equal(learner.predict_many([x for x, _ in stream]), [y for _, y in stream]))


def test_a_swap_drops_what_it_contradicts_keeps_the_rest_and_survives_a_restart(tmp_path):
    learner, after = feed(streamcl.create(), quadrants(1000, 0)), quadrants(1500, 1, (1, 0, 2, 3))
    feed(learner, after[:40]).save(tmp_path / "saved")
    assert accuracy(feed(learner, after[40:250]), after[-300:]) > 0.88
    assert state_of(feed(streamcl.load(tmp_path / "saved"), after[40:250])) == state_of(learner)
    engine = engine_of(feed(learner, after[250:]))
    store, labels = engine.memory.store, np.array(learner.classes)
    old = labels[store.labels[store.column("arrived") <= 1000]]
    assert learner.usage.rule_changes == 1
    assert np.isin(old, (2, 3)).sum() == sum(y > 1 for _, y in quadrants(1000, 0))
    assert np.isin(old, (0, 1)).sum() < 40


@pytest.mark.parametrize(
    "later",
    [{"noise": 0.3}, {"shift": 3}, {"shift": -1}, {"rule": (0, 1, 2, 4)}],
    ids=["noisy labels", "far inputs", "shifted inputs", "a new class"],
)
def test_other_causes_of_errors_cost_no_memory(later):
    rule = (0, 1, 2, 3)
    first = [(x, y) for x, y in quadrants(900, 2, rule) if y < 3 or "rule" not in later]
    learner = feed(streamcl.create(), first + quadrants(700, 3, **later))
    assert (learner.usage.rule_changes, learner.usage.stored_samples) == (0, len(first) + 700)


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_default_follows_a_swap_of_images(pretrained):
    rng, options = np.random.default_rng(0), {"budget": Budget(updates_per_sample=0.25)}
    if pretrained:
        options = {"backbone": tiny_network().requires_grad_(False), "budget": None}
    learner = make("default", settings=None, **options)
    for rule in ((0, 1, 2), (1, 0, 2)):
        feed(learner, [(image_of(n, rng), rule[n]) for n in rng.integers(3, size=220)])
    assert learner.usage.rule_changes == 1
    assert learner.predict_many(image_of(n, rng) for n in range(3)) == [1, 0, 2]


@pytest.mark.parametrize(
    "options",
    [{}, {"horizon": 1}, {"method": "slda", "backbone": "linear", "settings": {"drift": True}}],
    ids=str,
)
@pytest.mark.parametrize(("wrong", "later"), [(5, 0), (15, 400), (70, 900)])
def test_a_burst_of_wrong_labels_on_a_quiet_class_does_no_lasting_harm(wrong, later, options):
    def blobs(classes, count):
        return [(8 * np.eye(4)[y] + rng.normal(size=4), int(y)) for y in rng.choice(classes, count)]

    rng = np.random.default_rng(0)
    learner = feed(streamcl.create(**options), blobs(4, 700) + blobs([1, 2, 3], 300))
    feed(learner, [(x, 1) for x, _ in blobs([0], wrong)] + blobs([1, 2, 3], later))
    assert accuracy(learner, blobs([0], 100)) > 0.85
    assert learner.usage.stored_samples == learner.usage.samples
    assert learner.usage.rule_changes == 0 or wrong > 15


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_regression_that_never_changes_raises_no_alarm(seed):
    xs = (rng := np.random.default_rng(seed)).normal(size=(3000, 4))
    ys = xs[:, 0] * xs[:, 1] + 2 * xs[:, 2] + rng.normal(size=3000) / 3
    learner = feed(streamcl.create(target="number", seed=seed), list(zip(xs, ys, strict=True)))
    assert engine_of(learner).monitor.drift.state.alarm_at == 0


def test_calibration_finds_the_factor_by_which_logits_are_too_sure():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(900, 4)).astype(np.float32) * 2
    (calibration := Calibration()).observe(
        8 * true, (true + rng.gumbel(size=true.shape)).argmax(1), np.ones(len(true))
    )
    calibration.settle()
    assert calibration.factor == pytest.approx(1 / 8, rel=0.15)


def test_distances_are_mahalanobiss():
    rng = np.random.default_rng(0)
    embeddings, labels = rng.normal(size=(80, 3)).astype(np.float32), np.arange(80) % 2
    (novelty := NoveltyScore(3, True, 64)).grow(2)
    novelty.observe(embeddings, labels)
    novelty.settle()
    means = np.array([embeddings[labels == label].mean(0) for label in range(2)])
    within = np.cov((embeddings - means[labels]).T, bias=True)
    inverse = np.linalg.inv(within + SHRINKAGE * np.trace(within) / 3 * np.eye(3))
    expected = [min((x - m) @ inverse @ (x - m) for m in means) for x in embeddings]
    assert novelty.distances(embeddings) == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"method": "slda", "backbone": "linear"}])
def test_strange_samples_are_refused_and_familiar_ones_as_often_as_asked(options):
    learner = feed(streamcl.create(**options), quadrants(1000, 0))
    familiar = learner.predict_many([x for x, _ in quadrants(2000, 1)], reject=0.1)
    assert familiar.count(None) / 2000 == pytest.approx(0.1, abs=0.035)
    assert learner.predict_one([9, -9], reject=0.1) is None
    assert learner.predict_one([9, -9], reject=0) is not None


@pytest.mark.parametrize(
    ("method", "share", "cause"),
    [("er", 0.1, "setting watching=0.05"), ("artihippo", 0.1, "cannot"), ("default", 1, "below 1")],
)
def test_rejecting_is_refused_by_name_where_it_cannot_work(method, share, cause):
    with pytest.raises(ValueError, match=cause):
        make(method).predict_one(image_of(0, np.random.default_rng(0)), reject=share)


def test_a_young_learners_first_predictions_set_neither_the_factor_nor_the_limit():
    rng, calibration = np.random.default_rng(0), Calibration()
    for count in range(800):
        true = rng.normal(size=(1, 4))
        scale = 100 if count < 100 else 1
        calibration.observe(
            scale * true, (true + rng.gumbel(size=true.shape)).argmax(1), np.ones(len(true))
        )
    calibration.settle()
    assert 0.6 < calibration.factor < 1.3

    novelty = NoveltyScore(1, whitens=False, kept=512)
    novelty.grow(1)
    novelty.observe(np.zeros((2, 1), np.float32), np.zeros(2, int))
    novelty.score(np.arange(300, 0, -1, dtype=np.float32)[:, None], np.zeros(300, int))
    assert novelty.limit(0.5) == 76**2  # the median of the newest half


def first_rise(*phases, unsteady=False):
    """Each phase has its length, and the chance of each pair of a label and a guess."""
    rng = np.random.default_rng(0)
    pairs = [
        pair for count, odds in phases for pair in rng.choice(list(odds), count, p=[*odds.values()])
    ]
    (error_log := ErrorLog(4096, unsteady)).grow(3)
    rises = (
        error_log.observe(np.array([label]), np.array([guess]), np.array([arrival]))
        for arrival, (label, guess) in enumerate(pairs, 1)
    )
    return next(filter(None, rises), None)


RARE = {(0, 0): 0.9, (0, 1): 0.02, (1, 1): 0.08}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({(0, 0): 1}, {(0, 0): 0.5, (0, 1): 0.2, (1, 1): 0.3}),
        (RARE, {(0, 0): 0.25, (0, 1): 0.15, (1, 1): 0.6}),
    ],
    ids=["a new class", "a growing class"],
)
def test_a_class_that_takes_samples_from_another_as_it_grows_raises_no_alarm(before, after):
    # A network that has its memory by heart would pass every later test of such an alarm.
    assert first_rise((600, before), (600, after)) is None


@pytest.mark.parametrize(
    "before", [{(0, 0): 0.5, (1, 1): 0.5}, {(0, 0): 0.5, (2, 2): 0.5}], ids=["present", "long gone"]
)
def test_a_class_whose_samples_get_another_label_raises_one_where_that_began(before):
    rise = first_rise((600, before), (100, {(0, 0): 0.5, (0, 1): 0.5}))
    assert (rise.label, rise.guess) == (0, 1)
    assert 600 < rise.start < 610


@pytest.mark.parametrize(("taken", "alarms"), [(0.15, False), (0.4, True)])
def test_a_backbone_in_training_must_take_a_class_for_another_more_than_for_itself(taken, alarms):
    before = {(0, 0): 0.5, (1, 1): 0.5}
    phases = (600, before), (600, {(0, 0): 0.5 - taken, (0, 1): taken, (1, 1): 0.5})
    assert first_rise(*phases)
    assert bool(first_rise(*phases, unsteady=True)) == alarms


@pytest.mark.parametrize(
    "centres", [5 * np.eye(4), 5 * np.indices((2, 2)).reshape(2, 4).T], ids=["4", "2"]
)
def test_five_wrong_labels_and_some_stray_errors_never_cost_a_quiet_class(centres):
    def blobs(classes, count):
        ys = rng.choice(classes, count)
        return centres[ys] + rng.normal(size=(count, centres.shape[1])), ys

    for seed in range(20):
        rng, learner = np.random.default_rng(seed), streamcl.create(seed=seed)
        learner.learn_many(*blobs(4, 1200)), learner.learn_many(*blobs([1, 2, 3], 200))
        learner.learn_many(blobs([0], 5)[0], [1] * 5)
        for count in (15, 15, 20, 50, 100, 200, 600):
            learner.learn_many(*blobs([1, 2, 3], count))
            assert learner.predict_many(blobs([0], 100)[0]).count(0) > 70, seed
