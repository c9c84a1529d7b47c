"""ArtiHippo's prior, draws and evolution, with no network."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcl.recipes.artihippo.layers import SKIP
from streamcl.recipes.artihippo.prior import operation_prior, rescaled
from streamcl.recipes.artihippo.search import Offer, Search

NEW = 4


def search_of(blocks, steps=10_000, allowed=60, cosines=(0.9, 0.1)):
    offers = [Offer([0, 1], [2, 3], list(cosines), NEW) for _ in range(blocks)]
    return Search(offers, [0] * blocks, [], steps, allowed)


def price(path):
    return sum(choice != SKIP for choice in path), sum(choice > 1 for choice in path)


def test_the_prior_matches_a_worked_example():
    expected = [0.5753, 0.0286, 0.2117, 0.0779, 0.0533, 0.0533]
    assert operation_prior(np.array([1.0, -1.0])) == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.lists(st.floats(-1, 1), min_size=1, max_size=5), min_size=1, max_size=4))
def test_each_block_has_a_probability_for_each_choice(cosines):
    for block, scores in zip(cosines, rescaled(cosines), strict=True):
        prior = operation_prior(scores)
        assert len(prior) == 2 * len(block) + 2
        assert prior.sum() == pytest.approx(1)
        assert prior[np.argmax(block)] == prior[: len(block)].max()


def test_one_scale_spans_all_the_blocks():
    first, second = rescaled([[0.5, 0.6], [0.9]])
    assert [*first, *second] == pytest.approx([-1, -0.5, 1])
    assert [scores.tolist() for scores in rescaled([[0.7], [0.7]])] == [[0], [0]]


@pytest.mark.parametrize(
    ("exploration", "expected"),
    [(1, [1 / 6] * 6), (0, [0.5753, 0.0286, 0.2117, 0.0779, 0.0533, 0.0533])],
)
def test_draws_follow_the_prior_or_are_uniform(exploration, expected):
    search, rng = search_of(1), np.random.default_rng(0)
    counts = Counter(search.draw(exploration, rng)[0] for _ in range(3000))
    shares = [counts[choice] / 3000 for choice in (0, 1, 2, 3, NEW, SKIP)]
    assert shares == pytest.approx(expected, abs=0.025)


def test_a_short_search_draws_at_most_one_new_or_skip():
    search, rng = search_of(12, steps=30), np.random.default_rng(0)
    paths = [search.draw(1, rng) for _ in range(50)]
    assert {path.count(NEW) + path.count(SKIP) for path in paths} == {0, 1}


def test_a_candidate_that_did_not_fit_is_never_drawn():
    search = Search([Offer([0, 1], [2, None], [None, None])], [0], [], 10_000, 9)
    rng = np.random.default_rng(0)
    assert {search.draw(0, rng)[0] for _ in range(100)} == {0, 1, 2, SKIP}


def test_the_most_similar_task_becomes_the_anchor_and_a_maker_sets_its_experts_cosine():
    search = search_of(2, cosines=(None, None))
    search.compared([0, 0], [0.99, 0.99], anchors=False)
    search.compared([1, SKIP], [0.8, 0.0])
    search.compared([1, 1], [0.5, 0.6])
    assert search.anchor == [1, SKIP]
    assert [offer.cosines for offer in search.offers] == [[0.99, 0.8], [0.99, 0.6]]


def test_near_equal_paths_are_ranked_by_flops_and_then_by_weights():
    search = search_of(2)
    paths = [[2, 2], [0, 2], [SKIP, 2], [SKIP, SKIP], [0, 0]]
    for path, fitness in zip(paths, [0.9, 0.89, 0.885, 0.5, 0.87], strict=True):
        search.scored(path, fitness, price(path))
    assert search.ranked(0.02) == [[SKIP, 2], [0, 2], [2, 2], [0, 0], [SKIP, SKIP]]
    assert search.ranked(0)[0] == [2, 2]


def evolved(seed):
    wanted, search, rng = [3, SKIP, 1, NEW], search_of(4, allowed=150), np.random.default_rng(seed)
    history = []
    while path := search.to_score(0, rng):
        search.scored(path, np.mean(np.equal(path, wanted)), price(path))
        history.append(search.fitness[search.paths.index(search.ranked(0)[0])])
    return search, history


def test_the_evolution_never_loses_its_best_and_beats_its_first_population():
    search, history = evolved(0)
    assert search.paths[:2] == [[2] * 4, [0] * 4]
    assert history == sorted(history)
    assert history[49] < history[-1] == 1
    assert len(set(map(tuple, search.paths))) == len(search.paths)
    assert evolved(0)[0].paths == search.paths != evolved(1)[0].paths
