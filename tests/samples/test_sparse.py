"""Dicts with many categories, ids and words, and tables as people hold them."""

import collections
import datetime as dt
import enum
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import engine_of, feed, state_of
from hypothesis import given, settings
from hypothesis import strategies as st
from river import stream as river_stream
from torch import nn

import streamcl
from streamcl import Budget
from streamcl.samples.frames import as_numbers
from streamcl.samples.vocabulary import BUCKET_ROWS, Vocabulary
from streamcl.testing.contract import tensor_nbytes


def cities(count, kinds, seed=0, **others):
    rng, labels = np.random.default_rng(seed), np.random.default_rng(0).integers(3, size=kinds)
    return [
        (
            {"city": f"c{city}", **{name: make(n) for name, make in others.items()}},
            int(labels[city]),
        )
        for n, city in enumerate(rng.integers(kinds, size=count))
    ]


def accuracy(learner, stream):
    return np.mean(np.equal(learner.predict_many([x for x, _ in stream]), [y for _, y in stream]))


@pytest.mark.parametrize("backbone", [None, nn.Linear(128, 8)], ids=["mlp", "own module"])
def test_three_hundred_cities_beside_unique_ids(backbone):
    learner = streamcl.create(backbone=backbone, max_features=128)
    assert accuracy(feed(learner, cities(2000, 300, id="u{}".format)), cities(300, 300, 1)) > 0.97


def test_numbers_from_categories_and_classes_from_word_counts():
    amounts = [(x, 10.0 * y) for x, y in cities(2300, 200)]
    learner = feed(streamcl.create(target="number"), amounts[:2000])
    assert np.mean([abs(learner.predict_one(x) - y) for x, y in amounts[2000:]]) < 1.5
    counts = [({x["city"]: 2, "the": 1}, y) for x, y in cities(2300, 300)]
    assert accuracy(feed(streamcl.create(), counts[:2000]), counts[2000:]) > 0.95


@pytest.mark.parametrize(("good", "bad", "joint"), [("Great", "awful", " "), ("好", "差", "")])
@pytest.mark.parametrize("options", [{}, {"method": "slda", "backbone": "linear"}], ids=str)
def test_a_free_text_counts_by_its_words(good, bad, joint, options):
    rng, filler = np.random.default_rng(0), list("一二三四五六七八九十")
    stream = [
        ({"note": joint.join([*rng.choice(filler, 5), good if y else bad]) + "!"}, bool(y))
        for y in rng.integers(2, size=300)
    ]
    assert accuracy(feed(streamcl.create(**options), stream[:200]), stream[200:]) > 0.97


def test_the_vocabulary_keeps_to_the_cap_and_to_its_common_keys(tmp_path):
    stream = cities(900, 40, id="u{}".format) + [({"id": f"v{n}"}, n) for n in range(3, 40)]
    learner = streamcl.create(budget=Budget("200k", "200KiB"), max_features=16)
    feed(learner, stream[:500]).save(tmp_path / "saved")
    usage = feed(learner, stream[500:900]).usage
    assert accuracy(learner, cities(200, 40, 1)) > 0.97
    assert usage.flops_by_item["vocabulary"] > 0
    assert engine_of(learner).inputs.vocabulary.shifts
    usage = feed(learner, stream[900:]).usage
    assert tensor_nbytes(learner) <= usage.nbytes <= usage.peak_nbytes <= 200 * 1024
    assert usage.flops <= usage.flop_budget
    assert state_of(feed(streamcl.load(tmp_path / "saved"), stream[500:])) == state_of(learner)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(60, 200), st.sampled_from([3, 90]), st.sampled_from([None, 1]))
def test_what_was_accepted_under_a_tight_cap_is_learned_whole(kibibytes, classes, horizon):
    stream = [({"note": " ".join(f"w{n * k}" for k in range(n))}, n % classes) for n in range(120)]
    learner = streamcl.create(
        budget=Budget("50k", kibibytes * 1024), max_features=16, horizon=horizon
    )
    try:
        learner.learn_many(*zip(*stream, strict=True))
    except streamcl.BudgetError:
        assert learner.usage.samples == 0
    else:
        assert learner.usage.samples == 120
        assert tensor_nbytes(learner) <= learner.usage.peak_nbytes <= kibibytes * 1024
        assert learner.usage.flops <= learner.usage.flop_budget


def test_cost_follows_the_values_present_and_one_long_text_costs_no_slots():
    few, many = (feed(streamcl.create(), cities(400, kinds)) for kinds in (30, 3000))
    assert many.usage.flops == pytest.approx(few.usage.flops, rel=0.01)
    slots = few.usage.memory_slots
    few.learn_one({"city": " ".join(map(str, range(5000)))}, 0)
    assert feed(few, cities(5, 30)).usage.memory_slots > 0.6 * slots


def test_a_forgotten_samples_own_words_are_erased_and_a_refit_keeps_the_rest():
    learner = feed(streamcl.create(), cities(600, 60))
    vocabulary = engine_of(learner).inputs.vocabulary
    known = set(vocabulary.keys)
    learner.learn_one({"city": "c1", "note": "a secret word"}, 0, key="it")
    assert len(set(vocabulary.keys) - known) == 4
    learner.forget(keys=["it"])
    assert set(vocabulary.keys) == known
    assert accuracy(learner.refit(), cities(200, 60, 1)) > 0.95
    assert learner.neighbours({"city": "c59"}, 1)[0].label == learner.predict_one({"city": "c59"})


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 12))
def test_the_table_agrees_with_a_dict_as_it_grows(seed, per_sample):
    rng, table, counts = np.random.default_rng(seed), Vocabulary(), collections.Counter()
    pool = rng.integers(-(2**63), 2**63 - 1, 12 * BUCKET_ROWS)
    for _ in range(40):
        keys = rng.choice(pool, per_sample, replace=False)
        table.plan_for(per_sample)
        table.grow(2)
        counts.update(keys.tolist())
        seen = table.observe(keys, np.ones(per_sample), np.ones(per_sample, int))
        assert seen.tolist() == [counts[key] for key in keys.tolist()]
    table.weights[:], table.gains[:] = rng.normal(size=table.weights.shape), 1
    asked, samples = pool[:9], np.array([0, 0, 0, 1, 1, 3, 3, 3, 3])
    expected = np.zeros((4, 2))
    for sample, key in zip(samples, asked, strict=True):
        expected[sample] += table.weights[table.keys == key].sum(0)
    assert table.outputs(table.find(samples, asked, np.ones(9, "f4")), 4, 2) == pytest.approx(
        expected, abs=1e-5
    )


SHOPS = pd.DataFrame({"shop": np.random.default_rng(0).integers(100, 140, 700), "size": 1.5})
OPEN = (SHOPS["shop"] % 2).tolist()


@pytest.mark.parametrize(
    "table",
    [
        SHOPS.astype({"shop": "category"}),
        pa.table({"shop": pa.array(SHOPS["shop"]).dictionary_encode(), "size": SHOPS["size"]}),
    ],
    ids=["pandas", "arrow"],
)
@pytest.mark.parametrize("options", [{}, {"method": "slda", "backbone": "linear"}], ids=str)
def test_a_categorical_of_integers_is_a_category_even_in_a_row_that_lost_its_types(table, options):
    learner = streamcl.create(**options)
    learner.learn_many(table[:600], OPEN[:600])
    assert learner.predict_many(table[600:]) == OPEN[600:]
    assert [learner.predict_one(SHOPS.iloc[row]) for row in range(600, 620)] == OPEN[600:620]


ROWS = [{"a": 1.5, "b": "x"}, {"a": None, "b": "y"}, {"a": -2.0, "b": "x"}] * 4
FRAME = pd.DataFrame(ROWS)
Row = collections.namedtuple("Row", "a b")


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype({"a": "Sparse[float]", "b": "category"}),
        FRAME.to_dict("records"),
        FRAME.to_records(index=False),
        np.array([(row["a"], row["b"]) for row in ROWS], [("a", "f8"), ("b", "S1")]),
        [Row(**row) for row in ROWS],
        [x for x, _ in river_stream.iter_frame(FRAME)],
        pl.DataFrame(ROWS),
        pl.DataFrame(ROWS).cast({"b": pl.Categorical}),
        pa.Table.from_pylist(ROWS),
        pa.RecordBatch.from_pylist(ROWS),
    ],
    ids=lambda table: type(table).__name__,
)
@pytest.mark.parametrize("labels", [list, pa.array, pl.Series])
def test_every_container_of_a_table_teaches_the_same(table, labels):
    learner = streamcl.create(backbone="mlp:8")
    learner.learn_many(table, labels([0, 1, 2] * 4))
    plain = feed(streamcl.create(backbone="mlp:8"), list(zip(ROWS, [0, 1, 2] * 4, strict=True)))
    assert state_of(learner) == state_of(plain)


@pytest.mark.parametrize("form", [pl.DataFrame, pa.Table.from_pylist])
def test_an_arrow_frame_of_numbers_is_taken_whole_and_teaches_the_same(form):
    rows = [{"a": n / 7, "b": n if n % 5 else None, "c": n > 9 if n else None} for n in range(60)]
    learner, labels = streamcl.create(backbone="mlp:8"), [0, 1, 2] * 20
    assert as_numbers(form(rows))[1] == ("a", "b", "c")
    learner.learn_many(form(rows), labels)
    plain = feed(streamcl.create(backbone="mlp:8"), list(zip(rows, labels, strict=True)))
    assert state_of(learner) == state_of(plain)
    assert learner.predict_many(form(rows)) == plain.predict_many(rows)


def test_sparse_matrices_and_missing_values_in_arrays():
    def taught(xs):
        (learner := streamcl.create(backbone="mlp:8")).learn_many(xs, [0, 1] * 4)
        return learner

    matrix = scipy.sparse.csr_matrix([[0, 2.0, 0], [1, 0, 3]] * 4)
    assert state_of(learner := taught(matrix)) == state_of(taught([{1: 2}, {0: 1, 2: 3}] * 4))
    assert learner.predict_proba_one(matrix[1]) == learner.predict_proba_one({0: 1, 2: 3})
    holes = np.array([[np.nan, 2], [1, 3]] * 4)
    for xs in (holes, holes.tolist(), np.ma.masked_equal(np.nan_to_num(holes), 0)):
        assert state_of(taught(xs)) == state_of(taught([[None, 2], [1, 3]] * 4))


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (dt.time(1, 0, 30), 3630),
        (dt.timedelta(1), 86_400),
        (pd.Period("1970-01-02"), dt.date(1970, 1, 2)),
        (pd.Interval(0, 5), "(0, 5]"),
        (enum.Enum("Colour", "RED").RED, "Colour.RED"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (np.float32("nan"), None),
        (np.datetime64("NaT"), None),
    ],
)
def test_typed_cells(value, plain):
    one, other = (feed(streamcl.create(), [({"a": cell, "b": 1}, 0)]) for cell in (value, plain))
    assert state_of(one) == state_of(other)


@pytest.mark.parametrize(
    "start",
    [[0] * 10 + [1e9], [0.5] * 40 + [-1e9], [1e9] + [0] * 20, [0] * 12 + [1e9, 0, 3e8]],
    ids=len,
)
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("options", [{}, {"method": "slda", "backbone": "linear"}], ids=str)
def test_a_wild_value_beside_a_constant_does_not_flatten_the_feature(start, is_binary, options):
    values = np.random.default_rng(0).normal(size=500)
    stream = [({"a": float(v > 0 if is_binary else v)}, bool(v > 0)) for v in values]
    first = [({"a": value}, bool(place % 2)) for place, value in enumerate(start)]
    assert accuracy(feed(streamcl.create(**options), first + stream[:400]), stream[400:]) > 0.9
