"""Each rule against its oracle in numpy, on the same random stream."""

import itertools
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import draw, empty_store
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_monitor import NumpyCalibration, NumpyErrorLog, NumpyNovelty, NumpyPrior
from numpy_readers import NumpyClassMixture, NumpyNumberMixture, NumpyWindow
from numpy_samples import NumpyColumns, NumpyVocabulary

from streamcl.core.jit import Translator
from streamcl.engine.recent.mixture import Slow
from streamcl.engine.recent.window import Window
from streamcl.learner.config import UNCHOSEN
from streamcl.memory.admission import BalancedFresh
from streamcl.memory.retrieval import FreshFirst
from streamcl.rules import prior
from streamcl.samples.classes import Classes
from streamcl.samples.kind import INPUTS
from streamcl.samples.numbers import Numbers

SEEDS, CLASSES = st.integers(0, 999), 4
few = settings(max_examples=12)


def pair(oracle, *arguments):
    """The product's part, which is the oracle's last base, and the oracle."""
    parts = oracle.__bases__[-1](*arguments), oracle(*arguments)
    for part in parts:
        part.grow(CLASSES + 2)
    return parts


def assert_alike(ours, theirs, tolerance=1e-9):
    for name, value in theirs.state_dict().items():
        scale = np.abs(np.nan_to_num(np.float64(value), posinf=0)).max(initial=0)
        np.testing.assert_allclose(
            ours.state_dict()[name], value, 0, tolerance * scale, err_msg=name
        )


def labels_from(rng, count, known=CLASSES):
    return rng.integers(known, size=count, dtype=np.int32)


@few
@given(SEEDS, st.booleans())
def test_the_prior_and_the_calibration(seed, is_sorted):
    rng, priors, calibrations = (
        np.random.default_rng(seed),
        pair(NumpyPrior),
        pair(NumpyCalibration),
    )
    stream = labels_from(rng, 300)
    for start, labels in enumerate(np.split(np.sort(stream) if is_sorted else stream, 100)):
        logits = 5 * rng.normal(size=(3, CLASSES)) + 4 * np.eye(CLASSES)[labels]
        for own, calibration in zip(priors, calibrations, strict=True):
            calibration.observe(logits, labels, np.array([0.5, 1, 2]), own.offsets)
            calibration.settle()
            own.compare_logits(logits, 0.3, labels, np.ones(3))
            for arrival, label in enumerate(labels.tolist(), start=3 * start + 1):
                own.observe(label, arrival)
            own.settle()
        assert_alike(*priors)
    assert_alike(*calibrations, 1e-4)


@few
@given(SEEDS, st.integers(1, 37))
def test_novelty(seed, width):
    rng, parts = np.random.default_rng(seed), pair(NumpyNovelty, width, False, 16)
    for rows in rng.integers(1, 9, 30):
        embeddings, labels = rng.normal(size=(rows, width)).astype("f4"), labels_from(rng, rows)
        for part in parts:
            part.score(embeddings, labels)
            part.observe(embeddings, labels)
    assert_alike(*parts, 1e-4)


@few
@given(SEEDS, st.booleans(), st.booleans(), st.sampled_from([200, 2000]))
def test_the_drift_test(seed, unsteady, of_numbers, kept):
    rng, parts, rises = np.random.default_rng(seed), pair(NumpyErrorLog, kept, unsteady), 0
    for start in range(0, 900, 5):
        labels = labels_from(rng, 5, 1 if of_numbers else 2)
        wrong = rng.random(5) < (0.05 if start < 500 else 0.9)
        guesses = np.where(wrong, -1 if of_numbers else 1 - labels, labels)
        arrivals = np.arange(start, start + 5, dtype=np.uint32)
        ours, theirs = (part.observe(labels, guesses, arrivals) for part in parts)
        assert ours == theirs
        rises += bool(ours)
    assert rises
    assert_alike(*parts)


@few
@given(SEEDS, st.booleans(), st.sampled_from([1, 4]), st.booleans())
def test_the_quick_readers(seed, of_numbers, horizon, evens):
    rng, target = np.random.default_rng(seed), (Numbers if of_numbers else Classes)(UNCHOSEN)
    oracle = NumpyNumberMixture if of_numbers else NumpyClassMixture
    if of_numbers:
        target.scale.mean[...], target.scale.spread[...] = 10, 3
    parts = [
        kind(window(24, 5), target, evens)
        for kind, window in ((oracle.__bases__[-1], Window), (oracle, NumpyWindow))
    ]
    for part in parts:
        part.grow(CLASSES + 2)
        part.set_horizon(horizon)
    for number, label in enumerate(labels_from(rng, 20, 1 if of_numbers else CLASSES).repeat(3)):
        embedding = (rng.normal(size=5) * (np.arange(5) % 3 <= number // 8)).astype("f4")
        outputs, amount = rng.normal(size=1 if of_numbers else CLASSES), 10 + 3 * rng.normal()
        slow = Slow(embedding, outputs, 0.7, None if evens else -rng.random(len(outputs)))
        np.testing.assert_allclose(*(part.answer(slow) for part in parts), 1e-3, 1e-4)
        for part in parts:
            part.observe(slow, int(label), amount * of_numbers, b"%d" % number)
            part.window.muted[3] |= number == 30
    assert_alike(*parts, 1e-3)
    assert_alike(*(part.window for part in parts), 1e-3)


@given(SEEDS, st.sampled_from([1, 1e3, 1e9, 1e20]), st.booleans())
def test_the_columns(seed, wild, keeps_origins):
    rng, parts = np.random.default_rng(seed), pair(NumpyColumns, 5)
    for _ in range(40):
        x = np.array([rng.normal(), 7, rng.integers(3), 5e4 + rng.normal(), rng.normal()])
        x = np.where(rng.random(5) < 0.1, np.nan, x * np.where(rng.random(5) < 0.05, wild, 1))
        for part in parts:
            part.keeps_origins = keeps_origins
            part.observe(x)
    for name, value in parts[1].state_dict().items():
        np.testing.assert_allclose(parts[0].state_dict()[name], value, 1e-7, err_msg=name)
    np.testing.assert_allclose(*(part.standardisation() for part in parts), 1e-7)


@few
@given(SEEDS, st.sampled_from([3000, np.inf]))
def test_the_vocabulary(seed, max_nbytes):
    rng, parts = np.random.default_rng(seed), pair(NumpyVocabulary)
    pool, samples = rng.integers(-(2**63), 2**63 - 1, 200), np.arange(4).repeat(5)
    for _ in range(30):
        keys, asked = rng.choice(pool, 6, replace=False), rng.choice(pool[:80], 20)
        amounts, at_outputs = rng.normal(size=20).astype("f4"), rng.normal(size=(4, CLASSES)) / 4
        is_fresh, outputs = rng.random(4) < 0.5, []
        for part in parts:
            part.max_nbytes = max_nbytes
            part.plan_for(len(keys))
            part.grow(CLASSES + 2)
            part.observe(keys, 1 + amounts[:6] ** 2, keys % 3)
            found = part.find(samples, asked, amounts)
            outputs.append([part.outputs(found, 4, CLASSES, training) for training in (0, 1)])
            part.step(found, at_outputs, is_fresh)
        np.testing.assert_allclose(*outputs, 1e-3, 1e-4)
    assert_alike(*parts, 1e-3)


def filled(labels, uses, part):
    store = empty_store(len(labels), CLASSES, part)
    for slot, label in enumerate(labels):
        store.write(slot, {INPUTS: np.zeros((1, 2, 1), np.uint8)}, label)
    store.column("uses")[:] = uses
    return store


def test_a_batch_is_drawn_by_weight_and_without_replacement():
    labels, uses, retriever = [0, 0, 0, 1], np.array([0, 3, 300, 1]), FreshFirst(0.5, 1)
    store, rng, counts = filled(labels, uses, retriever), np.random.default_rng(0), Counter()
    for _ in range(6000):
        store.column("uses")[:] = uses
        counts[tuple(draw(retriever, store, 2, rng).tolist())] += 1
    weights = (1 + uses) ** -0.5 / [3, 3, 3, 1]
    shares = weights / weights.sum()
    for first, second in itertools.permutations(range(4), 2):
        expected = shares[first] * shares[second] / (1 - shares[first])
        assert counts.pop((first, second), 0) / 6000 == pytest.approx(expected, abs=0.02)
    assert not counts


def test_a_pool_is_uniform_over_the_store():
    retriever, rng = FreshFirst(0, 0, pool_slots=0), np.random.default_rng(0)
    store = filled([0] * 50, 0, retriever)
    counts = np.bincount([draw(retriever, store, 1, rng).item() for _ in range(10_000)])
    assert counts == pytest.approx([200] * 50, abs=55)


def test_the_most_used_sample_of_a_largest_class_is_evicted():
    admission, rng = BalancedFresh(), np.random.default_rng(0)
    store = filled([0, 0, 1, 1, 2], [1, 2, 5, 0, 9], admission)
    victims = [{admission.victim(store, label, rng) for _ in range(30)} for label in range(3)]
    assert victims == [{1}, {2}, {1, 2}]


def test_a_changed_constant_is_compiled_again(monkeypatch):
    def name():
        return Translator(lambda inner: inner, {}).entry(prior.compare_logits).__qualname__

    before = name()
    assert name() == before
    monkeypatch.setattr(prior, "MAX_BIAS", np.float32(2))  # which only a callee reads
    assert name() != before


@pytest.mark.slow
def test_no_rule_reaches_past_an_array():
    """As plain Python, which checks every index."""
    tests = [__file__, "-q", "-p", "no:cacheprovider", "-m", "not slow", "-k", "not compiled_again"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment, check=True)
