"""Thresholds, intervals and explanations."""

import datetime as dt
import math

import numpy as np
import pandas
import pytest
from helpers import engine_of, events, feed, make, samples, small_learner, state_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

import streamcl
from streamcl.core.ranking import ranking_scores
from streamcl.engine.evidence import Chances
from streamcl.rules.chances import note_chances
from streamcl.samples.features import field_of, name_hash


def risks(count, seed, slope=2.5):
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(count, 4))
    return xs, (rng.random(count) < expit(slope * xs[:, 0] - 3)).astype(int)


def reached(learner, wanted, xs, ys):
    chances = np.array([shares[1] for shares in learner.predict_proba_many(xs)])
    acts = chances >= learner.threshold(1, **wanted)
    return ys[acts].sum() / (acts if "precision" in wanted else ys).sum()


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 1}, {"horizon": 30}, {"target": "labels"}, {"method": "kernel"}]
)
def test_a_threshold_reaches_what_was_asked_on_later_rows(options):
    learner, (xs, ys) = streamcl.create(**options), risks(2500 if "method" in options else 8000, 0)
    learner.learn_many(xs, [[1] * y for y in ys] if "target" in options else ys)
    for name, share in (("precision", 0.6), ("recall", 0.85)):
        assert reached(learner, {name: share}, *risks(4000, 1)) == pytest.approx(share, abs=0.06)


def test_a_threshold_follows_drift_and_is_none_out_of_reach():
    learner = streamcl.create()
    learner.learn_many(*risks(8000, 0))
    assert learner.threshold(1, precision=0.8)
    learner.learn_many(*risks(30_000, 1, slope=-1))
    assert learner.threshold(1, precision=0.9) is None
    assert reached(learner, {"recall": 0.7}, *risks(20_000, 2, -1)) == pytest.approx(0.7, abs=0.06)


def test_a_threshold_by_hand():
    (evidence := Chances()).allow(2**20)
    evidence.grow(16)
    for chance, hits, misses in ((0.1, 2, 18), (0.5, 5, 5), (0.9, 9, 1)):
        for label in [1] * hits + [0] * misses:
            note_chances(evidence.state(2), np.array([1 - chance, chance]), label, 2, 1.0)
    by_precision = [evidence.threshold(1, share, None) for share in (0.4, 0.7, 0.9, 0.95)]
    assert by_precision == pytest.approx([0.1, 0.5, 0.9, None], abs=0.04)
    by_recall = [evidence.threshold(1, None, share) for share in (9 / 16, 14 / 16, 1)]
    assert by_recall == pytest.approx([0.9, 0.5, 0.1], abs=0.04)


def test_what_has_no_threshold_says_why():
    learner = feed(small_learner(), events(30))
    assert streamcl.create().threshold("any", recall=0.5) is None
    for label, wanted, cause in (
        ("hihg", {"recall": 0.5}, "no class 'hihg'; there are"),
        ("high", {}, "one of precision and recall"),
        ("high", {"precision": 50}, "at most 1"),
    ):
        with pytest.raises(ValueError, match=cause):
            learner.threshold(label, **wanted)
    with pytest.raises(TypeError, match="no probabilities"):
        streamcl.create(target="number").threshold(1, recall=0.5)
    with pytest.raises(TypeError, match="no intervals"):
        learner.predict_interval_one(events(1)[0][0])
    with pytest.raises(ValueError, match="does not watch its stream"):
        make("al-sar").threshold("a", recall=0.5)


def amounts(count, seed):
    """The noise follows a column that says nothing of the mean."""
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(count, 4))
    return xs, 3 * xs[:, 0] + np.exp(xs[:, 1] / 2) * rng.normal(size=count)


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 1}, pytest.param({"method": "kernel"}, marks=pytest.mark.slow)]
)
def test_an_intervals_width_follows_the_sample(options):
    learner, (xs, ys) = streamcl.create(target="number", **options), amounts(3000, 1)
    learner.learn_many(*amounts(3000, 0))
    before, by_noise = state_of(learner), xs[:, 1].argsort()
    for coverage in (0.5, 0.9):
        low, high = np.array([learner.predict_interval_one(x, coverage) for x in xs]).T
        thirds = ((low <= ys) & (ys <= high))[by_noise].reshape(3, -1).mean(1)
        assert thirds == pytest.approx([coverage] * 3, abs=0.12 if coverage == 0.5 else 0.06)
    assert (low + high) / 2 == pytest.approx(learner.predict_many(xs), abs=1e-3)
    quiet, _, noisy = (high - low)[by_noise].reshape(3, -1).mean(1)
    assert noisy > 1.6 * quiet
    assert state_of(learner) == before


def test_intervals_follow_a_rise_in_the_noise_and_respect_a_floor():
    learner, rng, covered = streamcl.create(target="number"), np.random.default_rng(0), []
    assert learner.predict_interval_one([0.0]) is None
    learner.learn_one([0.0], 1)
    assert learner.predict_interval_one([0.0]) == (-math.inf, math.inf)
    for number, x in enumerate(rng.random((5000, 1)).tolist()):
        y = max(0, 10 * x[0] + rng.normal() * (0.5 if number < 3000 else 3))
        low, high = learner.predict_interval_one(x)
        covered.append(low <= y <= high)
        learner.learn_one(x, y)
    assert np.mean(covered[3200:]) == pytest.approx(0.9, abs=0.025)
    assert learner.predict_interval_one([0.0])[0] == 0


FORMS = {
    "array": lambda rows: rows.to_numpy(),
    "frame": lambda rows: rows,
    "sparse": lambda rows: sparse.csr_array(rows.to_numpy()),
}


@pytest.mark.parametrize(
    ("form", "method"), [*((form, "default") for form in FORMS), ("frame", "kernel")]
)
def test_the_parts_of_a_line(form, method):
    rows = pandas.DataFrame(np.random.default_rng(0).normal(1, 1, (2000, 8)), columns=[*"abcdefgh"])
    learner = streamcl.create(method, target="number")
    learner.learn_many(FORMS[form](rows), 3 * rows.a - rows.b)
    x, (a, b) = [0, -1, 2, 1, 0.5, 1, 1, 1], "ab" if form == "frame" else (0, 1)
    x = (
        x
        if form == "array"
        else dict(zip(rows.columns if form == "frame" else range(8), x, strict=True))
    )
    before, parts, shares = state_of(learner), learner.explain(x), learner.importances()
    assert list(parts)[:2] == list(shares)[:2] == [a, b]
    assert (parts[a], parts[b]) == pytest.approx((-3, 2), rel=0.15)
    assert sum(parts.values()) == pytest.approx(learner.predict_one(x) - 2, abs=0.2)
    assert (shares[a], shares[b], sum(shares.values())) == pytest.approx((0.75, 0.25, 1), abs=0.08)
    assert (learner.explain(x), state_of(learner)) == (parts, before)


def test_categories_times_nested_and_missing_fields_go_by_their_own_names():
    twin = next(
        f"c{n}"
        for n in range(9999)
        if (field_of(name_hash(f"c{n}")) ^ field_of(name_hash("country"))) % 256 == 0
    )
    rng, learner = np.random.default_rng(0), streamcl.create(target="number")

    def event(country, other, hour, has_card):
        at = dt.datetime(2030, 1, 1 + int(rng.integers(28)), hour)
        return {
            "country": country,
            twin: other,
            "order": {"at": at},
            "card": 1 if has_card else None,
        }

    for country, other, hour, has_card in rng.integers([2, 2, 24, 2], size=(4000, 4)).tolist():
        x = event("ab"[country], "xy"[other], hour, has_card)
        learner.learn_one(x, 8 * country + 4 * (hour >= 12) + 2 * has_card)
    parts = learner.explain(event("b", "x", 3, False))
    assert parts == pytest.approx({"country": 4, "order.at": -2, "card": -1, twin: 0}, abs=0.4)
    assert list(learner.importances()) == ["country", "order.at", "card", twin]


def test_a_class_is_explained_in_log_odds_and_importances_follow_a_change():
    learner, (xs, ys) = streamcl.create(), risks(10_000, 0)
    learner.learn_many(xs, ys)
    for_it, against = (learner.explain([1.5, 0, 0, 0], label=label) for label in (None, 0))
    assert (next(iter(for_it)), list(against)[-1]) == (0, 0)
    assert for_it[0] == pytest.approx(-against[0]) == pytest.approx(1.5 * 2.5, rel=0.25)
    learner.learn_many(xs[:, ::-1], ys)
    assert next(iter(learner.importances())) == 3


def notes(count, seed):
    rng = np.random.default_rng(seed)
    for label in rng.choice(["red", "green"], count).tolist():
        words = [*rng.choice(["cat", "dog", "big", "small"], 3), label.title() + ","]
        yield " ".join(rng.permutation(words)), label


@pytest.mark.parametrize("form", ["encoder", "scratch", "record", "kernel's record"])
def test_the_word_or_the_field_that_decides_comes_first(form, text_model):
    options = {"backbone": "auto" if form == "scratch" else text_model, "device": "cpu"}
    wrap = (lambda text: {"size": len(text) % 2, "body": text}) if "record" in form else str
    options |= {"text_fields": ["body"]} if "record" in form else {}
    options |= (
        {"method": "kernel"}
        if "kernel" in form
        else {"settings": {"rank": 0}}
        if form != "scratch"
        else {}
    )
    learner = feed(streamcl.create(**options), [(wrap(x), y) for x, y in notes(150, 0)])
    before, parts = state_of(learner), learner.explain(wrap("big cat, Red! cat dog"))
    assert next(iter(parts)) == ("body" if "record" in form else "Red")
    assert sorted(parts) == (["body", "size"] if "record" in form else ["Red", "big", "cat", "dog"])
    if form == "scratch":
        long = " ".join([*(f"w{n}" for n in range(200)), "green", *(f"v{n}" for n in range(99))])
        assert next(iter(learner.explain(long))) == "green"
    if form in ("scratch", "kernel's record"):
        with pytest.raises(ValueError, match="stores no inputs"):
            learner.importances()
    else:
        assert next(iter(learner.importances())) in ("body", "red", "green")
    assert state_of(learner) == before


def test_before_any_learning_nothing_is_explained_and_images_never_are():
    assert streamcl.create().explain({"a": 1}) == streamcl.create().importances() == {}
    with pytest.raises(TypeError, match="images have no fields or words"):
        feed(make("default"), samples(3)).importances()


@given(st.integers(0, 999), st.integers(2, 30))
def test_ranking_scores_are_scikit_learns(seed, levels):
    rng = np.random.default_rng(seed)
    scores, weights, is_rare = rng.integers(levels, size=60), 1 + rng.random(60), np.arange(60) < 9
    wanted = {
        "roc_auc": roc_auc_score(is_rare, scores, sample_weight=weights),
        "average_precision": average_precision_score(is_rare, scores, sample_weight=weights),
    }
    assert ranking_scores(scores, is_rare, weights) == pytest.approx(wanted)
    assert ranking_scores(-scores, ~is_rare, weights) == pytest.approx(wanted)


def test_the_labels_that_a_table_asks_for_teach_the_true_rate():
    learner, (xs, ys) = streamcl.create(), risks(30_000, 0, slope=1)
    taught = []
    for x, y in zip(xs.tolist(), ys.tolist(), strict=True):
        if learner.wants_label(x, 0.1):
            learner.learn_one(x, y)
            taught.append(y)
    weighing = engine_of(learner).memory.weighing
    assert len(taught) == pytest.approx(3000, rel=0.05)
    assert np.mean(taught) > 1.3 * ys.mean()
    assert weighing.masses[1] / weighing.masses.sum() == pytest.approx(ys.mean(), rel=0.15)
    chances = [shares[1] for shares in learner.predict_proba_many(xs[:3000])]
    assert np.mean(chances) == pytest.approx(ys.mean(), rel=0.2)
