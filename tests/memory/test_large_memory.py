"""Draws and evictions that look at a pool of slots, against those that look at them all."""

import numpy as np
import pytest
from helpers import draw, empty_store, feed, make, samples, state_of, tiny_network

import streamcl
from streamcl.memory import admission, retrieval
from streamcl.memory.admission import Balanced, BalancedFresh
from streamcl.memory.retrieval import FreshFirst
from streamcl.recipes.al_sar.retrieval import MEAN_USES, SimilarityAware
from streamcl.samples.kind import INPUTS

PIXELS = np.zeros((1, 2, 1), np.uint8)
SIZES = [900, 250, 40, 10]


@pytest.fixture
def small_pools(monkeypatch):
    def shrink(slots):
        for module in (admission, retrieval):
            monkeypatch.setattr(module, "POOL_SLOTS", slots)
            monkeypatch.setattr("streamcl.memory.retrieval.Weighted.pool_slots", slots)

    return shrink


def filled(part, sizes=SIZES):
    store = empty_store(sum(sizes), len(sizes), part)
    for slot, label in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        store.write(slot, {INPUTS: PIXELS}, label)
    store.arrivals += store.size
    return store


@pytest.mark.parametrize(
    ("retriever", "weights"),
    [(FreshFirst(0), np.sqrt(SIZES)), (SimilarityAware(2, 0, "stratified", 1), np.ones(4))],
)
def test_a_pool_keeps_each_classs_share_of_the_draws(retriever, weights, small_pools):
    small_pools(200)
    store, rng = filled(retriever), np.random.default_rng(0)
    drawn = np.concatenate([draw(retriever, store, 1, rng) for _ in range(2500)])
    shares = np.bincount(store.labels[drawn]) / len(drawn)
    assert shares == pytest.approx(weights / weights.sum(), abs=0.025)


def test_use_counts_settle_at_the_same_mean_and_the_price_stops_growing(small_pools):
    small_pools(128)
    retriever, rng = SimilarityAware(2, 0, "divided", 1), np.random.default_rng(0)
    store = filled(retriever, [150, 150])
    for _ in range(1000):
        assert len(set(draw(retriever, store, 8, rng))) == 8
    assert store.column("uses").mean() == pytest.approx(MEAN_USES, rel=0.03)
    assert retriever.flops(store, 8) == retriever.flops(filled(retriever, [900, 900]), 8)


def test_eviction_is_uniform_within_the_largest_class(small_pools):
    small_pools(8)
    store, rng = filled(None, [20, 5, 10]), np.random.default_rng(0)
    victims = np.bincount([Balanced().victim(store, 1, rng) for _ in range(4000)])
    assert victims / 4000 == pytest.approx([1 / 20] * 20, abs=0.012)


def test_eviction_still_takes_a_much_used_sample(small_pools):
    small_pools(200)
    store, rng = filled(BalancedFresh()), np.random.default_rng(0)
    store.column("uses")[:] = np.arange(store.size)
    victims = [BalancedFresh().victim(store, 3, rng) for _ in range(200)]
    assert max(victims) < SIZES[0]
    assert np.mean(victims) > 0.95 * SIZES[0]


@pytest.mark.parametrize(
    ("method", "settings"), [("default", {}), ("al-sar", {"similarity_groups": 4})]
)
def test_pools_and_groups_resume_exactly(method, settings, small_pools, tmp_path):
    small_pools(16)
    stream = samples(400, classes=20)
    options = {"settings": settings | {"batch_size": 2}, "budget": streamcl.Budget("30K", "64KiB")}
    feed(make(method, **options), stream[:330]).save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=tiny_network(), device="cpu")
    assert 32 < resumed.usage.stored_samples < 330
    assert state_of(feed(resumed, stream[330:])) == state_of(feed(make(method, **options), stream))
