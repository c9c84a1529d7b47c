"""Labels that never come."""

import shutil
import time

import numpy as np
import pytest
from helpers import engine_of, events, small_learner, state_of, until
from sklearn.metrics import average_precision_score, roc_auc_score

import streamcl
from streamcl.live.runner import writer_of

STREAM = events(60)


def running(state=None, after=3600, **options):
    return streamcl.Runner(
        small_learner(), state, default_label="low", default_after=after, **options
    )


def pass_time(runner, seconds):
    writer_of(runner).defaults._origin -= seconds
    runner.snapshot() if writer_of(runner).keeper else runner.forget(keys=[])  # It wakes up.


def stored(runner):
    return {row["label"]: row["stored"] for row in runner.classes()}


def test_a_sample_that_waits_gets_the_default_and_a_late_label_corrects_just_that_one():
    with running(after=0.2) as runner:
        for number, (x, _) in enumerate(STREAM):
            runner.submit(x, id=number, key="one customer", weight=2)
        runner.submit(y="high", id=0)
        until(lambda: runner.status()["samples"] == 60)
        status = runner.status()
        assert (status["defaulted"], status["pending"], status["warnings"]) == (59, 0, [])
        runner.submit(y="high", id=7)
        runner.flush()
        assert stored(runner) == {"high": 2, "low": 58}
        assert (runner.status()["samples"], runner.status()["pending"]) == (60, 0)
    assert engine_of(runner.learner).memory.weighing.masses[:2].tolist() == [4, 116]


def test_each_default_is_journalled_and_a_forgotten_sample_gets_none(tmp_path):
    with running(tmp_path / "a", after=0.3, checkpoint_seconds=3600) as runner:
        for number, (x, _) in enumerate(STREAM):
            runner.submit(x, id=number)
            if number == 3:
                runner.submit(y="high", id=2)
        until(lambda: runner.status()["samples"] == 60)
        runner.submit(y="high", id=5)
        runner.flush()
        shutil.copytree(tmp_path / "a", tmp_path / "killed")
    with streamcl.Runner(state=tmp_path / "killed") as again:
        assert stored(again) == {"high": 2, "low": 58}
    assert state_of(again.learner) == state_of(runner.learner)
    with running(tmp_path / "a") as runner:
        runner.submit(STREAM[0][0], id="gone")
        runner.submit(STREAM[0][0], id="kept")
        runner.forget(keys=["gone"])
        pass_time(runner, 3600)
        until(lambda: not runner.status()["pending"])
        runner.submit(y="high", id=9)  # Its default was before the restart.
    assert stored(runner) == {"high": 3, "low": 58}


def test_time_counts_only_while_a_runner_is_at_work(tmp_path, monkeypatch):
    with running(tmp_path) as runner:
        runner.submit(STREAM[0][0], id=1)
        runner.flush()
        pass_time(runner, 3000)
    now, uptime = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: now() + 10**6)
    monkeypatch.setattr(time, "monotonic", lambda: uptime() + 10**6)
    with running(tmp_path) as runner:
        assert writer_of(runner).defaults.seconds_until_due() == pytest.approx(600, abs=60)
        pass_time(runner, 600)
        until(lambda: runner.status()["defaulted"] == 1)


def test_a_sample_that_finds_no_room_to_wait_gets_it_early():
    with running(max_pending=10) as runner:
        for number, (x, _) in enumerate(STREAM):
            runner.submit(x, id=number)
    assert (runner.status()["defaulted"], runner.status()["unlabelled"]) == (50, 0)


def test_a_late_label_whose_sample_was_rolled_back_corrects_no_other(tmp_path):
    with running(tmp_path, after=0.01) as runner:
        runner.submit(STREAM[0][0], "low")
        before = runner.snapshot()
        runner.submit(STREAM[1][0], id="undone")
        until(lambda: runner.status()["defaulted"])
        runner.rollback(before)
        runner.submit(STREAM[2][0], "low", key="other")
        runner.submit(y="high", id="undone")
    assert (stored(runner), runner.status()["rejected"]["unmatched"]) == ({"low": 2}, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"default_label": 0}, "go together"),
        ({"default_after": 5}, "go together"),
        ({"default_label": 0, "default_after": -1}, "positive"),
        ({"default_label": 0.5, "default_after": 1}, "does not suit this learner"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        streamcl.Runner(**options)


def test_without_it_the_status_does_not_look_healthy():
    with streamcl.Runner(small_learner(), max_pending=20) as runner:
        for number, (x, y) in enumerate(events(300)):
            runner.submit(x, y if y == "high" else None, id=number)
    one_class, given_up = runner.status()["warnings"]
    assert ("same label" in one_class, "given up with no label" in given_up) == (True, True)
    assert runner.status()["accuracy"] is None
    assert 'streamcl_warnings{learner="default"} 2.0' in runner.metrics()


def test_the_status_ranks_two_classes_by_the_answers_on_arrival():
    rng, chances, truths = np.random.default_rng(0), [], []
    with streamcl.Runner(small_learner()) as runner:
        for number, (x, y) in enumerate(events(400)):
            y = y if rng.random() < 0.9 else "low"
            if len(shares := runner.predict_proba_one(x)) == 2:
                chances.append(shares["high"]), truths.append(y == "high")
            runner.submit(x, id=number)
            runner.submit(y=y, id=number)
            runner.flush()
        status = runner.status()
        assert status["roc_auc"] == pytest.approx(roc_auc_score(truths, chances))
        assert status["average_precision"] == pytest.approx(
            average_precision_score(truths, chances)
        )
        assert "streamcl_prequential_roc_auc{" in runner.metrics()
        runner.submit(x, "third")
    assert runner.status()["roc_auc"] is None
