"""Whatever the server acknowledges is learned, however far the learner lags behind."""

from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient
from helpers import make, samples

import streamcl
from streamcl.server.app import make_app
from streamcl.server.intake import Intake
from streamcl.server.opening import ServedRunner

PIXELS = samples(1)[0][0].tolist()


@contextmanager
def lagging(state, memory="200KiB"):
    """A client of `artihippo`, which learns nothing that is sent until the block ends."""
    learner = make("artihippo", budget=streamcl.Budget(updates_per_sample=0.2, memory=memory))
    with ServedRunner(learner, state) as runner:
        intake = Intake(runner._writer, 1000)
        held, inbox = [], runner._writer.inbox
        inbox.put = held.extend
        with TestClient(make_app(intake, None)) as client:
            client.runner, client.held = runner, held
            yield client
        del inbox.put
        inbox.put(held)
    assert not (state / "dead-letters.jsonl").exists()


def send(client, *tasks, **fields):
    records = [{"x": PIXELS, "y": "a", "task": task} | fields for task in tasks]
    return client.post("/learn", json=records)


def test_a_task_that_returns_is_refused_and_not_acknowledged(tmp_path):
    with lagging(tmp_path) as client:
        assert send(client, "A", "B", "A").status_code == 422
        assert [send(client, task).status_code for task in "ABAB"] == [200, 200, 422, 200]
        assert "task 'A' is finished" in send(client, "A").json()["detail"]
    assert [task["samples"] for task in client.runner.learner.grown_tasks()] == [1, 2]
    with lagging(tmp_path) as client:
        assert [send(client, task).status_code for task in "ACB"] == [422, 200, 422]


def test_a_late_label_counts_for_the_task_that_its_sample_had(tmp_path):
    with lagging(tmp_path) as client:
        assert send(client, "A", y=None, id=1).status_code == 200
        assert send(client, "A", "B").status_code == 200
        assert send(client, None, x=None, id=1).status_code == 422
        assert send(client, "B", x=None, id=1).status_code == 200
    assert client.runner.learner.usage.samples == 3


def test_a_restart_keeps_the_promises_that_the_journal_holds(tmp_path):
    with lagging(tmp_path) as client:
        assert send(client, "A", "B").status_code == 200
        client.held.clear()  # as a kill would
    with lagging(tmp_path) as client:
        assert [send(client, task).status_code for task in "AB"] == [422, 200]
    assert client.runner.learner.usage.samples == 3


@pytest.mark.parametrize("memory", [26_000, 40_000])
def test_tasks_are_acknowledged_only_while_they_have_room(memory, tmp_path):
    with lagging(tmp_path, memory) as client:
        task = 0
        while (answer := send(client, *[task] * 14, y=task % 5)).status_code == 200:
            task += 1
        assert "tasks" in answer.json()["detail"]
    usage = client.runner.learner.usage
    assert usage.samples == 14 * task > 14
    assert usage.peak_nbytes <= memory
