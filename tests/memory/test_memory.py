from collections import Counter

import numpy as np
import pytest
from helpers import empty_store, engine_of
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.memory.admission import ADMISSIONS, Balanced, Reservoir
from streamcl.samples.kind import INPUTS

label_lists = st.lists(st.integers(0, 4), min_size=1, max_size=120)


def filled(admission, capacity, labels, seed=0):
    """Each stored image holds its label and its place in the stream."""
    store, rng = empty_store(capacity, 5, admission), np.random.default_rng(seed)
    for place, label in enumerate(labels):
        admission.offer(store, {INPUTS: np.array([[[label], [place]]], np.uint8)}, label, rng)
    return store


def places(store):
    return store.fields[INPUTS][: store.size, 0, 1, 0].tolist()


@pytest.mark.parametrize("kind", ADMISSIONS.values())
@given(label_lists, st.integers(2, 30))
def test_images_labels_and_sizes_stay_aligned_through_a_shrink(kind, labels, capacity):
    admission = kind()
    store = filled(admission, capacity, labels)
    assert store.size == min(capacity, len(labels))
    assert store.class_sizes.tolist() == np.bincount(store.labels, minlength=5).tolist()
    count = (store.size + 1) // 2
    store.reallocate(
        count, store.shape, admission.survivors(store, count, np.random.default_rng(0))
    )
    assert store.fields[INPUTS].untyped_storage().nbytes() == 2 * count
    assert len(set(places(store))) == count == store.class_sizes.sum()
    assert store.labels.tolist() == [labels[place] for place in places(store)]


@given(label_lists, st.integers(1, 30))
def test_balanced_admission_stores_the_arrival_and_evicts_from_a_largest_class(labels, capacity):
    before, after = filled(Balanced(), capacity, labels[:-1]), filled(Balanced(), capacity, labels)
    assert len(labels) - 1 in places(after)
    for evicted in set(places(before)) - set(places(after)):
        assert before.class_sizes[labels[evicted]] == before.class_sizes.max()


@given(label_lists, st.data())
def test_a_balanced_shrink_equals_evicting_the_largest_class_one_by_one(labels, data):
    store = filled(Balanced(), 120, labels)
    count = data.draw(st.integers(1, store.size))
    expected = store.class_sizes.copy()
    while expected.sum() > count:
        expected[expected.argmax()] -= 1
    kept = Balanced().survivors(store, count, np.random.default_rng(0))
    assert sorted(np.bincount(store.labels[kept], minlength=5)) == sorted(expected)


def test_a_reservoir_keeps_every_sample_equally_often():
    kept = Counter(
        p for seed in range(1000) for p in places(filled(Reservoir(), 3, [0] * 12, seed))
    )
    assert [kept[place] / 1000 for place in range(12)] == pytest.approx([1 / 4] * 12, abs=0.045)


@given(st.sets(st.integers(0, 19), min_size=1))
def test_evicting_keeps_every_other_sample_with_its_own_columns(gone):
    learner = streamcl.create("er", backbone="mlp:8", settings={"batch_size": 4})
    learner.learn_many([[n] for n in range(20)], [n % 3 for n in range(20)], keys=range(20))
    memory = engine_of(learner).memory
    memory.evict(np.array(sorted(gone)))
    found = {(near.key, near.label) for near in learner.neighbours([0], 20)}
    values = memory.store.fields["inputs"][: memory.store.size].ravel()
    assert sorted(values.tolist()) == sorted({*range(20)} - gone)
    assert memory.store.labels.tolist() == (values % 3).tolist()
    assert found >= {(n, n % 3) for n in {*range(20)} - gone}
