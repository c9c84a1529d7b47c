"""The embeddable runner."""

import itertools
import json
import os
import queue
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import events, feed, make, samples, small_learner, state_of, until
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.live import folder, pending, signals, writer
from streamcl.live.records import Record, as_record
from streamcl.live.wire import decode_message, to_json

STREAM = events(120)


def dead_letters(path):
    return [json.loads(line) for line in (path / "dead-letters.jsonl").read_text().splitlines()]


def test_it_equals_a_bare_loop_whatever_other_threads_ask(tmp_path):
    runner, answers = streamcl.Runner(make(), tmp_path, queue_size=4), []
    stream, buffer = samples(120), np.zeros((8, 8, 3), np.uint8)

    def reusing_one_buffer():
        for image, label in stream:
            buffer[:] = image
            yield buffer, label

    def ask():
        while runner.status()["running"]:
            answers.append(runner.predict_proba_one(stream[0][0]))

    (asker := threading.Thread(target=ask)).start()
    runner.run(reusing_one_buffer())
    asker.join()
    assert state_of(runner.learner) == state_of(feed(make(), stream))
    assert all(sum(answer.values()) == pytest.approx(1) for answer in answers if answer)
    assert any(answers)


def test_a_restart_goes_on_with_the_samples_that_were_waiting(tmp_path):
    unjoined = [{"x": x, "id": n} for n, (x, _) in enumerate(STREAM)]
    unjoined += [{"y": y, "id": str(n)} for n, (_, y) in reversed(list(enumerate(STREAM)))]
    streamcl.Runner(small_learner(), tmp_path).run(unjoined[:150])
    runner = streamcl.Runner(learner := small_learner(), tmp_path)
    assert [runner.status()[key] for key in ("records", "samples", "pending")] == [150, 30, 90]
    runner.run(unjoined[150:])
    (plain := small_learner()).learn_many(*zip(*STREAM[::-1], strict=True), keys=range(119, -1, -1))
    assert state_of(learner) == state_of(plain)
    assert state_of(streamcl.load(tmp_path / "checkpoint.safetensors")) == state_of(learner)


def test_resuming_says_which_arguments_it_cannot_follow(tmp_path):
    streamcl.Runner(small_learner(), tmp_path).run(STREAM[:3])
    other = streamcl.create(seed=1, settings={"freshness": 2})
    with pytest.warns(UserWarning, match="another budget and freshness;"):
        streamcl.Runner(other, tmp_path).close()
    assert other.budget == small_learner().budget


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=40))
def test_every_half_is_joined_replaced_given_up_or_held(arrivals):
    store, oracle, given_up = pending.Pending(3), ([], []), set()
    for number, is_label in arrivals:
        if number in given_up:  # Its late label would make the store patient.
            continue
        held = Record(y=number, id=number) if is_label else Record(f"x{number}", id=number)
        whole, lost = store.join(held), list(store.overflow())
        matched, own = number in oracle[not is_label], oracle[is_label]
        for waiting in oracle:
            waiting[:] = [other for other in waiting if other != number]
        own += [number] * (not matched)
        assert whole == (Record(f"x{number}", number, number) if matched else None)
        assert [record.id for record in lost] == own[:-3]
        given_up.update(own[:-3])
        del own[:-3]


@pytest.mark.parametrize("halves", [("x", "y"), ("y", "x")])
def test_one_too_many_loses_just_one(halves):
    runner, given = streamcl.Runner(small_learner(), max_pending=50), {"x": [1.0], "y": "a"}
    runner.run({half: given[half], "id": n} for half in halves for n in range(51))
    assert runner.status()["samples"] == 50


def test_labels_that_are_always_too_late_still_teach_most_samples():
    store, joined = pending.Pending(100), 0
    for number in range(3000):
        for half in (Record("x", id=number), Record(y=1, id=number - 125)):
            joined += bool(store.join(half))
            list(store.overflow())
    assert joined > 0.6 * 3000


def test_waiting_samples_are_bounded_in_count_and_bytes(tmp_path, monkeypatch):
    runner = streamcl.Runner(small_learner(), tmp_path, max_pending=5)
    runner.run(
        [
            *({"y": "low", "id": f"orphan{n}"} for n in range(6)),
            *({"x": [n], "id": n} for n in range(20)),
        ]
    )
    status = runner.status()
    assert (status["pending"], status["unlabelled"], status["rejected"]["unmatched"]) == (10, 15, 1)
    assert dead_letters(tmp_path)[0]["record"] == {"y": "low", "id": "orphan0"}
    monkeypatch.setattr(pending, "MAX_NBYTES", 10_000)
    (runner := streamcl.Runner()).run({"x": np.zeros(500), "id": n} for n in range(20))
    assert runner.status()["pending"] == 2


@pytest.mark.parametrize(
    "x", [samples(1)[0][0], np.arange(3), [1, None], "half \ud800\n", {"a": 1, "b": "c"}]
)
def test_a_record_survives_the_journal_and_the_dead_letters(x):
    record = as_record({"x": x, "y": True, "id": 7, "task": "t"})
    letter = decode_message(json.dumps(to_json(record)))
    for copy in (Record.unpacked(record.packed()), as_record(letter)):
        np.testing.assert_equal(copy.x, record.x)
        assert (copy.y, copy.id, copy.task) == (True, 7, "t")
    assert Record.unpacked(as_record(({("a", (1,)): 2}, 1)).packed()).x == {("a", (1,)): 2}


def test_bad_records_go_to_the_dead_letters_and_change_nothing(tmp_path):
    bad = {
        "not int": 5,
        "has no y": ({"a": 1}, None),
        "a label must be": ({"a": 1}, 0.5),
        "unknown field 'label'": {"x": {"a": 1}, "label": 1},
        "infinite": ({"a": float("inf")}, "low"),
        "not vectors": ([1, 2], "new"),
        "not str": {"x": "text", "id": 1},
    }
    runner = streamcl.Runner(small_learner(), tmp_path)
    runner.run([*STREAM[:60], *bad.values(), *STREAM[60:]])
    assert state_of(runner.learner) == state_of(feed(small_learner(), STREAM))
    for cause, letter in zip(bad, dead_letters(tmp_path), strict=True):
        assert cause in letter["cause"]
    assert runner.status()["rejected"]["invalid"] == len(bad)


def test_a_full_queue_holds_the_producer_back():
    with streamcl.Runner(small_learner(), queue_size=3) as runner:
        with runner._writer.lock:
            for x, y in STREAM[:3]:
                runner.submit(x, y)
            with pytest.raises(queue.Full):
                runner.submit(*STREAM[3], timeout=0.01)
        runner.submit(*STREAM[3])
    assert runner.status()["samples"] == 4
    with pytest.raises(RuntimeError, match="closed"):
        runner.submit(*STREAM[4])


def test_a_wall_clock_budget_takes_fewer_updates_and_keeps_every_sample(monkeypatch):
    """On this clock an update takes a second, and all else no time."""
    learner = streamcl.create(budget=streamcl.Budget(updates_per_sample=1))
    clock = SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: learner.usage.steps)
    monkeypatch.setattr(writer, "time", clock)
    (runner := streamcl.Runner(learner, seconds_per_sample=0.125)).run(STREAM)
    assert (learner.usage.samples, learner.usage.stored_samples) == (120, 120)
    assert (learner.usage.steps, runner.status()["unfunded"]) == (15, 105)


@pytest.mark.parametrize("blocks", [False, True])
def test_sigterm_saves_all_that_was_taken_from_the_iterator(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05 if blocks else 60)
    before = signal.getsignal(signal.SIGTERM)

    def endless():
        yield from STREAM[:20]
        os.kill(os.getpid(), signal.SIGTERM)
        if blocks:
            queue.Queue().get(timeout=60)
        yield from itertools.cycle(STREAM)

    streamcl.Runner(small_learner(), tmp_path).run(endless())
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 21 - blocks
    assert signal.getsignal(signal.SIGTERM) == before


def test_sigterm_ends_a_with_block_after_saving(tmp_path):
    def job():
        with streamcl.Runner(small_learner(), tmp_path) as runner:
            runner.submit(*STREAM[0])
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    with pytest.raises(SystemExit):
        job()
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 1


def test_an_exit_without_close_learns_the_queue(tmp_path, monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    runner = streamcl.Runner(small_learner(), tmp_path)
    runner.submit(*STREAM[0])
    at_exit[-1]()
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 1


def test_an_iterator_that_fails_leaves_a_checkpoint(tmp_path):
    with pytest.raises(IndexError):
        streamcl.Runner(small_learner(), tmp_path).run(STREAM[n] for n in range(110, 130))
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 10


def test_a_failed_checkpoint_is_counted_and_tried_again(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    with streamcl.Runner(small_learner(), tmp_path, checkpoint_seconds=0.02) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(folder, "write_checkpoint", full_disk)
            runner.submit(*STREAM[0])
            until(lambda: runner.status()["checkpoint_failures"])
        until((tmp_path / "checkpoint.safetensors").exists)
        with pytest.raises(OSError, match="another runner or server"):
            streamcl.Runner(state=tmp_path)


def test_a_failure_in_training_stops_it_and_spares_the_checkpoint(tmp_path, monkeypatch):
    streamcl.Runner(small_learner(), tmp_path).run(STREAM[:10])
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    monkeypatch.setattr("streamcl.compiled.path.CompiledPath._call", lambda *_: int("broken"))
    with pytest.raises(RuntimeError, match=r"learning has stopped.*broken"):
        streamcl.Runner(state=tmp_path, queue_size=2).run(itertools.cycle(STREAM))
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved
