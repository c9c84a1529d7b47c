"""Named learners and candidates, over HTTP."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient
from helpers import events, files_holding, until
from test_server import RECORDS, SMALL, STREAM, unbroken

from streamcl.server.app import make_app
from streamcl.server.opening import opened, tenants_of
from streamcl.server.replica import Replica
from streamcl.server.served import Followed, Owned

X = {"x": STREAM[0][0]}


@contextmanager
def serving(state, options=SMALL, token=None, max_open=2, max_learners=9, **running):
    with (
        opened(state, options, "cpu", 1000, running) as (_, intake),
        closing(tenants_of(intake, "cpu", running, max_open, max_learners)) as tenants,
        TestClient(make_app(intake, token, Owned(tenants))) as client,
    ):
        client.tenants = tenants
        yield client


def at(name, route=None):
    return "/".join(["/learners", quote(name, safe="").replace(".", "%2E"), *filter(None, [route])])


def counts(client):
    until(lambda: not any(row.get("queued") for row in client.get("/learners").json()))
    return {row["name"]: row["samples"] for row in client.get("/learners").json()}


def test_each_name_has_its_own_ids_and_outlasts_a_kill(tmp_path):
    names = ["a", "A", "a/candidate", "..", "../../up", "%2F ?#é"]
    with serving(tmp_path / "one" / "state") as client:
        for number, name in enumerate(names):
            accepted = client.post(at(name, "learn"), json=RECORDS[: 30 + number]).json()[
                "accepted"
            ]
            assert accepted == 30 + number
        assert client.post(at("a", "learn"), json=RECORDS[:31]).json() == {
            "accepted": 1,
            "duplicates": 30,
        }
        wanted = dict(zip(names, (31, 31, 32, 33, 34, 35), strict=True))
        assert (counts(client), client.get("/status").json()["samples"]) == (wanted, 0)
        until(lambda: len(client.tenants.open_names()) == 2)
        shutil.copytree(tmp_path / "one" / "state", tmp_path / "killed")
        assert "streamcl_named_learners 6.0" in (metrics := client.get("/metrics").text)
        assert 'learner="A"' not in metrics
        assert 'samples_total{learner="A"} 31' in client.get(at("A", "metrics")).text
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["state"]
    with serving(tmp_path / "killed", {}) as client:
        assert counts(client) == wanted
        answer = client.post(at("a", "predict"), json=X).json()
        assert answer["probabilities"] == unbroken(STREAM[:31]).predict_proba_one(X["x"])
        assert client.delete(at("a/candidate")).json() == {}
        assert counts(client).keys() == wanted.keys() - {"a/candidate"}
        assert not files_holding(tmp_path / "killed", b"a/candidate")


def test_only_a_record_that_is_taken_makes_a_learner(tmp_path):
    with serving(tmp_path, token="sesame", max_learners=2) as client:
        assert client.post(at("a", "learn"), json=RECORDS[0]).status_code == 401
        assert client.get("/learners").status_code == client.delete(at("a")).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert client.post(at("a", "predict"), json=X).json() == {
            "label": None,
            "probabilities": {},
        }
        assert client.post(at("a", "neighbours"), json=X).json() == []
        for answer, status in (
            (client.get(at("a", "status")), 404),
            (client.post(at("a", "forget"), json={"keys": [1]}), 404),
            (client.delete(at("a")), 404),
            (client.post(at("a", "learn"), json={"x": {"a": 1}, "y": 0.5}), 422),
            (client.post(at("a" * 300, "learn"), json=RECORDS[0]), 422),
            (client.post(at("a", "learn"), json=[]), 200),
        ):
            assert answer.status_code == status
        assert (counts(client), list(tmp_path.glob("learners/*"))) == ({}, [])
        client.post(at("a", "predict"), json=X | {"id": 7})
        client.post(at("b", "learn"), json=RECORDS[0])
        assert client.post(at("c", "learn"), json=RECORDS[0]).status_code == 413
        client.post(at("a", "learn"), json={"id": 7, "y": "late"})
        assert counts(client) == {"a": 1, "b": 1}


def test_one_that_cannot_be_opened_is_a_503_for_its_own_requests_alone(tmp_path):
    with serving(tmp_path) as client:
        for name in "ab":
            client.post(at(name, "learn"), json=RECORDS[:5])
    (client.tenants.homes.path("a") / "checkpoint.safetensors").write_bytes(b"no")
    with serving(tmp_path) as client:
        assert [client.post(at(name, "predict"), json=X).status_code for name in "ab"] == [503, 200]
        assert ["corrupt" in (row["problem"] or "") for row in client.get("/learners").json()] == [
            True,
            False,
        ]


def test_a_replica_follows_all_of_them_and_says_when_its_owner_is_gone(tmp_path):
    def answers(someone):
        return [someone.post(at(name, "predict"), json=X).json() for name in "abc"]

    with serving(tmp_path, checkpoint_seconds=0.05) as owner:
        copy = TestClient(
            make_app(Replica(tmp_path, "cpu", "r"), None, Followed(tmp_path, "cpu", 2))
        )
        for number, name in enumerate("abc"):
            owner.post(at(name, "learn"), json=RECORDS[: 20 + number])
        until(lambda: counts(owner) == counts(copy) and answers(copy) == answers(owner))
        owner.delete(at("c"))
        owner.post(at("c", "learn"), json=X | {"y": "another"})
        owner.delete(at("b"))
        until(lambda: [one["label"] for one in answers(copy)[1:]] == [None, "another"])
        assert (
            copy.post(at("new", "learn"), json=RECORDS[0]).status_code
            == copy.delete(at("a")).status_code
            == 405
        )
        assert copy.get(at("a", "status")).json()["owner_running"] is True
    assert copy.get("/status").json()["owner_running"] is False


@pytest.mark.parametrize("prefix", ["", "/learners/acme"])
def test_a_candidate_is_promoted_under_load_and_the_same_options_start_it_again(prefix, tmp_path):
    records = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(events(400))]
    options = {"flops_per_sample": "100k", "memory": "2MiB"}

    def send(some):
        return {client.post(f"{prefix}/learn", json=one).status_code for one in some}

    with serving(tmp_path, options) as client, ThreadPoolExecutor() as threads:
        client.post(f"{prefix}/learn", json=records[:100])
        assert client.get(f"{prefix}/candidate").status_code == 404
        for wrong in ({"budget": "/etc/own.toml"}, {"backbone": "mlp:0"}, {"method": "er"}):
            assert client.post(f"{prefix}/candidate", json=wrong).status_code == 422
        asked = {"backbone": "mlp:24", "budget": {"updates_per_sample": 1}}
        assert client.post(f"{prefix}/candidate", json=asked).json()["learned"] == 100
        client.post(f"{prefix}/learn", json=records[100:200])
        client.post(f"{prefix}/predict", json={"x": records[0]["x"], "id": "waits"})
        found = until(
            lambda: (one := client.get(f"{prefix}/candidate").json())["samples"] == 100 and one
        )
        assert found["low"] < found["difference"] < found["high"]
        load = threads.submit(send, records[200:])
        undo = client.post(f"{prefix}/candidate/promote", json={}).json()["undo"]
        assert load.result() == {200}
    with serving(tmp_path, options) as client:
        assert (
            client.post(f"{prefix}/learn", json=[*records, {"id": "waits", "y": "low"}]).json()[
                "accepted"
            ]
            == 1
        )
        status = until(lambda: not (one := client.get(f"{prefix}/status").json())["queued"] and one)
        assert (status["samples"], "mlp:24" in status["plan"]) == (401, True)
        client.post(f"{prefix}/rollback", json={"snapshot": undo})
        assert "mlp:24" not in client.get(f"{prefix}/status").json()["plan"]
