"""Which samples are worth a label, and which are refused."""

import copy

import numpy as np
import pytest
from helpers import feed, small_learner, state_of
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.engine.active import RecentDoubts


def blobs(count, seed=0, apart=2.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=count)
    return list(
        zip(apart * np.eye(6)[labels] + rng.normal(size=(count, 6)), labels.tolist(), strict=True)
    )


@given(st.sampled_from([0, 0.005, 0.1, 0.5, 1]), st.integers(1, 50), st.integers(0, 99))
def test_any_share_is_kept_whatever_the_ties(share, levels, seed):
    doubts, drawn = RecentDoubts(), np.random.default_rng(seed).integers(levels, size=600)
    rate = np.mean([doubts.wants(doubt, share) for doubt in drawn.tolist()])
    assert rate == pytest.approx(share, abs=0.08 * (share * (1 - share)) ** 0.5 + 0.003)


@given(st.sampled_from([0.05, 0.5, 0.95, 1]), st.floats(0, 5), st.integers(0, 99))
def test_drawn_labels_keep_the_share_and_their_weights_stand_for_the_stream(share, spread, seed):
    doubts, drawn = RecentDoubts(), np.random.default_rng(seed).normal(0, spread, 1000)
    weights = np.array([doubts.drawn(doubt, share) for doubt in drawn.tolist()])
    error = (share * (1 - share) / 1000) ** 0.5
    assert np.mean(weights > 0) == pytest.approx(share, abs=4 * error)
    assert weights.mean() == pytest.approx(share, abs=(8 + 12 * share) * error)


@pytest.mark.parametrize(
    ("method", "target"),
    [("slda", "class"), *(("default", target) for target in ("class", "labels", "number"))],
)
def test_the_share_holds_when_only_the_wanted_samples_are_learned(method, target):
    learner, asked = small_learner(method=method, backbone="auto", target=target), []
    for x, y in blobs(1500):
        asked.append((learner.wants_label(x, 0.2), x, y))
        if asked[-1][0]:
            learner.learn_one(x, [y] if target == "labels" else y)
    assert np.mean([wanted for wanted, *_ in asked]) == pytest.approx(0.2, abs=0.04)
    twin = copy.deepcopy(learner)
    assert [twin.wants_label(x) for _, x, _ in asked[:40]] == [
        learner.wants_label(x) for _, x, _ in asked[:40]
    ]
    assert state_of(twin) == state_of(learner)
    if target == "class":
        wrong = np.array([(wanted, learner.predict_one(x) != y) for wanted, x, y in asked[700:]])
        lead = 1.3 if method == "default" else 2  # Its small network also asks at random.
        assert wrong[wrong[:, 0], 1].mean() > lead * wrong[~wrong[:, 0], 1].mean()


@pytest.mark.parametrize("method", ["default", "slda", "kernel"])
@pytest.mark.parametrize("correction", ["keys", "label", "merge", "relabel"])
def test_the_rejection_rate_outlasts_a_correction(method, correction):
    stream = blobs(2400, apart=8)
    learner = streamcl.create(method, backbone="auto", device="cpu")
    learner.learn_many(*zip(*stream[:700], strict=True), keys=range(700))
    if correction == "keys":
        learner.forget(keys=range(0, 700, 2))
    elif correction == "label":
        learner.forget(label=0)
        stream = [(x, y) for x, y in stream if y]
    else:
        for key in (key for key in range(700) if correction == "relabel" and stream[key][1] == 0):
            learner.relabel(key, 1)
        if correction == "merge":
            learner.rename(0, 1)
        stream = [(x, y or 1) for x, y in stream]
    for more in (stream[:0], stream[700:850], stream[850:1000]):
        answers = feed(learner, more).predict_many([x for x, _ in stream[-800:]], reject=0.05)
        assert 0.015 < answers.count(None) / 800 < 0.095
