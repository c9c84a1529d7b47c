"""Many learners by name, on one encoder."""

import gc
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import engine_of, events, feed, files_holding, small_learner, state_of, until
from tiny_models import hard_texts, save_text_model

import streamcl
from streamcl.live.crew import Crew
from streamcl.live.runner import writer_of

STREAM, TEXTS = events(60), hard_texts(30, 0)
SMALL = {"budget": streamcl.Budget("100k", "256KiB"), "seed": 1, "device": "cpu"}


def samples_of(pool):
    return {row["name"]: row["samples"] for row in pool.learners()}


def addresses(learner):
    weights = engine_of(learner).network.backbone.parameters()
    return [weight.data_ptr() for weight in weights]


def test_each_learns_as_if_alone_however_often_it_is_closed(tmp_path):
    names = ["acme", "Acme", "../up", "a/b", ".", "名前"]
    with (
        streamcl.Pool(tmp_path / "pool", max_open=2, **SMALL) as pool,
        ThreadPoolExecutor(3) as threads,
    ):

        def teach(name):
            for x, y in STREAM[names.index(name) :]:
                pool[name].submit(x, y + name)
                pool[name].predict_one(x)
            pool[name].flush()

        list(threads.map(teach, names))
        assert samples_of(pool) == {name: 60 - names.index(name) for name in sorted(names)}
    assert os.listdir(tmp_path) == ["pool"]
    with streamcl.Pool(tmp_path / "pool") as pool:
        assert (list(pool), len(pool)) == (sorted(names), 6)
        assert isinstance(pool["acme"], streamcl.Runner)
        for number, name in enumerate(names):
            alone = feed(small_learner(), [(x, y + name) for x, y in STREAM[number:]])
            assert pool[name].predict_proba_one(STREAM[0][0]) == alone.predict_proba_one(
                STREAM[0][0]
            )
            assert pool[name].learner.usage == alone.usage
    with pytest.raises(RuntimeError, match="closed"):
        pool["acme"].predict_one(STREAM[0][0])


def test_asking_an_unknown_name_makes_nothing_and_there_is_a_limit(tmp_path):
    with streamcl.Pool(tmp_path, max_learners=1, **SMALL) as pool:
        nobody, x = pool["nobody"], STREAM[0][0]
        assert (nobody.predict_one(x), nobody.forget(keys=[1]), nobody.status()["samples"]) == (
            None,
            0,
            0,
        )
        with pytest.raises(ValueError, match="no learner 'nobody'"):
            nobody.snapshot()
        assert ("nobody" in pool, list(pool)) == (False, [])
        pool["waits"].submit(x, id=1)
        with pytest.raises(ValueError, match="at most 1 learners"):
            nobody.submit(x, "a")
        for name, cause in (("", "empty"), ("x" * 300, "256 bytes"), (None, "is a string")):
            with pytest.raises((TypeError, ValueError), match=cause):
                pool[name]
        with pytest.raises(BlockingIOError):
            streamcl.Pool(tmp_path)
    with pytest.raises(ValueError, match="max_opne"):
        streamcl.Pool(tmp_path, max_opne=3)


def test_threads_files_and_memory_do_not_grow_with_the_learners(tmp_path):
    def held():
        return threading.active_count(), len(os.listdir("/dev/fd"))

    before = held()
    with streamcl.Pool(tmp_path, max_open=3, **SMALL) as pool:
        pool[0].submit(*STREAM[0])
        pool.flush()
        store = weakref.ref(engine_of(pool._tenants.peek("0").learner).memory.store)
        gc.disable()
        try:
            for name in range(1, 40):
                pool[name].submit(*STREAM[0])
            until(lambda: len(pool._tenants.open_names()) == 3 and store() is None)
        finally:
            gc.enable()
        threads, files = held()
        assert (threads - before[0] <= 8, files - before[1] <= 22) == (True, True)
    until(lambda: held()[0] <= before[0] and held()[1] <= before[1])


@pytest.mark.parametrize("is_pool", [True, False])
def test_no_thread_outlives_a_close(is_pool, tmp_path, monkeypatch):
    """An exit aborts the process if one is still inside torch."""
    work, before = Crew._work, set(threading.enumerate())
    monkeypatch.setattr(Crew, "_work", lambda crew: (work(crew), time.sleep(0.2)))
    with streamcl.Pool(tmp_path) if is_pool else streamcl.Runner() as own:
        (own["a"] if is_pool else own).submit([1.0], "x")
    assert set(threading.enumerate()) <= before


def test_deleting_one_erases_all_of_it_and_no_other(tmp_path):
    with streamcl.Pool(tmp_path, **SMALL) as pool:
        for name in ("secret-customer", "other"):
            pool[name].submit(STREAM[0][0], f"label of {name}")
            pool[name].snapshot()
            pool[name].submit(f"a letter of {name}", "a")
        del pool["secret-customer"]
        assert not files_holding(tmp_path, b"secret-customer")
        assert (samples_of(pool), pool["secret-customer"].predict_one(STREAM[0][0])) == (
            {"other": 1},
            None,
        )
        with pytest.raises(ValueError, match="no learner"):
            del pool["secret-customer"]


def test_a_flood_or_a_failure_of_one_does_not_stop_the_others(tmp_path):
    with streamcl.Pool(tmp_path, max_open=3, **SMALL) as pool:
        for name in ("corrupt", "stuck", "failing", "well"):
            pool[name].submit(*STREAM[0])
        until(lambda: "corrupt" not in pool._tenants.open_names())
        (pool._tenants.homes.path("corrupt") / "checkpoint.safetensors").write_bytes(b"no")
        pool.flush()
        with writer_of(pool._tenants.peek("stuck")).steady:
            pool["stuck"].submit(*STREAM[1])
            writer_of(pool._tenants.peek("failing"))._learn = lambda record: 1 / 0
            pool["failing"].submit(*STREAM[1])
            pool["well"].submit(*STREAM[1])
            pool["well"].flush()
        until(lambda: not pool["failing"].status()["running"])
        with pytest.raises(ValueError, match="corrupt"):
            pool["corrupt"].predict_one(STREAM[0][0])
        assert pool["well"].status()["samples"] == 2
        del pool["corrupt"]
    with streamcl.Pool(tmp_path) as pool:  # The journal has kept what the failure met.
        assert samples_of(pool) == {"failing": 2, "stuck": 2, "well": 2}


def test_a_closed_learners_samples_wait_for_their_defaults_all_the_same(tmp_path):
    options = {"default_label": "low", "default_after": 3600}
    with streamcl.Pool(tmp_path, max_open=1, **options, **SMALL) as pool:
        pool["a"].submit(STREAM[0][0], id=1)
        pool["b"].submit(STREAM[0][0], id=1)
        until(lambda: pool._tenants.open_names() == ["b"])
        pool._tenants._closed_at["a"] -= 3600
        until(lambda: pool["a"].status()["samples"] == 1)
        assert pool["b"].status()["pending"] == 1


@pytest.mark.parametrize("method", ["default", "kernel", "slda"])
def test_frozen_weights_are_held_once_and_never_change(method, text_model, tmp_path):
    first, second = (streamcl.create(method, backbone=text_model, device="cpu") for _ in "ab")
    before = [weight.clone() for weight in engine_of(first).network.backbone.parameters()]
    feed(first, TEXTS).save(tmp_path / "whole")
    trained = feed(streamcl.create("er", backbone=text_model, device="cpu"), TEXTS)
    assert (
        addresses(first)
        == addresses(second)
        == addresses(streamcl.load(tmp_path / "whole", device="cpu"))
    )
    assert not set(addresses(first)) & set(addresses(trained))
    assert all(map(torch.equal, before, engine_of(second).network.backbone.parameters()))


def test_a_folder_whose_model_changes_is_read_again(tmp_path):
    name = save_text_model("distilbert", tmp_path)
    first = streamcl.create("kernel", backbone=name, device="cpu")
    save_text_model("distilbert", tmp_path, n_layers=1)
    assert len(addresses(streamcl.create("kernel", backbone=name, device="cpu"))) < len(
        addresses(first)
    )


def test_a_state_folder_stores_them_once_and_opens_without_the_model(tmp_path, fp32):
    name, state = save_text_model("distilbert", tmp_path / "model"), tmp_path / "state"
    with streamcl.Pool(state, backbone=name, device="cpu") as pool:
        for customer in "ab":
            for x, y in TEXTS:
                pool[customer].submit(x, y)
            pool[customer].snapshot()
        pool["a"].learner.save(tmp_path / "whole")
        wanted, home = pool["a"].predict_proba_one("red"), pool._tenants.homes.path("a")
    shutil.rmtree(tmp_path / "model")
    del pool
    gc.collect()
    assert sorted(path.suffix for path in (state / "encoders").iterdir()) == [
        ".json",
        ".safetensors",
    ]
    assert files_holding(state, b'word_embeddings.weight":{"dtype') == {
        next(state.glob("encoders/*s")).name
    }
    for path in (home / "checkpoint.safetensors", *home.glob("snapshots/*")):
        assert state_of(streamcl.load(path, device="cpu")) == state_of(
            streamcl.load(tmp_path / "whole", device="cpu")
        )
    shutil.copy(home / "checkpoint.safetensors", tmp_path / "lone")
    with pytest.raises(streamcl.CheckpointError, match=r"needs encoders/\w+.safetensors"):
        streamcl.load(tmp_path / "lone")
    shutil.rmtree(state)
    assert streamcl.load(tmp_path / "whole", device="cpu").predict_proba_one(
        "red"
    ) == pytest.approx(wanted)


def test_one_runner_takes_no_record_that_names_a_learner():
    runner = streamcl.Runner(small_learner())
    runner.run([{"x": STREAM[0][0], "y": "a", "learner": "acme"}])
    assert (runner.status()["samples"], runner.status()["rejected"]["invalid"]) == (0, 1)
