"""A candidate beside the live learner."""

import shutil

import numpy as np
import pytest
from helpers import events, files_holding, small_learner, state_of, until
from tiny_models import save_text_model, texts

import streamcl
from streamcl.live import trying
from streamcl.live.candidate import _compared
from streamcl.live.runner import writer_of

STREAM = events(900)
STARVED = streamcl.Budget(updates_per_sample="1/200", memory="2MiB")
AMPLE = streamcl.Budget(updates_per_sample=1, memory="2MiB")


def submit(runner, start, end, stream=STREAM):
    for number, (x, y) in enumerate(stream[start:end], start):
        runner.submit(x, y, id=f"sample-{number}")
    runner.flush()


def test_a_better_one_is_seen_promoted_with_all_that_waits_and_rolled_back(tmp_path):
    with streamcl.Runner(small_learner(budget=STARVED), tmp_path) as runner:
        submit(runner, 0, 300)
        assert runner.candidate() is None
        runner.try_candidate(budget=AMPLE)
        submit(runner, 300, 600)
        runner.submit(STREAM[600][0], id="waits")
        runner.relabel("sample-1", "odd")
        assert runner.forget(keys=["sample-2", "sample-302"]) == 2
        found = runner.candidate()
        assert (found["samples"], found["learned"], found["lacking"]) == (300, 600, 0)
        assert 0 < found["low"] < found["difference"] < found["high"]
        assert found["difference"] == pytest.approx(found["candidate"] - found["live"])
        before, undo = state_of(runner.learner), runner.promote()
        assert (runner.candidate(), runner.learner.budget) == (None, AMPLE)
        runner.submit(y=STREAM[600][1], id="waits")
        assert runner.relabel("sample-1", "low") == 1
        assert (runner.status()["samples"], runner.status()["stored"]) == (601, 599)
        assert not files_holding(tmp_path, b"sample-302")
        runner.rollback(undo)
        assert state_of(runner.learner) == before


def test_it_outlasts_a_kill_while_it_is_behind_and_gets_each_sample_once(tmp_path, monkeypatch):
    monkeypatch.setattr(trying, "HEAD_START_SECONDS", 0)
    with streamcl.Runner(small_learner(budget=AMPLE), tmp_path / "a") as runner:
        submit(runner, 0, 300)
        with monkeypatch.context() as stalled:
            stalled.setattr("streamcl.live.candidate.Candidate.is_behind", False)
            runner.try_candidate(backbone="mlp:8")
            submit(runner, 300, 350)
            runner.relabel("sample-5", "odd")
            shutil.copytree(tmp_path / "a", tmp_path / "killed")
            assert (runner.candidate()["owed"], runner.candidate()["samples"]) == (300, 0)
    with streamcl.Runner(state=tmp_path / "killed") as runner:
        runner.promote()
        assert runner.status()["plan"].startswith("default on mlp:8")
        stored = {row["label"]: row["stored"] for row in runner.classes()}
        assert (runner.status()["samples"], sum(stored.values()), stored["odd"]) == (350, 350, 1)


def test_where_no_inputs_were_kept_it_must_first_be_shown_no_worse(text_model, tmp_path):
    stream, learner = (
        texts(500, np.random.default_rng(0)),
        streamcl.create("kernel", backbone=text_model, device="cpu"),
    )
    with streamcl.Runner(learner, tmp_path / "state") as runner:
        submit(runner, 0, 30, stream)
        runner.try_candidate(backbone=save_text_model("distilbert", tmp_path / "other", n_layers=1))
        submit(runner, 30, 40, stream)
        assert (runner.candidate()["lacking"], runner.candidate()["promotable"]) == (30, False)
        with pytest.raises(ValueError, match="lacks 30 of the learner's samples"):
            runner.promote()
        start = 40
        while not runner.candidate()["promotable"]:
            assert start < 500, runner.candidate()
            submit(runner, start, start := start + 20, stream)
        runner.promote()
    assert "other" in streamcl.load(tmp_path / "state" / "checkpoint.safetensors").plan


def test_the_default_gives_its_texts_to_another_encoder(text_model, tmp_path):
    stream = texts(40, np.random.default_rng(0))
    with streamcl.Runner(streamcl.create(backbone=text_model, device="cpu")) as runner:
        submit(runner, 0, 40, stream)
        runner.try_candidate(backbone=save_text_model("distilbert", tmp_path, n_layers=1))
        assert runner.promote() is None
        assert sorted((x, y) for x, y, _ in runner.samples()) == sorted(stream)


def test_its_failure_a_rollback_or_a_drop_leave_the_live_one_as_it_is(tmp_path):
    with streamcl.Runner(small_learner(), tmp_path) as runner:
        with pytest.raises(ValueError, match="learned nothing yet"):
            runner.try_candidate()
        submit(runner, 0, 50)
        with pytest.raises(ValueError, match="batch_sise"):
            runner.try_candidate(settings={"batch_sise": 4})
        name = runner.snapshot()
        for end in (runner.drop_candidate, lambda: runner.rollback(name)):
            runner.try_candidate(settings={"batch_size": 4})
            end()
            with pytest.raises(ValueError, match="no candidate"):
                runner.promote()
        runner.try_candidate()
        writer_of(runner).progress.candidate.session.commit = lambda checked: 1 / 0
        submit(runner, 50, 100)
        with pytest.raises(ValueError, match="has failed: division by zero"):
            runner.promote()
    alone = small_learner()
    alone.learn_many(*zip(*STREAM[:100], strict=True), keys=[f"sample-{n}" for n in range(100)])
    assert state_of(runner.learner) == state_of(alone)


def test_a_late_label_reaches_it_and_its_sample_after_a_promotion():
    with streamcl.Runner(small_learner(), default_label="low", default_after=0.01) as runner:
        for number, (x, _) in enumerate(STREAM[:20]):
            runner.submit(x, id=number)
        until(lambda: runner.status()["samples"] == 20)
        runner.try_candidate()
        runner.submit(y="high", id=3)
        runner.promote()
        runner.submit(y="high", id=4)
    assert {row["label"]: row["stored"] for row in runner.classes()} == {"low": 18, "high": 2}


def test_the_interval_by_hand():
    pairs = np.array([[0, 1]] * 12 + [[1, 0]] * 2 + [[1, 1]] * 86, float)
    found, half = _compared(pairs, is_accuracy=True), 2.576 * (14 - 100 * 0.1**2 + 1) ** 0.5 / 100
    assert (found["low"], found["high"]) == pytest.approx((0.1 - half, 0.1 + half))
    assert _compared(np.array([[3.0, 2]] * 100), is_accuracy=False)["difference"] == 1
    assert not _compared(np.ones((20, 2)), is_accuracy=True)["no_worse"]
