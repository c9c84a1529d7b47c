"""The compiled path gives the general engine's results, by whichever way a sample comes."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas
import pytest
import torch
from helpers import engine_of, feed, state_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import streamcl
from streamcl import Budget
from streamcl.samples.frames import Code
from streamcl.testing.contract import tensor_nbytes

BUDGETS = [None, Budget("300k", "320KiB"), Budget(updates_per_sample="3/2", memory="400KiB")]
BUDGETS.append(Budget(updates_per_sample="1/3", memory=None))


def stream(form, target, count, seed, flips_at=None):
    """Some columns are constant, discrete, missing or wild, and classes keep coming."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        x = [*rng.normal(size=3).tolist(), 7.0, float(rng.integers(3))]
        level = x[0] + x[4] / 2 + rng.normal() / 5
        level = -level if flips_at and number >= flips_at else level
        x[1] = np.nan if rng.random() < 0.1 else x[1] * (1e4 if rng.random() < 0.02 else 1)
        if form != "vectors":
            x = dict(zip("abcde", x, strict=True))
        if form == "mixed":
            x |= {
                "city": f"c{rng.zipf(1.5)}",
                "shop": Code(rng.integers(4)),
                f"k{rng.integers(300)}": 2.0,
            }
            x["note"] = " ".join(f"w{n}" for n in rng.integers(30, size=rng.integers(5))) or None
        classes = 2 if flips_at else min(2 + number // 20, 5)
        y = int(np.clip(level + classes / 2, 0, classes - 1))
        rows.append((x, y if target == "class" else max(0.0, 50 * level)))
    return rows


def general(learner):
    twin = copy.deepcopy(learner)
    twin._session.state = replace(twin._session.state, compiled=None)
    return twin


def leaves(node, path=""):
    if isinstance(node, dict):
        for key, value in node.items():
            yield from leaves(value, f"{path}/{key}")
    else:
        yield path, node.detach().numpy() if torch.is_tensor(node) else node


def assert_alike(learner, twin, tolerance=2e-3):
    assert learner.usage == twin.usage
    states = (dict(leaves(engine_of(one).state_dict())) for one in (learner, twin))
    ours, theirs = states
    for name, value in theirs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and "/store/" not in name:
            scale = np.abs(np.nan_to_num(value, posinf=0)).max(initial=0)
            np.testing.assert_allclose(ours[name], value, 0, tolerance * scale + 1e-7, err_msg=name)
        else:
            np.testing.assert_equal(ours[name], value, name)


def answer(learner, x, target):
    return learner.predict_proba_one(x) if target == "class" else learner.predict_one(x)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.sampled_from(["vectors", "dicts", "mixed"]),
    st.sampled_from(["class", "number"]),
    st.sampled_from([None, 1, 5]),
    st.sampled_from(BUDGETS),
    st.sampled_from([{}, {"batch_size": 5, "watching": 0.02}, {"watching": 0, "drift": False}]),
    st.sampled_from([1, 30, 600]),
    st.integers(0, 99),
)
def test_it_learns_and_answers_as_the_general_engine_does(
    form, target, horizon, budget, chosen, start, seed
):
    options = {"target": target, "horizon": horizon, "budget": budget, "settings": chosen}
    rows = stream(form, target, start + 24, seed)
    learner = feed(
        streamcl.create(backbone="mlp:24", seed=seed, device="cpu", **options), rows[:start]
    )
    assert learner._session.state.compiled
    twin = general(learner)
    for key, (x, y) in enumerate(rows[start:]):
        assert answer(learner, x, target) == pytest.approx(
            answer(twin, x, target), abs=2e-3, rel=2e-3
        )
        steps = learner.usage.steps
        for one in (learner, twin):
            one.learn_one(x, y, key=key if seed % 2 else None)
        if target == "number" and steps < min(3, learner.usage.steps):
            # The first batches' standard scores sum to 0, so Adam follows the sign of a rounding.
            assert learner.usage == twin.usage
            twin = general(learner)
    assert_alike(learner, twin)


@pytest.mark.parametrize("budget", BUDGETS, ids=range(len(BUDGETS)))
@pytest.mark.parametrize(("form", "start"), [("vectors", 2), ("dicts", 1500), ("mixed", 200)])
def test_lists_of_labels_are_learned_as_by_the_general_engine(form, start, budget):
    rows = [(x, [*range(1, y + 1)]) for x, y in stream(form, "class", start + 24, 0)]
    options = {"target": "labels", "backbone": "mlp:24", "budget": budget, "device": "cpu"}
    learner = feed(streamcl.create(**options), rows[:start])
    assert learner._session.state.compiled
    twin, xs = general(learner), [x for x, _ in rows[start:]]
    for x, y in rows[start:]:
        assert learner.predict_proba_one(x) == pytest.approx(twin.predict_proba_one(x), abs=2e-3)
        learner.learn_one(x, y), twin.learn_one(x, y)
    assert_alike(learner, twin)
    asked = pandas.DataFrame(xs) if form == "dicts" else xs
    assert (
        learner.predict_many(asked) == list(map(learner.predict_one, xs)) == twin.predict_many(xs)
    )
    assert learner.predict_proba_many(asked) == list(map(learner.predict_proba_one, xs))
    with pytest.raises(TypeError, match="must be a list"):
        learner.learn_one(xs[0], 1)


def test_a_key_leaves_the_same_state_by_the_short_way_and_by_the_long_one():
    short, long = (streamcl.create(horizon=1, seed=1, device="cpu") for _ in "ab")
    for number, (x, y) in enumerate(stream("dicts", "class", 200, 0)):
        key = None if number % 5 == 0 else "k" * (number // 8) if number % 2 else number
        short.learn_one(x, y, key=key or None), long.learn_one(x, y, key=key or None, task="any")
    assert state_of(short) == state_of(long)
    assert short.forget(keys=[198]) == 1


@pytest.mark.parametrize("target", ["class", "number"])
def test_it_follows_a_change_of_rule_as_the_general_engine_does(target):
    """The twin is made anew every few samples, so that rounding does not add up."""
    rows = stream("dicts", target, 2500, 0, flips_at=1200)
    options = {
        "target": target,
        "horizon": 1,
        "budget": Budget(updates_per_sample="1/4", memory="1MiB"),
    }
    learner = feed(streamcl.create(backbone="mlp:16", device="cpu", **options), rows[:1150])
    for start in range(1150, 1550, 40):
        twin = feed(general(learner), rows[start : start + 40])
        assert_alike(feed(learner, rows[start : start + 40]), twin)
    assert feed(learner, rows[1550:]).usage.rule_changes >= 1


@pytest.mark.parametrize("stored", [5000, 10_100, 12_000])
def test_a_large_memory_evicts_and_draws_as_the_general_engine_does(stored):
    """numpy chooses among 10,100 in another way."""
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(stored + 30, 2))
    ys = (xs[:, 0] > 0).tolist()
    cap = "400KiB" if stored == 12_000 else "2MiB"
    learner = streamcl.create(
        backbone="mlp:8", budget=Budget(updates_per_sample="1/4", memory=cap), horizon=1
    )
    learner.learn_many(xs[:stored], ys[:stored])
    assert (4096 < learner.usage.memory_slots < stored) == (stored == 12_000)
    twin, rest = general(learner), list(zip(xs[stored:], ys[stored:], strict=True))
    assert_alike(feed(learner, rest), feed(twin, rest))


@pytest.mark.parametrize("target", ["class", "number"])
@pytest.mark.parametrize("form", ["vectors", "dicts"])
def test_a_table_a_restart_and_any_questions_leave_the_same_state(form, target):
    rows = stream(form, target, 2600, 1, flips_at=1500)
    xs, ys = (list(part) for part in zip(*rows, strict=True))
    table = np.array(xs) if form == "vectors" else pandas.DataFrame(xs)
    singly, asked, whole = (
        streamcl.create(target=target, horizon=1, seed=1, device="cpu") for _ in "abc"
    )
    for number, (x, y) in enumerate(rows):
        singly.learn_one(x, y, task="any")  # That is read the long way.
        asked.predict_one(xs[number - number % 2])
        asked.learn_one(x, y)
        asked = copy.deepcopy(asked) if number % 800 == 799 else asked
    whole.learn_many(table, pandas.Series(ys))
    assert state_of(whole) == state_of(singly) == state_of(asked)
    assert whole.predict_many(table) == [whole.predict_one(x) for x in xs]
    if target == "class":
        assert whole.predict_proba_many(table) == [whole.predict_proba_one(x) for x in xs]


@pytest.mark.parametrize("target", ["class", "number", "labels"])
@pytest.mark.parametrize("form", ["vectors", "dicts"])
def test_a_table_with_keys_or_lists_teaches_as_its_rows_do(form, target):
    xs, ys = zip(*stream(form, target.replace("labels", "class"), 400, 1), strict=True)
    ys = [[y, y + 1][:y] for y in ys] if target == "labels" else ys
    keys = [[n, None, "k" * (1 + n // 10)][n % 3] for n in range(len(xs))]
    weights = [1 + (n > 200) * (n % 2) for n in range(len(xs))]
    table = np.array(xs) if form == "vectors" else pandas.DataFrame(xs)
    whole, listed = (streamcl.create(target=target, seed=1, device="cpu") for _ in "ab")
    with pytest.raises(TypeError, match="key"):
        whole.learn_many(table, ys, keys=[*keys[1:], 1.5])
    whole.learn_many(table, ys, keys=keys, weights=weights)
    listed.learn_many(list(xs), ys, keys=keys, weights=weights)
    assert state_of(whole) == state_of(listed)


def test_a_table_with_unknown_columns_is_answered_and_one_bad_row_refuses_it_all():
    learner = feed(streamcl.create(device="cpu"), stream("dicts", "class", 100, 0))
    table = pandas.DataFrame({"a": [1.0, -2, 3], "new": [np.nan, 5, np.nan]})
    assert learner.predict_proba_many(table) == list(
        map(learner.predict_proba_one, table.to_dict("records"))
    )
    before = state_of(learner)
    for xs, ys, cause in (
        (table.assign(a=[1, 2, np.inf]), [0, 1, 0], "infinite"),
        (table, [0, 1, 0.5], "must be a string"),
        (table, [0, 1], "3 samples but 2 labels"),
        (table.to_numpy(), [0, 1, 0], "takes dicts"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            learner.learn_many(xs, ys)
    for x in ({"a": 1e31}, {"a": 10**400}, [1.0]):
        with pytest.raises((TypeError, ValueError), match=r"beyond|takes dicts"):
            learner.learn_one(x, 0)
    assert state_of(learner) == before


@pytest.mark.parametrize("wild", [1e3, 1e9, 1e20])
@pytest.mark.parametrize("place", [1, 3, 9])
def test_a_wild_first_value_is_healed_as_by_the_general_engine(wild, place):
    values = np.random.default_rng(0).normal(size=20)
    values[place] = wild
    rows = [([x, round(x), 1.0], x) for x in values]
    learner = feed(streamcl.create(target="number", device="cpu"), rows[:1])
    twin = feed(general(learner), rows[1:])
    engine = engine_of(feed(learner, rows[1:]))
    assert 0.5 < engine.inputs.standardisation[1, 0] < 3
    assert 0.3 < engine.target.scale.spread < 2
    for name in ("centres", "spans", "highest"):
        for tables in ("ranges", "target_ranges"):
            found = (
                getattr(engine_of(one).byte_budget.tables[tables], name) for one in (learner, twin)
            )
            np.testing.assert_allclose(*found, 1e-9, 1e-12)


def test_learners_share_a_threads_working_memory_and_threads_share_none():
    rows = stream("mixed", "class", 300, 0)

    def taught(count):
        learners = [streamcl.create(horizon=1, seed=1, device="cpu") for _ in range(count)]
        for x, y in rows:
            for number, learner in enumerate(learners):
                learner.predict_one(rows[0][0] if number else x)
            for learner in learners:
                learner.learn_one(x, y)
        return learners

    (alone,) = taught(1)
    with ThreadPoolExecutor(2) as pool:
        together = [learner for pair in pool.map(taught, (2, 2)) for learner in pair]
    assert set(map(state_of, together)) == {state_of(alone)}
    state = alone._session.state
    assert tensor_nbytes(state.compiled) - tensor_nbytes(state.engine) < 16 * 1024


def test_a_correction_between_a_question_and_its_label_is_heeded():
    rows = stream("dicts", "class", 80, 0)
    asked, plain = (streamcl.create(horizon=1, seed=1, device="cpu") for _ in "ab")
    for learner in (asked, plain):
        for key, (x, y) in enumerate(rows[:-1]):
            learner.learn_one(x, y, key=key)
        if learner is asked:
            learner.predict_one(rows[-1][0])
        learner.relabel(78, 0 if rows[78][1] else 1)
        learner.learn_one(*rows[-1])
    assert state_of(asked) == state_of(plain)


def test_an_interrupt_as_the_call_returns_loses_nothing():
    rows = stream("dicts", "class", 100, 0)
    learner, plain = (feed(streamcl.create(seed=1, device="cpu"), rows[:90]) for _ in "ab")
    path = learner._session.state.compiled
    run = path.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    path.run = interrupted
    with pytest.raises(KeyboardInterrupt):
        learner.learn_one(*rows[90])
    path.run = run
    assert state_of(learner) == state_of(feed(plain, rows[90:91]))


def test_where_the_fused_loop_cannot_be_compiled_the_general_engine_learns(monkeypatch):
    def fail():
        raise AttributeError("numba has changed")

    rows = stream("dicts", "class", 60, 0)
    usual = feed(streamcl.create(horizon=1, seed=1, device="cpu"), rows)
    monkeypatch.setattr("streamcl.compiled.path.fused_loop", fail)
    with pytest.warns(UserWarning, match="more slowly.*numba has changed"):
        learner = feed(streamcl.create(horizon=1, seed=1, device="cpu"), rows)
    assert not learner._session.state.compiled
    assert_alike(learner, usual)


@pytest.mark.slow
def test_where_no_cache_can_be_written_it_compiles_and_learns_the_same(tmp_path):
    script = (
        "import sys, numpy as np, streamcl; xs = np.random.default_rng(0).normal(size=(300, 3)); "
        "one = streamcl.create(horizon=1, seed=1, device='cpu'); "
        "one.learn_many(xs, xs[:, 0] > 0); one.save(sys.argv[1])"
    )
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    for name, more in (("cached", {}), ("fresh", nowhere)):
        subprocess.run(
            [sys.executable, "-c", script, tmp_path / name], env=os.environ | more, check=True
        )
    assert (tmp_path / "cached").read_bytes() == (tmp_path / "fresh").read_bytes()
