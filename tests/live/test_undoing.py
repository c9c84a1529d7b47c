"""A runner's journal, snapshots and rollbacks. A copy of an open folder stands for a kill."""

import multiprocessing
import re
import shutil
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from helpers import events, feed, files_holding, make, samples, small_learner, state_of, until

import streamcl
from streamcl.live import folder, history, journal_tail, keeper, snapshots
from streamcl.live.journal import Journal
from streamcl.live.records import Record

STREAM = events(120)


def runner_in(path, **options):
    return streamcl.Runner(small_learner(), path, **options)


def submit(runner, numbers, label=None):
    for number in numbers:
        runner.submit(STREAM[number][0], label or STREAM[number][1], id=number)


def held(runner):
    return {one.key: one.label for one in runner.neighbours(STREAM[0][0], 1000)}


def killed(runner, state):
    with runner._writer.steady:
        return shutil.copytree(state, state.with_name("killed"))


@pytest.fixture
def no_early_checkpoint(monkeypatch):
    monkeypatch.setattr(keeper, "ERASING_SECONDS", -1e6)


@pytest.mark.usefixtures("no_early_checkpoint")
def test_what_submit_and_forget_returned_from_survives_a_kill(tmp_path):
    with runner_in(state := tmp_path / "state") as runner:
        submit(runner, range(40))
        name = runner.snapshot()
        assert runner.forget(keys=[5]) == 1
        with runner._writer.steady:
            submit(runner, range(40, 60))
            runner.submit({"bad": 1j}, "low")
            shutil.copytree(state, copy := tmp_path / "killed")
    with streamcl.Runner(state=copy) as again:
        assert state_of(again.learner) == state_of(runner.learner)
        assert (again.status()["records"], again.status()["rejected"]["invalid"]) == (62, 1)
        again.rollback(name)
        assert held(again).keys() == set(range(40)) - {5}


@pytest.mark.parametrize("crash", ["in a write", "in a move", "with zeros"])
def test_the_journals_tail_survives_a_crash_at_any_step(crash, tmp_path, monkeypatch):
    monkeypatch.setattr(journal_tail, "MAX_RECORDS", 8)
    with runner_in(state := tmp_path / "state") as runner:
        submit(runner, range(21))
        tail = (state / "journal.tail").read_bytes()
        if crash == "in a move":
            runner.flush()
        copy = killed(runner, state)
    assert tail.count(b'"pairs"') == 5
    rest = {"in a write": tail[:30], "in a move": b"", "with zeros": bytes(64)}[crash]
    (copy / "journal.tail").write_bytes(tail + rest)
    with streamcl.Runner(state=copy) as again:
        assert state_of(again.learner) == state_of(runner.learner)


def test_an_append_never_overwrites_a_record(tmp_path):
    with closing(Journal(path := tmp_path / "journal.sqlite")) as journal:
        journal.append([Record("first", "a")])
    with closing(Journal(path)) as journal:
        with pytest.raises(OSError, match="UNIQUE"):
            journal.append([Record("second", "b")])
        assert [record.x for record in journal.replay({})] == ["first"]


def test_a_record_that_the_disk_cuts_short_is_refused_and_hides_no_other(tmp_path):
    tail = journal_tail.Tail(tmp_path / "tail")
    tail.append(1, b"first")
    file, tail._file = tail._file, mock.Mock(wraps=tail._file)
    tail._file.write.side_effect = lambda data: file.write(data[:-2])
    with pytest.raises(OSError, match="no room"):
        tail.append(2, b"second")
    tail._file = file
    tail.append(2, b"third")
    tail.close()
    assert list(tail.records()) == [(1, b"first"), (2, b"third")]


@pytest.mark.parametrize("key", [7, "a key of three words", "k" * 200])
def test_a_key_of_any_length_is_forgotten_in_a_snapshot(key, tmp_path):
    with runner_in(tmp_path) as runner:
        submit(runner, range(100, 120))
        runner.submit(*STREAM[0], key=key)
        name = runner.snapshot()
        assert runner.forget(keys=[key]) == 1
        runner.rollback(name)
        assert held(runner).keys() == set(range(100, 120))


def test_a_kill_before_any_checkpoint_keeps_the_learner_that_was_given(tmp_path):
    with streamcl.Runner(feed(small_learner(), STREAM[:9]), state := tmp_path / "state") as runner:
        submit(runner, range(3))
        copy = killed(runner, state)
    with streamcl.Runner(state=copy) as again:
        assert state_of(again.learner) == state_of(runner.learner)
    feed(small_learner(), STREAM[:2]).save(copy / "checkpoint.safetensors")
    with streamcl.Runner(state=copy) as replaced:
        assert replaced.status()["samples"] == 2


@pytest.mark.parametrize("method", ["default", "slda", "kernel", "tree-sar"])
def test_a_rollback_is_exact_can_be_undone_and_survives_a_kill(method, tmp_path):
    stream = samples(60)
    with streamcl.Runner(make(method), state := tmp_path / "state") as runner:
        for x, y in stream:
            runner.submit(x, y)
        name, good, classes = runner.snapshot(), state_of(runner.learner), runner.classes()
        for x, _ in stream:
            runner.submit(x, "wrong")
        runner.flush()
        bad, undo = state_of(runner.learner), runner.rollback(name)
        assert (state_of(runner.learner), runner.classes()) == (good, classes)
        with streamcl.Runner(make(method), killed(runner, state)) as again:
            assert (state_of(again.learner), again.status()["records"]) == (good, 120)
            again.rollback(undo)
            assert state_of(again.learner) == bad


def test_a_rollback_that_cannot_be_written_changes_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    with runner_in(tmp_path) as runner:
        name = runner.snapshot()
        submit(runner, range(9))
        runner.snapshot()
        with monkeypatch.context() as patch:
            patch.setattr(folder, "write_checkpoint", full_disk)
            with pytest.raises(OSError, match="No space"):
                runner.rollback(name)
        assert (runner.status()["samples"], runner.status()["running"]) == (9, True)
    with pytest.raises(ValueError, match="give state="), streamcl.Runner() as runner:
        runner.snapshot()


def test_a_forgotten_class_is_in_no_snapshot_whatever_it_was_called_then(tmp_path):
    with runner_in(tmp_path) as runner:
        submit(runner, range(20))
        runner.submit(STREAM[0][0], "first-name")
        names = [runner.snapshot()]
        runner.rename("first-name", "secret-name")
        runner.relabel(7, "secret-name")
        runner.submit(STREAM[0][0], id="waits")
        names.append(runner.snapshot())
        assert runner.forget(label="secret-name") == 2
        for name in names:
            runner.rollback(name)
            assert held(runner).keys() == set(range(20)) - {7}
    assert not files_holding(tmp_path, b"first-name", b"secret-name")


def test_an_undone_merge_does_not_shelter_a_forgotten_class(tmp_path):
    with runner_in(tmp_path) as runner:
        for label in ("a", "b", "c"):
            runner.submit(STREAM[0][0], label)
        name = runner.snapshot()
        runner.rename("a", "b")
        undo = runner.rollback(name)
        runner.forget(label="a")
        runner.rollback(undo)
        assert [(row["label"], row["stored"]) for row in runner.classes()] == [("b", 1), ("c", 1)]
        runner.rollback(name)
        assert runner.learner.classes == ["b", "c"]


def test_snapshots_come_on_schedule_and_keep_to_their_space(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_SNAPSHOTS", 4)
    with runner_in(tmp_path, snapshot_seconds=0.01) as runner:
        asked = runner.snapshot()
        for number in range(6):
            submit(runner, [number])
            until(lambda number=number: runner.snapshots()[-1]["samples"] > number)
    assert [one["samples"] for one in runner.snapshots()] == [0, 4, 5, 6]
    assert runner.snapshots()[0]["name"] == asked
    space = 5 * runner.snapshots()[-1]["nbytes"] // 2
    with runner_in(tmp_path, snapshot_space=space) as runner:
        newest = runner.rollback(runner.snapshot())
    assert sum(path.stat().st_size for path in (tmp_path / "snapshots").iterdir()) <= space
    assert [one["name"] for one in runner.snapshots()][1:] == [newest]
    with (
        runner_in(tmp_path, snapshot_space=99) as runner,
        pytest.raises(ValueError, match="raise snapshot_space"),
    ):
        runner.snapshot()


def test_a_relabel_gives_a_waiting_sample_its_label(tmp_path):
    with runner_in(tmp_path) as runner:
        runner.submit(STREAM[0][0], id="waits")
        assert runner.relabel("waits", "right") == 1
        runner.submit(y="wrong", id="waits")
        runner.flush()
        assert (held(runner), runner.status()["pending"]) == ({"waits": "right"}, 0)


def test_forgetting_takes_just_its_own_dead_letters(tmp_path):
    letters = [{"x": {"a": 1j}, "y": "l1", "key": key} for key in range(100, 120)]
    letters += [
        b'{"x": [1, 2], "y": 1, "key": 101',
        b'{"x": [1], "y": "gone"',
        b'{"x": [5], "key": 1, "y',
    ]
    letters += [{"x": {"a": 1j}, "y": "a", "id": 1}, ({"a": 1j}, "gone"), ({"gone": 1j}, "kept")]
    with runner_in(tmp_path) as runner:
        runner.run([*letters, {"forget": {"keys": [1]}}, {"forget": {"label": "gone"}}])
    left = (tmp_path / "dead-letters.jsonl").read_text().splitlines()
    assert (len(left), "101" in left[20], "kept" in left[21]) == (22, True, True)


def test_the_classes_show_which_is_going_wrong():
    with streamcl.Runner(feed(small_learner(), [([0.0], "a"), ([9.0], "b")] * 40)) as runner:
        answers = [0, 0, 0, 9, 9]
        for number, x in enumerate(answers):
            runner.submit([x], id=number)
        for number, y in enumerate("aaaab"):
            runner.submit(y=y, id=number)
        runner.rename("b", "c")
        assert [list(row.values()) for row in runner.classes()] == [
            ["a", 44, 44, 4, 1, 0.75, "c", 1],
            ["c", 41, 41, 1, 0.5, 1, None, 0],
        ]


def test_a_long_history_is_thinned_and_keeps_its_mean():
    kept = history.History()
    for number in range(50_000):
        kept.note(number % 2, 2.0, 1)
    points = kept.as_data()["points"]
    assert len(points) <= history.MAX_POINTS
    assert ({(point["score"], point["log_loss"]) for point in points}, points[-1]["at"]) == (
        {(0.5, 2)},
        50_000,
    )


def test_a_prediction_is_answered_during_a_search(monkeypatch):
    xs, answers = np.random.default_rng(0).normal(size=(200, 2)), []
    with streamcl.Runner(feed(small_learner(), [(x, x[0] > 0) for x in xs])) as runner:
        asker = threading.Thread(target=lambda: answers.append(runner.predict_one([2, 0])))
        monkeypatch.setattr(
            "streamcl.live.answerer.time.sleep",
            lambda _: answers or (asker.start(), asker.join(60)),
        )
        found = runner.neighbours(xs[0], 7)
    assert answers == [True]
    assert [one.label for one in found] == [
        one.label for one in runner.learner.neighbours(xs[0], 7)
    ]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_so_and_leaves_the_runner_alone(tmp_path):
    def child():
        for call in (
            lambda: runner.submit([1], "a"),
            runner.flush,
            lambda: runner.predict_one([1]),
        ):
            with pytest.raises(RuntimeError, match="fork"):
                call()
        runner.close()

    with runner_in(tmp_path) as runner:
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        process.join(60)
        submit(runner, [0])
    assert (process.exitcode, runner.status()["samples"]) == (0, 1)


def stored(runner):
    return {row["label"]: row["stored"] for row in runner.classes()}


def test_a_new_class_of_an_old_name_is_forgotten_alone(tmp_path):
    with runner_in(tmp_path) as runner:
        submit(runner, range(30), "misc")
        first = runner.snapshot()
        runner.rename("misc", "billing")
        second = runner.snapshot()
        submit(runner, [30], "misc")
        third = runner.snapshot()
    with runner_in(tmp_path) as runner:
        runner.forget(label="misc")
        for name, label in ((first, "misc"), (second, "billing"), (third, "billing")):
            runner.rollback(name)
            assert stored(runner) == {label: 30}


@pytest.mark.parametrize("method", ["default", "er"])
@pytest.mark.parametrize(("forgotten", "left"), [("a", 25), ("b", 15)])
def test_a_snapshot_of_an_undone_merge_loses_just_the_forgotten_part(
    forgotten, left, method, tmp_path
):
    def teach(numbers, label):
        for number in numbers:
            runner.submit(STREAM[number][0], label)

    with streamcl.Runner(small_learner(method=method), tmp_path) as runner:
        teach(range(10), "a"), teach(range(10, 30), "b")
        apart = runner.snapshot()
        teach(range(30, 35), "a")
        runner.rename("a", "b")
        teach(range(35, 40), "b")
        merged = runner.rollback(apart)
        runner.forget(label=forgotten)
        runner.rollback(merged)
        assert stored(runner) == {"b": left}


def test_a_class_that_a_rollback_undid_is_forgotten_under_its_earlier_name_too(tmp_path):
    with runner_in(tmp_path) as runner:
        submit(runner, range(5), "kept")
        start = runner.snapshot()
        submit(runner, range(5, 9), "early")
        early = runner.snapshot()
        runner.rename("early", "late")
        runner.rollback(start)
        runner.forget(label="late")
        runner.rollback(early)
        assert stored(runner) == {"kept": 5}


def test_the_users_own_files_are_left_alone(tmp_path):
    (tmp_path / "snapshots/.git").mkdir(parents=True)
    own = [
        "snapshots/epoch-10.safetensors",
        "snapshots/.notes",
        ".tmpbackup",
        ".dead-letters.a.tmp",
    ]
    for name in own:
        (tmp_path / name).write_text("mine")
    with runner_in(tmp_path) as runner:
        submit(runner, range(5))
        runner.snapshot(), runner.forget(keys=[1])
    with runner_in(tmp_path) as runner:
        assert len(runner.snapshots()) == 1
    assert [(tmp_path / name).read_text() for name in own] == ["mine"] * 4


def test_a_folder_that_has_lost_its_checkpoint_is_refused(tmp_path):
    with runner_in(tmp_path) as runner:
        submit(runner, range(5))
    (tmp_path / folder.CHECKPOINT).unlink()
    for _ in range(2):
        with pytest.raises(streamcl.CheckpointError, match="has lost its checkpoint"):
            runner_in(tmp_path)


def test_a_forgotten_value_leaves_the_log_once_a_reader_has(tmp_path, caplog):
    with runner_in(tmp_path, checkpoint_seconds=0.05) as runner:
        submit(runner, [0])
        runner.flush()
        with closing(sqlite3.connect(tmp_path / folder.JOURNAL)) as reader:
            reader.execute("BEGIN"), reader.execute("SELECT * FROM facts").fetchall()
            runner.submit({"kind": "a-secret"}, "low", id=1)
            runner.forget(keys=[1])
            until(lambda: "until another program stops reading it" in caplog.text)
            assert files_holding(tmp_path, b"a-secret")
        until(lambda: not files_holding(tmp_path, b"a-secret"))


@pytest.mark.parametrize("has_folder", [False, True])
def test_refusals_are_logged_at_a_bounded_rate(has_folder, tmp_path, caplog):
    with runner_in(tmp_path if has_folder else None) as runner:
        for x, _ in STREAM[:100]:
            runner.submit(x, 0.5)
    first, last = caplog.messages
    assert first.startswith("a record was refused: a label must be")
    assert last.startswith("a record was refused (99 since the last such line)")


def test_counters_do_not_fall_with_a_rollback(tmp_path):
    def metrics():
        lines = (line.split() for line in runner.metrics().splitlines() if line[0] != "#")
        return {name: float(value) for name, value in lines}

    with runner_in(tmp_path) as runner:
        submit(runner, range(50))
        name = runner.snapshot()
        submit(runner, range(50, 110))
        runner.flush()
        before = metrics()
        runner.rollback(name)
        submit(runner, [111])
        runner.flush()
        after = metrics()
    assert all(after[name] >= before[name] for name in before if re.search("_total|_count", name))
    names = (
        'streamcl_samples_total{learner="default"}',
        'streamcl_learned_samples{learner="default"}',
    )
    assert [after[name] for name in names] == [111, 51]
