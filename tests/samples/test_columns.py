"""Columns as they really come: bins, far values, the linear path, and those that come late."""

import copy
import datetime as dt

import numpy as np
import pandas
import pandas as pd
import pytest
import torch
from helpers import engine_of, feed, state_of
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from benchmarks.awkward_tables import CASES, named
from streamcl import Budget
from streamcl.core.devices import CPU
from streamcl.networks.binned import BinnedLinear
from streamcl.samples.bins import Bins
from streamcl.samples.quantiles import Quantiles
from streamcl.testing.contract import tensor_nbytes

SEEDS = st.integers(0, 999)


@pytest.mark.parametrize("name", CASES)
def test_an_awkward_table_is_learned(name):
    found = CASES[name](7)
    assert found.get("accuracy", 1) > (0.9 if "column" in name or "first dict" in name else 0.97)
    assert found.get("over_true", 1) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("written", "seed"), [(float, 2), (float, 3), (str, 7), (str, 11)])
def test_the_answers_to_a_rare_flag_stay_where_they_are(written, seed):
    """Neither a survey of its far targets nor the gain of its column moves them."""
    rng, learner = np.random.default_rng(seed), streamcl.create(target="number", seed=seed)
    flags, noise = rng.random(20_000) < 1 / 500, rng.normal(size=(20_000, 2))
    xs = pandas.DataFrame({"a": noise[:, 0], "flag": list(map(written, flags.tolist()))})
    for start in range(0, len(xs), 2000):
        some = slice(start, start + 2000)
        learner.learn_many(xs[some], (10 + noise[:, 1] + 100 * flags)[some])
        answers = [learner.predict_one({"a": 0, "flag": written(flag)}) for flag in (False, True)]
        assert start < 10_000 or answers == pytest.approx([10, 110], rel=0.07)


def binned(rows, pool=64):
    layer = BinnedLinear(rows.shape[1], 3, pool)
    (bins := Bins(layer, CPU)).follow(np.arange(rows.shape[1]), Quantiles(rows))
    return layer, bins


def outputs(layer, bins, rows):
    others = torch.zeros(len(rows), rows.shape[1]), torch.ones(len(rows), 1)
    return layer(torch.cat([others[0], bins.inputs(torch.tensor(rows)), others[1]], 1))


def test_a_bin_rises_between_its_edges_less_its_mean():
    rows = np.array([[0, 1], [10, 0], [10, 1], [30, 0]] * 2, float)
    found = binned(rows)[1].inputs(torch.tensor([[5, 0], [99, 0], [np.nan, 0]], dtype=float))
    assert found[:, :2].tolist() == [[-0.25, -0.25], [0.25, 0.75], [0, 0]]
    assert not found[:, 2:].any()  # Two values need none.


@given(SEEDS, st.integers(8, 300), st.sampled_from([8, 40, 200]))
def test_bins_fit_their_pool_and_have_a_mean_of_zero(seed, count, pool):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.lognormal(0, 4, count), rng.poisson(2, count), rng.random(count)])
    rows[rng.random(rows.shape) < 0.1] = np.nan
    bins = binned(rows, pool)[1]
    assert bins.inputs(torch.tensor(rows)).mean(0).abs().max() < 1e-6
    assert (np.diff(bins.owners[: bins.used]) >= 0).all()


@given(SEEDS)
def test_finer_bins_leave_the_outputs_as_they_were(seed):
    rng = np.random.default_rng(seed)
    coarse, fine = (
        np.tile(rng.permutation(np.arange(0.0, 25, n))[:, None], (3, 2)) for n in (6, 1)
    )
    layer, bins = binned(coarse)
    with torch.no_grad():
        layer.bin_weight[:8], layer.gain[:] = torch.tensor(rng.normal(size=(8, 3))), 0.7
        before = outputs(layer, bins, fine)
        layer.rebin(bins.follow(np.arange(2), Quantiles(fine)))
        assert bins.used == 48
        torch.testing.assert_close(outputs(layer, bins, fine), before)


def test_only_rows_in_their_first_replay_move_the_gains():
    layer = BinnedLinear(1, 1, 1)
    torch.nn.init.ones_(layer.bin_weight)
    rows = torch.tensor([[0, 2.0, 1], [0, 5.0, 0]])
    (found,), (slope,) = (
        torch.autograd.grad(y.sum(), layer.gain) for y in (layer(rows), layer.gains())
    )
    assert found == pytest.approx(2 * slope)


@given(SEEDS, st.sampled_from([-9999, 1e20]))
def test_the_usual_spread_leaves_out_far_values(seed, far):
    values = np.random.default_rng(seed).normal(50, 2, (200, 1))
    found = Quantiles(np.vstack([values, np.full((10, 1), far), [[np.nan]]])).usual()
    assert found.ravel() == pytest.approx([values.mean(), values.std()])


def amounts(rule, count=2000, seed=0, **options):
    xs = (rng := np.random.default_rng(seed)).uniform(0, 100, (count, 2))
    learner = streamcl.create(target="number", seed=seed, **options)
    learner.learn_many(xs, rule(xs[:, 0], rng))
    return learner


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 1}, {"method": "er", "backbone": "auto"}], ids=str
)
def test_answers_go_on_past_the_range_but_not_below_a_floor_that_was_never_crossed(options):
    learner = amounts(lambda x, _: 3 * x, 600, **options)
    assert learner.predict_one([300, 50]) == pytest.approx(900, rel=0.1)
    assert learner.predict_one([50, 300]) == pytest.approx(150, rel=0.1)
    assert learner.predict_one([-100, 50]) == 0
    assert learner.predict_one([1e9, 50]) < 700  # It is wild.
    feed(learner, [([-1, 50], -3)] * 8)
    assert learner.predict_one([-100, 50]) == pytest.approx(-300, rel=0.15)


def test_far_targets_that_nothing_explains_do_not_hide_the_others():
    learner = amounts(lambda x, rng: np.where(rng.random(len(x)) < 0.02, -99999, x))
    assert learner.predict_many([[20, 9], [80, 9]]) == pytest.approx([20, 80], abs=4)


def test_a_column_that_only_grows_makes_no_row_strange():
    rng, start = np.random.default_rng(0), dt.datetime(2026, 5, 1)

    def row(hours, size):
        return {"at": start + dt.timedelta(hours=hours), "id": hours, "size": size}

    sizes = rng.normal(size=1000).tolist()
    learner = feed(streamcl.create(), [(row(n, size), size > 0) for n, size in enumerate(sizes)])
    later = [row(9000 + n, size) for n, size in enumerate(sizes[:200])]
    answers = learner.predict_many(later, reject=0.02)
    assert (
        np.mean([answer == (x["size"] > 0) for answer, x in zip(answers, later, strict=True)])
        > 0.85
    )
    assert learner.predict_one(row(1000, 50), reject=0.02) is None


def test_a_forgotten_value_is_no_edge_and_no_end_of_a_range():
    xs = np.random.default_rng(0).normal(size=(200, 1))
    xs[3], learner = 7.654321, streamcl.create()
    learner.learn_many(xs, xs[:, 0] > 0, keys=range(200))
    secret, before = xs[3].tobytes(), learner.predict_many(xs)
    assert 7.654321 in engine_of(learner).inputs.bins.table
    learner.forget(keys=[3])
    assert secret not in state_of(learner)
    assert np.mean(np.equal(learner.predict_many(xs), before)) > 0.98


def wide_rows(count, columns=120):
    xs = np.random.default_rng(0).normal(size=(count, columns))
    return [(named(x) | {"shop": f"s{n % 3}"}, bool(x[-1] > 0)) for n, x in enumerate(xs)]


@pytest.mark.parametrize("options", [{}, {"horizon": 1}, {"budget": Budget("3M", "6MiB")}], ids=str)
def test_late_columns_widen_the_network_within_the_budget_and_it_resumes(options):
    first = [({"x0": n / 9, "shop": "s0"}, n > 50) for n in range(100)]
    learner, rows = feed(streamcl.create(**options), first), wide_rows(600)
    twin = copy.deepcopy(feed(learner, rows[:4]))
    assert engine_of(twin).inputs.shape.height == 128
    twin.learn_many(pd.DataFrame([x for x, _ in rows[4:]]), [y for _, y in rows[4:]])
    usage = feed(learner, rows[4:]).usage
    assert state_of(twin) == state_of(learner) == state_of(copy.deepcopy(learner))
    assert engine_of(learner).inputs.columns.taken == 123
    assert (usage.stored_samples, usage.flops <= usage.flop_budget) == (700, True)
    assert tensor_nbytes(learner) <= usage.nbytes <= usage.peak_nbytes <= usage.byte_budget


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 1), ({"max_features": 128}, 20), ({"budget": Budget(memory="600KiB")}, 20)],
    ids=["one odd sample", "a given width", "a tight cap"],
)
def test_the_width_stays(options, count):
    learner = feed(streamcl.create(**options), [({"x0": n}, n > 9) for n in range(20)])
    assert engine_of(feed(learner, wide_rows(count, 400))).inputs.shape.height == 128


@pytest.mark.parametrize(
    "form", [np.array, lambda x: {"embedding": x.tolist()}], ids=["vector", "dict"]
)
def test_embeddings_get_the_kernel_head_and_can_still_be_refitted(form):
    rng = np.random.default_rng(0)
    xs = np.tile(rng.normal(size=(10, 96)), (4, 1)) + rng.normal(size=(40, 96))
    xs /= np.linalg.norm(xs, axis=1, keepdims=True)
    rows = [(form(x), n % 10) for n, x in enumerate(xs)]
    learner = feed(streamcl.create(), rows[:30])
    for one in (learner, learner.refit()):
        assert one.plan == "kernel on linear"
        assert one.predict_many([x for x, _ in rows[30:]]) == list(range(10))
    assert feed(streamcl.create(), [(form(9 * xs[0]), 0)]).plan.startswith("default on mlp")


@pytest.mark.parametrize(
    "row",
    [
        lambda n: ({"a": 1e30 * (-1) ** n, "b": 1e-300 * n, "c": 5.0}, 1e30 * (n % 2)),
        lambda n: ({"t": 1.7e18 + n * 1e9}, -n),
        lambda n: ({"a": n} if n > 40 else {}, n),
    ],
    ids=["extremes", "nanoseconds", "empty at first"],
)
def test_odd_columns_are_surveyed_whatever_numpys_error_state(row):
    learner, rows = streamcl.create(target="number"), list(map(row, range(300)))
    with np.errstate(all="raise"):
        for key, (x, y) in enumerate(rows):
            learner.learn_one(x, y, key=key)
    assert learner.predict_one(rows[-1][0]) == pytest.approx(rows[-1][1], rel=0.1)
    learner.forget(keys=range(300))
    assert np.isfinite(feed(learner, rows[:20]).predict_one(rows[0][0]))
