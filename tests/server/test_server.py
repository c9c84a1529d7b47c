"""`streamcl serve`."""

import base64
import gc
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from helpers import (
    encoded,
    events,
    files_holding,
    needs,
    samples,
    small_learner,
    started,
    state_of,
    until,
)
from PIL import Image

import streamcl
from streamcl.command.cli import main
from streamcl.live import journal
from streamcl.live.wire import decode_image
from streamcl.server import bodies
from streamcl.server.app import make_app
from streamcl.server.opening import opened
from streamcl.server.replica import Replica

STREAM = events(90)
RECORDS = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(STREAM)]
SMALL = {"flops_per_sample": "100k", "memory": "256KiB"}


@contextmanager
def serving(state, options=SMALL, token=None, max_classes=1000, **running):
    with (
        opened(state, options, "cpu", max_classes, running) as (runner, intake),
        TestClient(make_app(intake, token)) as client,
    ):
        client.runner, client.journal = runner, intake.journal
        yield client


def learned(client):
    client.runner.flush()
    return client.get("/status").json()["samples"]


def unbroken(stream, keyed=True):
    learner = small_learner()
    learner.learn_many(*zip(*stream, strict=True), keys=range(len(stream)) if keyed else None)
    return learner


def test_it_learns_and_answers_as_a_bare_learner_does(tmp_path):
    with serving(tmp_path) as client:
        empty = client.post("/predict", json={"x": "any kind"}).json()
        assert empty == {"label": None, "probabilities": {}}
        assert client.post("/learn", json=RECORDS[0]).json() == {"accepted": 1, "duplicates": 0}
        retried = client.post("/learn", json=RECORDS + RECORDS[-1:]).json()
        assert (retried, learned(client)) == ({"accepted": 89, "duplicates": 2}, 90)
        bare, x = unbroken(STREAM), STREAM[0][0]
        expected = {"label": bare.predict_one(x), "probabilities": bare.predict_proba_one(x)}
        assert client.post("/predict", json={"x": x}).json() == expected
        assert client.post("/predict", json=[{"x": x}]).json() == [expected]
        assert 'streamcl_samples_total{learner="default"} 90' in client.get("/metrics").text
        routes = {"/learn", "/predict", "/status", "/metrics", "/healthz"}
        routes |= {"/relabel", "/forget", "/rename", "/neighbours"}
        routes |= {"/classes", "/snapshots", "/rollback", "/history"}
        routes |= {"/threshold", "/importances", "/candidate", "/candidate/promote"}
        routes |= {"/learners", "/learners/NAME"}
        assert set(client.get("/openapi.json").json()["paths"]) == routes


@pytest.mark.usefixtures("tiny_defaults")
def test_stored_inputs_are_given_only_where_they_are_asked_for(tmp_path):
    image = encoded(samples(1)[0][0])
    with serving(tmp_path / "texts", {}) as client:
        client.post("/learn", json={"x": " Red <b>cat</b>", "y": "a"})
        client.runner.flush()
        assert "x" not in client.post("/neighbours", json={"x": "red"}).json()[0]
        (found,) = client.post("/neighbours?inputs=true", json={"x": "red"}).json()
        assert found["x"] == " Red <b>cat</b>"
    with serving(tmp_path / "images", {}) as client:
        upload = {"content": image, "headers": {"content-type": "image/png"}}
        client.post("/learn?y=a", **upload)
        client.runner.flush()
        assert client.get("/status").json()["encoder"] == "frozen"
        (found,) = client.post("/neighbours?inputs=true", **upload).json()
        assert client.post("/predict", json={"x": found["x"]}).json()["label"] == "a"
    with serving(tmp_path / "rows") as client:
        client.post("/learn", json=RECORDS[0])
        answer = client.post("/neighbours?inputs=true", json={"x": STREAM[0][0]})
        assert (answer.status_code, "stores no inputs" in answer.text) == (422, True)


def test_labels_come_late_early_or_twice(tmp_path):
    with serving(tmp_path) as client:
        for route, record in [
            ("/learn", {"y": 0, "id": "early"}),
            ("/predict", {"x": [1, 2], "id": "late"}),
            ("/learn", {"x": [3, 4], "id": "early"}),
            ("/predict", {"x": [5, 6], "id": "whole"}),
            ("/learn", {"x": [5, 6], "y": 0, "id": "whole"}),
        ]:
            for _ in range(2):
                assert client.post(route, json=record).is_success
    with serving(tmp_path, {}) as client:
        for _ in range(2):
            assert client.post("/learn", json={"y": True, "id": "late"}).is_success
        assert (learned(client), client.get("/status").json()["pending"]) == (3, 0)
        assert list(client.post("/predict", json={"x": [0, 0]}).json()["probabilities"]) == [
            *("0", "true")
        ]


def test_an_image_is_the_same_in_every_form(tmp_path):
    stream = [(x, int(y[1])) for x, y in samples(7, classes=1)]
    files = [encoded(x) for x, _ in stream]
    text = [base64.b64encode(file).decode() for file in files]
    with serving(tmp_path) as client:
        for request in [
            {"json": {"x": stream[0][0].tolist(), "y": 0}},
            {"json": {"image": text[1], "y": 0}},
            {"json": {"x": f"data:image/png;base64,{text[2]}", "y": 0}},
            {"content": files[3], "params": {"y": "0"}, "headers": {"content-type": "image/png"}},
            {"files": {"x": files[4]}, "data": {"y": "0"}},
            {"files": [("x", files[5]), ("x", files[6])], "data": {"y": ["0", "0"]}},
        ]:
            assert client.post("/learn", **request).is_success
        assert client.post("/predict", files={"x": files[0]}).json()["label"] == 0
    assert state_of(client.runner.learner) == state_of(unbroken(stream, keyed=False))


def test_a_photograph_gets_a_network_of_a_usual_size(tmp_path, tiny_defaults):
    photo = encoded(np.zeros((1200, 1600, 3), np.uint8), "JPEG")
    with serving(tmp_path, {}) as client:
        for _ in range(2):
            assert client.post("/learn", files={"x": photo}, data={"y": "cat"}).is_success
        assert learned(client) == 2
        assert len(list(client.journal.replay({}))[1].packed()) < 224 * 224 * 3 + 100


def test_a_refused_request_names_its_cause_and_leaves_no_trace(tmp_path):
    good = RECORDS[1]
    huge = base64.b64encode(encoded(np.zeros((4100, 4100), np.uint8))).decode()
    refusals = [
        (422, "not JSON", b"{"),
        (422, "not JSON", b"[" * 100_000),
        (422, "a record is an object", [good, 5]),
        (422, "record 1: the record has no y", [good, {"x": {"a": 1}}]),
        (422, "unknown field 'label'", {"x": {}, "label": 1, "id": 1}),
        (422, "a label must be", {"x": {}, "y": 0.5}),
        (422, "at most 256 bytes", {"x": {}, "y": "a" * 300}),
        (422, "infinite", {"x": {"a": float("inf")}, "y": "low"}),
        (422, "not vectors", [good, {"x": [1], "y": "new"}]),
        (422, "a nested x is an image", {"x": [[0.5, 1]], "y": "low"}),
        (422, "none of: PNG", {"image": "AAAA", "y": "low"}),
        (422, "confused", [{"x": {}, "y": 1}, {"x": {}, "y": "1"}]),
        (422, "too small for 9", [{"x": {}, "y": f"{n:250}"} for n in range(900)]),
        (413, "950 classes", [{"x": {}, "y": n} for n in range(1000)]),
        (413, "1,000 records", [good] * 1001),
        (413, "65,536 features", {"x": [0] * 70_000, "y": "low"}),
        (413, "pixels", {"image": huge, "y": "low"}),
        (413, "16 MiB", b" " * (bodies.MAX_BODY_NBYTES + 1)),
    ]
    with serving(tmp_path, max_classes=950) as client:
        client.post("/learn", json=RECORDS[0])
        for status, cause, body in refusals:
            content = body if isinstance(body, bytes) else json.dumps(body)
            answer = client.post("/learn", content=content)
            assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), cause
        unannounced = iter([b" " * 2**20] * 17)
        assert client.post("/learn", content=unannounced).status_code == 413
        assert client.post("/predict", json={"x": [1]}).status_code == 422
        assert client.post("/learn", json=RECORDS).json()["accepted"] == 89
    assert state_of(client.runner.learner) == state_of(unbroken(STREAM))


def test_a_full_queue_gives_429(tmp_path):
    with serving(tmp_path, queue_size=4) as client:
        client.post("/learn", json=RECORDS[:20])
        client.runner.flush()
        with client.runner._writer.lock:
            answers = [client.post("/learn", json=record) for record in RECORDS[20:26]]
        assert [answer.status_code for answer in answers] == [200] * 4 + [429] * 2
        assert answers[-1].headers["Retry-After"] == "1"
        assert learned(client) == 24
        assert client.post("/learn", json=RECORDS[24]).is_success


def test_a_refused_request_is_freed_without_the_cycle_collector(tmp_path, monkeypatch, request):
    held = []

    def refuse(intake, records):
        held.append(weakref.ref(records[0].x))
        raise ValueError("refused")

    monkeypatch.setattr("streamcl.server.intake.Intake.accept", refuse)
    with serving(tmp_path) as client:
        request.addfinalizer(gc.enable)
        gc.disable()
        for _ in range(3):
            assert client.post("/learn", json={"x": [1, 2], "y": "a"}).status_code == 422
        assert held[0]() is None


def test_a_full_disk_is_no_acknowledgement(tmp_path):
    with serving(tmp_path) as client:
        client.journal._db.execute("PRAGMA max_page_count = 1")
        answer = client.post("/learn", json=RECORDS)
        assert (answer.status_code, "disk is full" in answer.text) == (507, True)
        assert (learned(client), client.runner.learner.plan) == (0, streamcl.create().plan)
        client.journal._db.execute("PRAGMA max_page_count = 100000")
        assert client.post("/learn", json=RECORDS).json()["accepted"] == learned(client) == 90


def test_a_checkpoint_trims_the_journal_and_old_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "REMEMBERED_RECORDS", 10)
    with serving(tmp_path, checkpoint_seconds=0.05) as client:
        client.post("/learn", json=RECORDS)
        until(lambda: client.journal.fact("trimmed") == 90)
        counts = "SELECT (SELECT count(*) FROM records), count(*) FROM ids"
        assert client.journal._db.execute(counts).fetchone() == (0, 20)
    with (
        pytest.raises(ValueError, match="has --memory 256KiB"),
        serving(tmp_path, {"memory": "1MB"}),
    ):
        pass
    (tmp_path / "checkpoint.safetensors").unlink()
    with (
        pytest.raises(streamcl.CheckpointError, match="has lost its checkpoint"),
        serving(tmp_path),
    ):
        pass


def test_a_token_guards_all_but_health(tmp_path):
    with serving(tmp_path, token="sesame") as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            for route in ("/learn", "/predict"):
                assert client.post(route, json=RECORDS[0], headers=headers).status_code == 401
            for route in ("/status", "/metrics", "/classes", "/snapshots", "/history"):
                assert client.get(route, headers=headers).status_code == 401
        assert client.get("/healthz").is_success
        assert client.get("/status", headers={"Authorization": "Bearer sesame"}).is_success
    with serving(tmp_path) as client:
        foreign = {"Origin": "https://example.org"}
        assert client.post("/learn", json=RECORDS[0], headers=foreign).status_code == 403
        rebound = {"Host": "example.org", "User-Agent": "Mozilla/5.0"}
        assert client.get("/history", headers=rebound).status_code == 403


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--host 0.0.0.0", "needs a bearer token"),
        ("--snapshot-space lots", "lots"),
        ("--method al-sra", "Did you mean 'al-sar'"),
    ],
)
def test_it_refuses_to_start(options, cause, tmp_path):
    outcome = CliRunner().invoke(main, f"serve --state {tmp_path} --port 0 {options}")
    assert (outcome.exit_code, cause in outcome.output) == (1, True)


def test_a_version_1_folder_opens_whole(tmp_path):
    """Its checkpoint has 30 samples and one that waits, and its journal 30 more."""
    shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / "state-v1", tmp_path, dirs_exist_ok=True
    )
    with serving(tmp_path, {}) as client:
        assert learned(client) == 60
        answer = client.post("/learn", json=[*RECORDS[:60], {"y": "late", "id": "waiting"}]).json()
        assert (answer["accepted"], learned(client)) == (1, 61)
        assert client.runner.learner.classes[-1] == "late"


def test_a_version_2_folder_opens_whole(tmp_path):
    """It has 60 samples with keys, and a renaming."""
    shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / "state-v2", tmp_path, dirs_exist_ok=True
    )
    with serving(tmp_path, {}) as client:
        assert (learned(client), set(client.runner.learner.classes)) == (60, {"small", "high"})
        assert client.post("/forget", json={"keys": [5]}).json() == {"samples": 1}


@contextmanager
def real_server(state, options=""):
    command = f"-m streamcl serve --port 0 --device cpu {options}".split()
    with started(sys.executable, *command, "--state", state, stderr=subprocess.PIPE) as process:
        url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in process.stderr)))
        with httpx.Client(base_url=url[0], timeout=60) as client:
            yield process, client


@needs("curl")
@pytest.mark.slow
def test_kill_9_loses_nothing_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with real_server(tmp_path, "--flops-per-sample 100k --memory 256KiB") as (_, client):
        assert client.post("/learn", json=RECORDS[:60]).is_success
        with pytest.raises(OSError, match="another runner or server"), serving(tmp_path):
            pass
    with real_server(tmp_path) as (process, client):
        assert client.get("/status").json()["samples"] == 60
        assert client.post("/learn", json=RECORDS[50:]).json()["duplicates"] == 10
        until(lambda: client.get("/status").json()["samples"] == 90)
        answer = client.post("/predict", json={"x": STREAM[0][0]}).json()
        assert answer["probabilities"] == unbroken(STREAM).predict_proba_one(STREAM[0][0])
        example = Path(__file__).parents[2] / "examples" / "curl.sh"
        subprocess.run(["sh", example, str(client.base_url)], check=True)
        process.terminate()
        assert process.wait(60) == 0
    assert streamcl.load(tmp_path / "checkpoint.safetensors").usage.samples == 93


def test_a_forgotten_sample_is_in_no_file_after_the_next_checkpoint(tmp_path):
    secret = {"x": {"tiny": 0.000123456789, "kind": "a-secret"}, "y": "low", "key": "ticket-81"}
    marks = b"a-secret", b"ticket-81", b"0.000123456789", np.float64(0.000123456789).tobytes()

    def holders():
        try:
            return files_holding(tmp_path, *marks)
        except FileNotFoundError:  # A checkpoint is being written.
            return holders()

    with serving(tmp_path, checkpoint_seconds=0.05) as client:
        client.post("/learn", json=[secret, *RECORDS, secret, secret | {"y": None, "id": "waits"}])
        client.post("/snapshots", json={})
        client.runner.submit(secret["x"] | {"bad": 1j}, "low", key="ticket-81")
        client.runner.flush()
        until(lambda: holders() >= {"checkpoint.safetensors", "dead-letters.jsonl"})
        assert client.post("/forget", json={"keys": ["ticket-81"]}).json() == {"samples": 2}
        until(lambda: not holders(), 20)


def test_corrections_are_journalled_and_need_the_token(tmp_path):
    state, crashed = tmp_path / "state", tmp_path / "crashed"
    with serving(state, token="key", checkpoint_seconds=3600) as client:
        for route in ("/relabel", "/forget", "/rename", "/neighbours", "/snapshots", "/rollback"):
            assert client.post(route, json={}).status_code == 401
        client.headers["authorization"] = "Bearer key"
        client.post("/learn", json=[record | {"key": record["id"]} for record in RECORDS])
        assert client.post("/relabel", json={"key": 5, "label": "odd"}).json() == {"samples": 1}
        assert client.post("/rename", json={"old": "low", "new": "small"}).json() == {}
        for route, body in (("/rename", {"old": "low", "new": "x"}), ("/forget", {"key": 1})):
            assert client.post(route, json=body).status_code == 422
        (nearest,) = client.post("/neighbours?count=1", json={"x": STREAM[5][0]}).json()
        assert nearest == {"key": 5, "label": "odd", "similarity": 1}
        far = {"x": {"tiny": 1, "huge": 0}}
        assert client.post("/predict?reject=0.1", json=far).json()["label"] is None
        shutil.copytree(state, crashed)
        expected = state_of(client.runner.learner)
    with serving(crashed) as client:
        assert state_of(client.runner.learner) == expected


@pytest.mark.parametrize("damage", ["a flipped bit in the log", "a damaged row"])
def test_a_damaged_journal_is_found_and_there_is_a_way_on(damage, tmp_path):
    state, crashed = tmp_path / "state", tmp_path / "crashed"
    with serving(state, checkpoint_seconds=3600) as client:
        for start in range(0, 90, 10):
            client.post("/learn", json=RECORDS[start : start + 10])
        if damage == "a damaged row":
            with client.journal._transaction() as db:
                db.execute("UPDATE records SET packed = x'00' WHERE number = 7")
        shutil.copytree(state, crashed)
    if damage != "a damaged row":
        data = bytearray((log := crashed / "journal.sqlite-wal").read_bytes())
        data[len(data) * 2 // 3] ^= 1
        log.write_bytes(data)
    cause = r"journal.sqlite has (a damaged record 7|lost \d0 records, \d1 to 90).*--skip-damaged"
    with pytest.raises(streamcl.CheckpointError, match=cause), serving(crashed):
        pass
    with opened(crashed, SMALL, "cpu", 1000, {}, skip_damaged=True) as (runner, intake):
        assert runner.status()["samples"] == 90 - len(intake.journal.skipped) < 90
    with serving(crashed) as client:
        client.post("/learn", json=RECORDS)
        assert learned(client) == 90


def test_a_learner_that_diverges_fails_its_health_check_and_answers_no_nan(tmp_path):
    with serving_until_it_fails(tmp_path) as client:
        client.post("/learn", json=RECORDS)
        until(lambda: client.get("/healthz").status_code == 503)
        answer = client.post("/predict", json={"x": STREAM[0][0]})
        assert answer.status_code == 503
        assert "not finite" in answer.json()["detail"]


@contextmanager
def serving_until_it_fails(state):
    options = {"method": "er", "method_settings": {"learning_rate": 1e30}}
    with pytest.raises(RuntimeError, match="not finite"), serving(state, options) as client:
        yield client


def test_an_id_is_the_default_key_and_is_erased_too(tmp_path):
    with serving(tmp_path) as client:
        client.post("/learn", json=[*RECORDS, RECORDS[0] | {"id": "order-4417"}])
        client.post("/predict", json={"x": STREAM[0][0], "id": "both", "key": "own"})
        client.post("/learn", json={"y": "low", "id": "both"})
        counts = [
            client.post("/forget", json={"keys": [key]}).json()
            for key in ("order-4417", 7, "both", "own")
        ]
        assert [count["samples"] for count in counts] == [1, 1, 0, 1]
        assert client.post("/learn", json=RECORDS[0] | {"id": "order-4417"}).json()["duplicates"]
    assert not files_holding(tmp_path, b"order-4417")


def test_a_label_that_came_to_nothing_takes_no_room(tmp_path):
    with serving(tmp_path, max_classes=2, max_pending=1) as client:
        client.post("/learn", json={"x": [1], "y": "a"})
        assert client.post("/relabel", json={"key": 9, "label": "b"}).json() == {"samples": 0}
        assert client.post("/rename", json={"old": "z", "new": "c"}).status_code == 422
        for record in ({"y": "d", "id": 1}, {"y": "a", "id": 2}, {"x": [1], "y": 5}):
            assert client.post("/learn", json=record).is_success
            client.runner.flush()
        assert client.post("/learn", json={"x": [1], "y": "e"}).status_code == 413
        assert client.post("/forget", json={"label": 5}).is_success
        assert client.post("/learn", json={"x": [1], "y": "5"}).is_success


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("/predict?rejct=0.05", "'rejct'. Did you mean 'reject'"),
        ("/predict?reject=0.1&reject=0.2", "twice"),
        ("/neighbours?reject=0.1", "'reject'"),
        ("/learn?y=1", "'y'"),
    ],
)
def test_an_unknown_parameter_is_named(route, cause, tmp_path):
    with serving(tmp_path) as client:
        answer = client.post(route, json={"x": [1]})
    assert (answer.status_code, cause in answer.json()["detail"]) == (422, True)


def test_a_rollback_frees_the_ids_that_it_undid_and_its_undoing_takes_them_again(tmp_path):
    def accepted():
        return client.post("/learn", json=RECORDS[20:60]).json()["accepted"]

    with serving(tmp_path) as client:
        client.post("/learn", json=RECORDS[:30])
        name = client.post("/snapshots", json={}).json()["snapshot"]
        assert accepted() == 30
        assert client.post("/rollback", json={"snapshot": "../checkpoint"}).status_code == 404
        undo = client.post("/rollback", json={"snapshot": name}).json()["undo"]
        client.post("/rollback", json={"snapshot": undo})
        assert (accepted(), learned(client)) == (0, 60)
        client.post("/rollback", json={"snapshot": name})
    with serving(tmp_path) as client:
        assert [one["samples"] for one in client.get("/snapshots").json()] == [30, 60, 30, 60]
        assert (accepted(), accepted(), learned(client)) == (30, 0, 60)
        assert state_of(client.runner.learner) == state_of(unbroken(STREAM[:60]))


def test_a_replica_follows_checkpoints_erasures_and_rollbacks_and_refuses_writes(tmp_path):
    def ask(someone, route="/predict"):
        replica.refresh()
        return someone.post(route, json={"x": STREAM[3][0]}).json()

    with serving(tmp_path) as owner:
        replica = Replica(tmp_path, "cpu", "r")
        copy = TestClient(make_app(replica, None))
        assert ask(copy)["label"] is None
        owner.post("/learn", json=RECORDS[:40])
        name, before = owner.post("/snapshots").json()["snapshot"], ask(owner)
        assert (ask(copy), ask(copy, "/neighbours")[0]["key"]) == (before, 3)
        owner.post("/learn", json=RECORDS)
        owner.post("/forget", json={"keys": [3]})
        assert ask(copy, "/neighbours") == ask(owner, "/neighbours")
        assert ask(copy, "/neighbours")[0]["key"] != 3
        owner.post("/rollback", json={"snapshot": name})
        assert (ask(copy), copy.get("/classes").json()) == (
            ask(owner),
            owner.get("/classes").json(),
        )
    for route in (
        "/learn",
        "/forget",
        "/relabel",
        "/rename",
        "/snapshots",
        "/rollback",
        "/predict",
    ):
        assert copy.post(route, json={"x": STREAM[0][0], "id": 1}).status_code == 405

    whole, answer = (path := tmp_path / "checkpoint.safetensors").read_bytes(), ask(copy)
    replica.thread.start()
    (tmp_path / "half").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "half").replace(path)
    assert "corrupt" in until(lambda: copy.get("/status").json()["problem"])
    assert copy.post("/predict", json={"x": STREAM[3][0]}).json() == answer
    (tmp_path / "whole").write_bytes(whole)
    for name in ("whole", "current"):
        os.utime(tmp_path / name, (time.time() - 900,) * 2)
    (tmp_path / "whole").replace(path)
    until(lambda: 900 < copy.get("/status").json()["staleness"] < 1100)
    assert "streamcl_staleness_seconds{" in copy.get("/metrics").text
    assert copy.get("/status").json()["problem"] is None
    replica.stopped.set()


@pytest.mark.parametrize("forget", [{"keys": [15]}, {"keys": ["own"]}, {"label": "rare"}])
def test_a_retry_after_a_rollback_does_not_bring_back_what_was_forgotten(forget, tmp_path):
    odd = {"y": "rare"} | ({"key": "own"} if forget == {"keys": ["own"]} else {})
    batch = [record | (odd if record["id"] == 15 else {}) for record in RECORDS[10:20]]
    with serving(tmp_path) as client:
        client.post("/learn", json=RECORDS[:10])
        name = client.runner.snapshot()
        client.post("/learn", json=batch)
        assert client.post("/forget", json=forget).json() == {"samples": 1}
        client.post("/rollback", json={"snapshot": name})
    with serving(tmp_path) as client:
        assert client.post("/learn", json=batch).json() == {"accepted": 9, "duplicates": 1}
        assert client.post("/learn", json=batch[5] | {"id": "new"}).json()["accepted"] == 1


def test_a_number_is_corrected_by_relabel(tmp_path):
    with serving(tmp_path, SMALL | {"target": "number"}) as client:
        client.post("/learn", json=[record | {"y": 1.5} for record in RECORDS[:9]])
        assert client.post("/relabel", json={"key": 3, "label": 2.25}).json() == {"samples": 1}
        assert client.post("/relabel", json={"key": 3, "label": "a"}).status_code == 422
        assert client.runner.neighbours(RECORDS[3]["x"], 1)[0].label == 2.25


def test_phones_photographs_are_reduced_and_a_file_that_only_unpacks_huge_is_refused(tmp_path):
    (exif := Image.Exif())[274] = 6  # It was held upright.
    photograph = Image.fromarray(samples(1, side=200)[0][0]).resize((6000, 4000))
    photograph.save(file := io.BytesIO(), "JPEG", quality=30, exif=exif)
    reduced = decode_image(file.getvalue())
    assert reduced.shape == (1500, 1000, 3)
    np.testing.assert_allclose(reduced.mean((0, 1)), np.mean(photograph, (0, 1)), atol=3)
    with serving(tmp_path, {"image_size": 8}) as client:
        form = [("image", file.getvalue())] * 3
        assert client.post("/learn", files=form, data={"y": ["a"] * 3}).json()["accepted"] == 3
        bomb = encoded(np.zeros((4000, 6000), np.uint8))
        assert client.post("/predict", files=[("image", bomb)]).status_code == 413
