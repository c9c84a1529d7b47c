"""A runner over time: answers during updates, its monitor, corrections, and failing files."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import events, feed, make, samples, small_learner, state_of, tiny_network, until

import streamcl
from streamcl.live import dead_letters

STREAM, IMAGES = events(120), samples(40)


@pytest.mark.parametrize("method", ["default", "seq-lora", "slda"])
def test_a_prediction_does_not_wait_for_an_update_and_flush_makes_it_current(method):
    holding, inside, go_on = threading.Event(), threading.Event(), threading.Event()

    def hold(*_):
        in_update = torch.is_grad_enabled() or method == "slda"
        if holding.is_set() and in_update and threading.current_thread().name == "streamcl-writer":
            inside.set()
            go_on.wait()

    (module := tiny_network()).register_forward_hook(hold)
    image, learner = IMAGES[0][0], feed(make(method, backbone=module), IMAGES[:20])
    with streamcl.Runner(learner) as runner:
        runner._writer._score = lambda *_: None
        holding.set()
        for x, y in IMAGES[20:]:
            runner.submit(x, y)
        try:
            assert inside.wait(60)
            assert runner.predict_one(image) in learner.classes
            assert ("published" in learner.usage.nbytes_by_item) == (method == "seq-lora")
        finally:
            go_on.set()
        runner.flush()
        expected = feed(make(method), IMAGES).predict_proba_one(image)
        assert runner.predict_proba_one(image) == pytest.approx(expected, abs=1e-6)


def test_waiting_requests_share_one_batch_and_a_bad_one_fails_alone():
    with streamcl.Runner(feed(small_learner(), STREAM)) as runner, ThreadPoolExecutor(6) as pool:
        batcher, sizes = runner._writer.batcher, []
        answers = batcher._answers
        batcher._answers = lambda xs, *options: sizes.append(len(xs)) or answers(xs, *options)
        xs = [x for x, _ in STREAM[:5]]
        for extra in ([], [[1, 2]]):
            with runner._writer.lock:
                futures = [pool.submit(runner.predict_one, x) for x in xs + extra]
                until(lambda futures=futures: len(batcher._waiting) == len(futures))
            assert [future.result() for future in futures[:5]] == runner.learner.predict_many(xs)
        assert sizes[:2] == [5, 6]
        assert "not vectors" in str(futures[-1].exception())


def test_a_burst_is_covered_evenly_so_a_flip_shows():
    xs = np.random.default_rng(0).normal(size=(2000, 2))
    learner = streamcl.create(settings={"drift": False})
    with streamcl.Runner(learner, queue_size=2000) as runner:
        for number, x in enumerate(xs):
            runner.submit(x, (x[0] > 0) == (number < 1500))
        runner.flush()
        status = runner.status()
    assert 0.35 < status["accuracy"] < 0.7
    assert status["scored"] > 90
    assert status["drift_alarms"] > 0


def test_a_late_label_is_held_against_the_answer_given_on_arrival_even_after_a_restart(tmp_path):
    with streamcl.Runner(small_learner(), tmp_path) as runner:
        runner.submit([0.0], "early")
        for number in range(50):
            runner.submit([1.0], id=number)
    with streamcl.Runner(small_learner(), tmp_path) as runner:
        for number in range(50):
            runner.submit(y="late", id=number)
        runner.flush()
        assert runner.predict_one([1.0]) == "late"
        assert (runner.status()["accuracy"], runner.status()["scored"]) == (0, 50)


def test_corrections_keep_their_place_among_the_records():
    records = [{"x": x, "y": y, "key": key} for key, (x, y) in enumerate(STREAM)]
    records[60:60] = [{"relabel": {"key": 3, "label": "odd"}}, {"forget": {"keys": [4, 100]}}]
    (runner := streamcl.Runner(small_learner())).run(records)
    plain = small_learner()
    for key, (x, y) in enumerate(STREAM):
        if key == 60:
            assert (plain.relabel(3, "odd"), plain.forget(keys=[4, 100])) == (1, 1)
        plain.learn_one(x, y, key=key)
    assert state_of(runner.learner) == state_of(plain)


def test_numbers_have_a_mean_error():
    with streamcl.Runner(small_learner(target="number")) as runner:
        for _ in range(9):
            runner.submit({"a": 1}, 2.5)
        runner.flush()
        assert (runner.predict_one({"a": 1}), runner.status()["mean_error"]) == (2.5, 0)


def test_monstrous_records_become_short_dead_letters(tmp_path, monkeypatch):
    monkeypatch.setattr(dead_letters, "MAX_FILE_NBYTES", 3 * 2**20)
    deep = []
    for _ in range(100_000):
        deep = [deep]
    monsters = [([10**5000, 0, 0], 1), (deep, 1), ([1], deep), ([1], 10**5000), ({10**5000: 1}, 1)]
    monsters += [("x" * 2**21, 1)] * 15
    (runner := streamcl.Runner(small_learner(), tmp_path)).run([STREAM[0], *monsters, STREAM[1]])
    assert (runner.status()["samples"], runner.status()["rejected"]["invalid"]) == (2, 20)
    files = sorted(tmp_path.glob("dead-letters*"))
    assert [file.stat().st_size < 3 * 2**20 for file in files] == [True, True]
    assert all(json.loads(line) for file in files for line in file.read_text().splitlines())


def test_a_dead_letter_that_cannot_be_written_is_counted_and_learning_goes_on(tmp_path):
    (tmp_path / "dead-letters.jsonl").mkdir()
    with streamcl.Runner(small_learner(), tmp_path) as runner:
        for record in (STREAM[0], (None, None), STREAM[1]):
            runner.submit(*record)
        runner.flush()
        assert (runner.status()["lost_letters"], runner.status()["running"]) == (1, True)
        (tmp_path / "dead-letters.jsonl").rmdir()
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 2
