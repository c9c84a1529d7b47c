import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcl.data.dataset import Dataset
from streamcl.data.streams import make_stream

KINDS = ["gaussian", "disjoint", "blurry", "tasks", "as-is"]
# With no source, any attempt to read an image would fail.
DATA = Dataset.of(None, [index % 10 for index in range(5000)])


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.integers(0, 6), min_size=1), st.integers(0, 99))
def test_a_stream_is_a_seeded_permutation(kind, labels, seed):
    stream = make_stream(Dataset.of(None, labels), kind, seed)
    rows = stream.samples.rows
    assert sorted(rows) == list(range(len(labels)))
    assert [stream.samples.label(i) for i in range(len(rows))] == [labels[row] for row in rows]
    assert stream.digest() == make_stream(Dataset.of(None, labels), kind, seed).digest()


def test_the_hash_tells_orders_apart():
    digests = {make_stream(DATA, kind, seed).digest() for kind in KINDS for seed in (1, 2)}
    assert len(digests) == 7  # as-is ignores the seed, and tasks has disjoint's order


def test_a_limit_picks_one_subset_before_any_ordering():
    subsets = [make_stream(DATA, kind, 1, limit=50).samples.rows.tolist() for kind in KINDS]
    assert all(sorted(rows) == subsets[-1] for rows in subsets)
    assert len(subsets[-1]) == 50
    assert subsets[-1][-1] > 4000


@pytest.mark.parametrize(("sigma", "share"), [(0, 0), (0.1, 0.240), (0.2, 0.362)])
def test_neighbouring_gaussian_classes_overlap_as_sigma_says(sigma, share):
    """A sample of the next class comes first with probability Φ(−0.1 / (sigma √2))."""
    classes = make_stream(DATA, "gaussian", 1, sigma=sigma).samples.classes
    places = sorted((np.flatnonzero(classes == index) for index in range(10)), key=np.mean)
    overtakes = [(places[i + 1][:, None] < places[i]).mean() for i in range(9)]
    assert np.mean(overtakes) == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize(("kind", "strays"), [("disjoint", 0), ("blurry", 500)])
def test_tasks_hold_their_own_classes_but_for_the_blurred_share(kind, strays):
    stream = make_stream(DATA, kind, 1)
    assert sorted(label for task in stream.tasks for label in task.labels) == list(range(10))
    parts = np.split(stream.samples.classes, [task.end for task in stream.tasks[:-1]])
    pairs = zip(parts, stream.tasks, strict=True)
    assert sum(np.isin(part, task.labels, invert=True).sum() for part, task in pairs) == strays
    assert [len(task.labels) for task in stream.tasks] == [2] * 5


def test_only_the_tasks_stream_gives_ids():
    stream = make_stream(DATA, "tasks", 1)
    assert [stream.task_id(index) for index in (0, 999, 1000, 4999)] == [0, 0, 1, 4]
    assert make_stream(DATA, "disjoint", 1).task_id(1000) is None


def test_a_long_tail_falls_geometrically_and_keeps_every_class():
    data = Dataset.of(None, [index % 4 for index in range(320)])
    for imbalance, sizes in ((8, [10, 20, 40, 80]), (10**6, [1, 1, 1, 80])):
        kept = make_stream(data, "gaussian", 1, imbalance=imbalance).samples
        assert sorted(np.bincount(kept.classes)) == sizes
        assert len(set(kept.rows)) == len(kept)
