import itertools

import numpy as np
import pytest
import torch
from helpers import draw, empty_store
from hypothesis import given
from hypothesis import strategies as st

from streamcl.memory.retrieval import Pool, Sketch, draw_weighted
from streamcl.recipes.al_sar.retrieval import FREQUENCIES, SimilarityAware, Uses
from streamcl.recipes.al_sar.similarity import SIMILARITY_RATE, ClassSimilarity
from streamcl.samples.kind import INPUTS


def observe(part, labels, gradients, first_live=0):
    part.observe(torch.tensor(labels), Sketch(torch.tensor(gradients).float(), first_live))


def table(similarity):
    return np.array(
        [
            similarity.weigh(one)[0].tolist()
            for one in torch.eye(len(similarity.means) + len(similarity.joined))
        ]
    )


def similarity_of(classes, coordinates, max_groups=0):
    similarity = ClassSimilarity(coordinates, max_groups)
    similarity.grow(classes)
    return similarity


def store_with(retriever, labels):
    store = empty_store(len(labels), 2, retriever)
    for slot, label in enumerate(labels):
        store.write(slot, {INPUTS: np.zeros((1, 2, 1), np.uint8)}, label)
    store.arrivals += 100
    return store


@given(st.integers(0, 1000))
def test_similarity_is_the_moving_mean_cosine_over_all_pairs(seed):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(6, 3, 5)) * rng.uniform(0.1, 10, (6, 3, 1))
    similarity = similarity_of(3, 5)
    for batch in gradients:
        observe(similarity, [0, 1, 2], batch)
    weights = (1 - SIMILARITY_RATE) ** np.arange(6)[::-1]
    expected = np.zeros((3, 3))
    for s, t, a, b in itertools.product(range(6), range(6), range(3), range(3)):
        u, v = gradients[s, a], gradients[t, b]
        expected[a, b] += weights[s] * weights[t] * u @ v / np.linalg.norm(u) / np.linalg.norm(v)
    assert table(similarity) == pytest.approx(expected / weights.sum() ** 2, abs=1e-5)


def test_a_new_class_takes_the_average_entries():
    similarity = similarity_of(3, 2)
    observe(similarity, [0, 1, 1, 2], [[3, 0], [-1, 0], [0, 2], [0, 0]])
    expected = [[1, -0.5, -0.5], [-0.5, 0.5, -0.5], [-0.5, -0.5, 0.75]]
    assert table(similarity) == pytest.approx(np.array(expected))
    assert similarity.weigh(torch.zeros(3))[1].tolist() == pytest.approx([1, 0.5, 0.75])


def test_frozen_coordinates_keep_their_values_and_their_share():
    similarity = similarity_of(1, 2)
    observe(similarity, [0], [[3, 4]])
    observe(similarity, [0], [[40]], first_live=1)
    assert similarity.means[0].tolist() == pytest.approx([0.6, 0.8])
    observe(similarity, [0], [[-40]], first_live=1)
    assert float(similarity.means[0, 0]) == pytest.approx(0.6)
    assert similarity.means[0, 1] < 0.3


@pytest.mark.parametrize(
    ("frequency", "effective"),
    [
        # Class uses are 3 and 4; S is [[1, -0.5], [-0.5, 0.5]]; so similar uses are 1 and 0.5.
        ("undivided", [2, 3, 4.5]),
        ("divided", [1 / 3, 1 / 3, 2.5 / 3]),
    ],
)
def test_effective_frequency_by_hand(frequency, effective):
    assert FREQUENCIES[frequency](worked_uses(), 0.5).numpy() == pytest.approx(
        -2 * np.array(effective)
    )


def test_stratified_weights_by_hand():
    first, second = np.exp(-1 / 1.5), np.exp(-0.5 / 1.5)
    expected = [first * np.e / (np.e + 1), first / (np.e + 1), second]
    assert FREQUENCIES["stratified"](worked_uses(), 0.5).exp().tolist() == pytest.approx(expected)


def test_a_much_used_lone_sample_keeps_its_classs_share():
    pool = Pool(torch.tensor([0, 1]), torch.tensor([0, 5000.0]), torch.ones(2), 2)
    assert FREQUENCIES["stratified"](
        Uses(pool, torch.zeros(2), torch.zeros(2)), 1
    ).tolist() == pytest.approx([0, 0])


def worked_uses():
    similarity = similarity_of(2, 2)
    observe(similarity, [0, 1, 1], [[3, 0], [-1, 0], [0, 2]])
    pool = Pool(torch.tensor([0, 0, 1]), torch.tensor([1.0, 2, 4]), torch.tensor([2, 1]), 3)
    return Uses(pool, *similarity.weigh(torch.tensor([3.0, 4])))


def test_later_classes_join_the_group_with_the_nearest_gradient():
    similarity = similarity_of(5, 2, max_groups=2)
    observe(similarity, [0, 1], [[1, 0], [0, 1]])
    observe(similarity, [2, 3, 4], [[0, 5], [7, 0], [0, 0]])
    # Class 4 has had no usable gradient, so it takes the average entries.
    same_group = np.equal.outer([0, 1, 1, 0, 2], [0, 1, 1, 0, 2])
    assert table(similarity) == pytest.approx(same_group.astype(float), abs=1e-6)
    observe(similarity, [2], [[1, 0.01]])
    assert table(similarity)[2] == pytest.approx([1, 0, 1, 1, 0], abs=0.01)


def test_groups_recover_the_similarity_of_many_classes_in_bounded_bytes():
    rng = np.random.default_rng(0)
    families = rng.normal(size=(8, 200))
    directions = families[np.arange(96) % 8] + 0.2 * rng.normal(size=(96, 200))
    exact, grouped = similarity_of(96, 200), similarity_of(96, 200, max_groups=8)
    for _ in range(40):
        for labels in np.arange(96).reshape(-1, 8):
            gradients = directions[labels] + rng.normal(size=(8, 200))
            for similarity in (exact, grouped):
                observe(similarity, labels, gradients)
    assert table(exact).max() > 0.4
    assert np.abs(table(grouped) - table(exact)).mean() < 0.015
    assert grouped.nbytes(1096) - grouped.nbytes(96) == 1000 * 4


def test_counts_decay_then_the_drawn_gain_one_and_eviction_clears_the_slots_alone():
    retriever = SimilarityAware(2, 0, "undivided", 0.001)
    store = store_with(retriever, [0, 0, 1, 1])
    store.column("uses")[:] = [8, 0, 16, 0]
    retriever.class_uses[:] = [8, 16]
    assert sorted(draw(retriever, store, 2, np.random.default_rng(0))) == [1, 3]
    assert store.column("uses").tolist() == [7, 1, 14, 1]
    store.write(2, {INPUTS: np.zeros((1, 2, 1), np.uint8)}, 0)
    assert store.column("uses").tolist() == [7, 1, 0, 1]
    assert retriever.class_uses.tolist() == [8, 15]


def first_draws(retriever, store, uses):
    rng, counts = np.random.default_rng(0), np.zeros(store.size)
    for _ in range(3000):
        store.column("uses")[:] = uses
        counts[draw(retriever, store, 1, rng)] += 1 / 3000
    return counts


def test_draws_follow_the_tempered_softmax_after_a_balanced_start():
    retriever = SimilarityAware(2, 0, "undivided", temperature=0.5)
    store, uses = store_with(retriever, [0, 0, 1]), np.array([0, 0.5, 1])
    weights = np.exp(-uses / 0.5)
    assert first_draws(retriever, store, uses) == pytest.approx(weights / weights.sum(), abs=0.025)
    store.arrivals[...] = 50
    assert first_draws(retriever, store, uses) == pytest.approx([0.25, 0.25, 0.5], abs=0.025)


def test_pairs_are_drawn_without_replacement():
    rng, (a, b, c) = np.random.default_rng(0), (0.6, 0.3, 0.1)
    pairs = [
        tuple(sorted(draw_weighted(torch.tensor([a, b, c]).log(), 2, rng).tolist()))
        for _ in range(4000)
    ]
    assert set(pairs) == {(0, 1), (0, 2), (1, 2)}
    expected = a * b / (1 - a) + b * a / (1 - b)
    assert pairs.count((0, 1)) / 4000 == pytest.approx(expected, abs=0.02)
