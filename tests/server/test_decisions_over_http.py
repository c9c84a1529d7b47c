"""Weights, thresholds, intervals, explanations and default labels, over HTTP."""

import shutil

import pytest
from helpers import events, state_of, until
from test_server import SMALL, learned, serving, small_learner

STREAM = events(400)


def test_a_decision_is_served_as_the_learner_gives_it(tmp_path):
    records = [
        {"x": x, "y": int(y == "high"), "weight": 1 + n % 2} for n, (x, y) in enumerate(STREAM)
    ]
    bare, x = small_learner(), STREAM[0][0]
    for record in records:
        bare.learn_one(**record)
    with serving(tmp_path / "a") as client:
        assert client.post("/predict?explain=true", json={"x": x}).json()["explanation"] == {}
        assert client.get("/threshold?label=1&recall=0.9").json() == {"threshold": None}
        client.post("/learn", json=records)
        assert learned(client) == 400
        shutil.copytree(tmp_path / "a", tmp_path / "killed")
        answer = client.post("/predict?explain=true", json=[{"x": x}]).json()[0]
        assert list(answer["explanation"].items()) == list(bare.explain(x).items())
        assert client.get("/importances").json() == bare.importances()
        found = client.get("/threshold?label=1&precision=0.8").json()
        assert found == {"threshold": bare.threshold(1, precision=0.8)}
        assert client.runner.explain(x, label=1) == bare.explain(x, label=1)
        for refused, cause in (
            (client.post("/learn", json=records[0] | {"weight": -1}), "weight"),
            (client.post("/predict?coverage=0.9", json={"x": x}), "no intervals"),
            (client.get("/threshold?label=7&recall=0.9"), "no class"),
        ):
            assert (refused.status_code, cause in refused.text) == (422, True)
    with serving(tmp_path / "killed") as client:
        assert state_of(client.runner.learner) == state_of(bare)


def test_an_interval_is_served_with_null_for_an_infinite_end(tmp_path):
    records, asked = [{"x": x, "y": 1e4 * x["tiny"]} for x, _ in STREAM], {"x": STREAM[0][0]}
    with serving(tmp_path, SMALL | {"target": "number"}) as client:
        found = []
        for some in ([], records[:2], records[2:]):
            client.post("/learn", json=some), learned(client)
            found.append(client.post("/predict?coverage=0.8", json=asked).json()["interval"])
        assert found == [None, [None, None], [*client.runner.predict_interval_one(asked["x"], 0.8)]]
        assert sum(found[2]) / 2 == pytest.approx(records[0]["y"], abs=0.3)


def test_a_label_that_comes_after_the_default_is_no_duplicate(tmp_path):
    with serving(tmp_path, {}, default_label=0, default_after=0.05) as client:
        client.post("/predict", json=[{"x": x, "id": n} for n, (x, _) in enumerate(STREAM[:300])])
        until(lambda: learned(client) == 300)
        late = [client.post("/learn", json={"id": 4, "y": 1}).json()["accepted"] for _ in "ab"]
        assert (late, learned(client)) == ([1, 0], 300)
        assert {row["label"]: row["stored"] for row in client.get("/classes").json()} == {
            0: 299,
            1: 1,
        }
