import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from fastapi.testclient import TestClient
from helpers import feed, state_of
from tiny_models import texts

import streamcl
from streamcl.server.app import make_app
from streamcl.server.opening import opened

FIELDS = ["Title", "body"]
pytestmark = pytest.mark.usefixtures("tiny_defaults")


def tickets(count, seed=0):
    """The label needs the body's topic and the price, in a way that no sum of the two gives."""
    rng, rows = np.random.default_rng(seed), []
    for number, (body, topic) in enumerate(texts(count, rng)):
        price, title = float(rng.choice([10, 90]) + rng.normal()), ["the", None, " "][number % 3]
        x = {"Title": title, "body": body, "price": price, "at": 1.7e9 + rng.integers(99), "k": "z"}
        rows.append((x, "yes" if (topic == "colour") == (price > 50) else "no"))
    return rows


def made(**options):
    return streamcl.create(text_fields=FIELDS, max_tokens=8, device="cpu", **options)


def test_a_text_and_a_price_are_learned_together_from_a_frame(precision):
    (xs, ys), learner = zip(*tickets(400), strict=True), made()
    learner.learn_many(pandas.DataFrame(xs[:300]), ys[:300])
    assert np.mean(np.array(learner.predict_many(xs[300:])) == ys[300:]) > 0.9
    assert learner.predict_one({}) in ("yes", "no")
    assert learner.usage.stored_samples == 300


def test_it_resumes_exactly_and_predicting_changes_nothing():
    stream, asked = tickets(60), made()
    for number, (x, y) in enumerate(stream):
        asked = copy.deepcopy(asked) if number in (0, 1, 37) else asked
        asked.predict_one(x), asked.learn_one(x, y)
    assert state_of(asked) == state_of(feed(made(), stream))


def test_each_text_is_billed_at_its_own_length():
    def forward(x):
        return feed(made(), [(x, 1)]).usage.flops_by_item["forward"]

    short, long = forward({"body": "red cat"}), forward({"body": "red cat one two"})
    assert forward({"price": 3}) == 0 < short < long
    assert forward({"Title": "red cat", "body": "red cat one two"}) == short + long


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="list of names"):
        streamcl.create(text_fields="body")
    for options in ({"method": "er"}, {"backbone": "mlp:8"}, {"target": "text"}):
        with pytest.raises(ValueError, match="text_fields needs"):
            made(**options)
    with pytest.raises(TypeError, match="texts in Title, body"):
        made().learn_one("red", "yes")
    with pytest.warns(UserWarning, match="a text in Title; check the spelling"):
        feed(made(), [({"title": "the", "body": "red"}, "yes")] * 100)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_gives_what_the_dicts_do(suffix, tmp_path):
    stream, path = tickets(120), tmp_path / f"tickets.{suffix}"
    frame = pandas.DataFrame([x | {"label": y} for x, y in stream])
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    options = {"text_fields": FIELDS, "max_tokens": 8, "horizon": 1, "device": "cpu"}
    found, wanted = (streamcl.evaluate(data, **options) for data in (path, stream))
    assert found["flops_by_item"]["forward"] == wanted["flops_by_item"]["forward"]
    assert found["prequential"] == pytest.approx(wanted["prequential"], abs=0.02)
    with pytest.raises(ValueError, match="no column 'bdy'"):
        streamcl.evaluate(path, text_fields="bdy")


def test_the_server_takes_records_and_says_which_are_worth_a_label(tmp_path):
    stream = tickets(260)
    with opened(tmp_path, {"text_fields": "Title,body"}, "cpu", 9, {}) as (runner, intake):
        client = TestClient(make_app(intake, None))
        assert client.post("/learn", json=[{"x": x, "y": y} for x, y in stream[:200]]).is_success
        runner.flush()
        answers = client.post("/predict?wants_label=0.25", json=[{"x": x} for x, _ in stream[200:]])
    pairs = list(zip(answers.json(), stream[200:], strict=True))
    assert np.mean([answer["label"] == y for answer, (_, y) in pairs]) > 0.85
    assert 8 <= sum(answer["wants_label"] for answer, _ in pairs) <= 22


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["records", "texts", "words", "vectors"])
def test_an_export_answers_the_same(kind, tmp_path):
    pick = {"records": dict, "vectors": lambda x: [x["price"], x["at"]]}.get(
        kind, lambda x: x["body"]
    )
    options = {
        "records": {"text_fields": FIELDS},
        "words": {"backbone": "auto"},
        "vectors": {"method": "kernel"},
    }.get(kind, {})
    stream = [(pick(x), [y] + ["dear"] * (x["price"] > 50)) for x, y in tickets(126)]
    learner = streamcl.create(target="labels", settings={"precision": "fp32"}, **options)
    feed(learner, stream[:120]).export(tmp_path / "out")
    script, xs = (
        Path(__file__).parents[2] / "examples/onnx_predict.py",
        [x for x, _ in stream[120:]],
    )
    xs += ["red 🚀"] * (kind == "texts")
    lines = "\n".join(map(json.dumps, xs))
    printed = subprocess.check_output(
        [sys.executable, script, tmp_path / "out"], input=lines.encode()
    )
    wanted = [list(shares.values()) for shares in learner.predict_proba_many(xs)]
    assert np.array(list(map(json.loads, printed.splitlines()))) == pytest.approx(
        np.array(wanted), abs=5e-3
    )
    assert json.loads((tmp_path / "out/labels.json").read_text()) == learner.classes
