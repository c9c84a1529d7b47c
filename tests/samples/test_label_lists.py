import copy
import json

import numpy as np
import pandas
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from helpers import feed, state_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import streamcl
from streamcl.command.cli import main
from streamcl.data.columns import cell_labels
from streamcl.experiment.evaluation.label_lists import f1_scores
from streamcl.rules.threshold import FIRST_LOGIT, MAX_LABELS
from streamcl.samples.threshold import Threshold, sigmoid
from streamcl.server.app import make_app
from streamcl.server.opening import opened

TAGS = ["red", "green", "blue"]
FORMS = {
    "vector": lambda on, rng: (4 * on + rng.normal(size=3) / 2).tolist(),
    "dict": lambda on, rng: dict(zip("abc", np.where(on, "y", "n").tolist(), strict=True)),
    "image": lambda on, rng: (160 * on + rng.integers(60, size=(8, 8, 3))).astype(np.uint8),
    "text": lambda on, rng: " ".join(["the", *np.array(["cat", "one", "fox"])[on]]),
}


def tagged(count, form="vector", seed=0):
    """The third tag comes only in the second half."""
    rng = np.random.default_rng(seed)
    flags = rng.random((count, 3)) < 0.4
    flags[: count // 2, 2] = False
    return [(FORMS[form](on, rng), np.array(TAGS)[on].tolist()) for on in flags]


def made(method="default", **options):
    return streamcl.create(method, target="labels", device="cpu", **options)


def f1(learner, test):
    return f1_scores(learner.predict_many(x for x, _ in test), [set(y) for _, y in test])[0]


def keyed(method):
    (xs, ys), learner = zip(*tagged(300), strict=True), made(method)
    learner.learn_many(xs, ys, keys=range(300))
    return learner, xs, ys


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_input_is_learned_and_resumes_exactly(form, tiny_defaults):
    stream, learner = tagged(300, form), made()
    assert learner.predict_one(stream[0][0]) == []
    twin = copy.deepcopy(feed(learner, stream[:290]))
    assert state_of(feed(learner, stream[290:])) == state_of(feed(twin, stream[290:]))
    assert sorted(learner.classes) == sorted(TAGS)
    test = tagged(200, form, seed=1)
    assert f1(learner, test) > 0.9
    for x, _ in test[-10:]:
        shares, answer = learner.predict_proba_one(x), learner.predict_one(x)
        assert answer == sorted(shares, key=shares.get, reverse=True)[: len(answer)]


def test_lists_that_are_all_empty_so_far_give_an_empty_answer():
    for method in ("default", "kernel"):
        learner = feed(made(method), [([1.0, n], []) for n in range(30)])
        assert (learner.predict_one([1, 2]), learner.predict_proba_one([1, 2])) == ([], {})
        assert learner.wants_label([1, 2], 1)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ("red", "must be a list"),
        ([0, 1, 0], "row of flags"),
        ([""], "empty"),
        (range(65), "most 64"),
    ],
)
def test_a_bad_list_is_refused_by_name(y, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        made().learn_one([1.0], y)


def test_any_collection_of_the_same_labels_learns_the_same():
    forms = ["b", "a", "b"], {"a", "b"}, np.array(["a", "b"]), {"b": True, "c": False, "a": True}
    assert len({state_of(feed(made(), [([1.0], y)])) for y in forms}) == 1


def test_the_threshold_and_the_calibration_are_those_of_a_search():
    rng, tuned = np.random.default_rng(0), Threshold()
    logits = rng.normal(-2, 2, (4000, 8))
    applies = rng.random(logits.shape) < sigmoid(logits / 2 - 1.5)
    outputs, lists = np.pad(logits - FIRST_LOGIT, [(0, 0), (1, 0)]), np.full((4000, MAX_LABELS), -1)
    lists[:, :8] = np.where(applies, np.arange(1, 9), -1)
    for rows in np.split(np.arange(4000), 100):
        tuned.observe(outputs[rows], lists[rows], np.ones(len(lists[rows]))), tuned.settle()
    scores = [f1_score(applies, logits >= t, average="micro") for t in (tuned.edge, *range(-5, 4))]
    assert scores[0] > max(scores) - 0.01
    assert tuned.line == pytest.approx([0.5, -1.5], abs=0.12)


@pytest.mark.parametrize("method", ["default", "kernel"])
def test_corrections_change_the_lists_and_keep_the_samples(method):
    learner, xs, ys = keyed(method)

    def stored():
        return {one.key: set(one.label) for one in learner.neighbours(xs[0], 300)}

    wanted = dict(enumerate(map(set, ys)))
    assert (learner.relabel(3, ["new", "red"]), learner.relabel(4, [])) == (1, 1)
    wanted |= {3: {"new", "red"}, 4: set()}
    assert learner.forget(label="red") == sum("red" in labels for labels in wanted.values())
    learner.rename("green", "blue")
    assert learner.forget(keys=[299]) == 1
    merged = {k: {y.replace("green", "blue") for y in v - {"red"}} for k, v in wanted.items()}
    assert stored() == {key: merged[key] for key in range(299)}
    assert sorted(learner.classes) == ["blue", "new"]
    assert learner.predict_many([[4, 0, 0], [0, 4, 4]]) == [[], ["blue"]]
    with pytest.raises(TypeError, match="must be a list"):
        learner.relabel(3, "blue")
    with pytest.raises(ValueError, match="must not be empty"):
        learner.forget(label="")


def test_a_refit_knows_the_lists():
    assert f1(keyed("default")[0].refit(), tagged(100, seed=1)) > 0.9


@given(st.lists(st.tuples(*[st.sets(st.integers(0, 3))] * 2), min_size=1, max_size=8))
def test_micro_f1_is_scikit_learns(pairs):
    answers, truths = zip(*pairs, strict=True)
    hot = [[[n in labels for n in range(4)] for labels in lists] for lists in (truths, answers)]
    wanted = f1_score(*hot, average="micro", zero_division=0)
    assert f1_scores(list(map(list, answers)), truths)[0] == pytest.approx(wanted)


def test_a_cell_may_list_labels_as_people_write_them():
    cells = [
        "a b;c",
        " c | a b ",
        "a b, c",
        '["a b","c"]',
        "['a b', 'c']",
        "['a b' 'c']",
        ["c", "a b"],
    ]
    assert {cell_labels(cell, "here") for cell in cells} == {("a b", "c")}
    assert {cell_labels(cell, "here") for cell in ("", "[]", None, [])} == {()}
    with pytest.raises(ValueError, match="here has no list"):
        cell_labels("[a, b", "here")


@pytest.mark.parametrize(("suffix", "more"), [("csv", []), ("parquet", ["--horizon=2"])])
def test_a_run_and_its_report_give_f1(suffix, more, tmp_path):
    frame = pandas.DataFrame(
        [{"a": x[0], "b": x[1], "c": x[2], "labels": y} for x, y in tagged(300)]
    )
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"tags.{suffix}", index=False)
    options = ["run", f"--data={path}", "--target=labels", f"--out={tmp_path}/runs/a", *more]
    assert "F1" in (ran := CliRunner().invoke(main, options, catch_exceptions=False)).output, (
        ran.output
    )
    result = json.loads((tmp_path / "runs/a/result.json").read_text())
    scores = [result["a_last"]] if more else [result["micro_f1"], result["macro_f1"]]
    assert min(scores) > 0.85
    CliRunner().invoke(main, ["report", f"{tmp_path}/runs"], catch_exceptions=False)
    assert ("Mean F1" if more else "Macro-F1") in next(tmp_path.rglob("*.html")).read_text()


def test_the_server_takes_lists_late_labels_and_corrections(tmp_path):
    with opened(tmp_path, {"target": "labels"}, "cpu", 9, {}) as (_, intake):
        post = TestClient(make_app(intake, None)).post
        assert post("/predict", json={"x": [0, 0, 0], "id": "late"}).json()["label"] == []
        assert post("/learn", json=[{"x": x, "y": y, "key": 1} for x, y in tagged(200)]).is_success
        assert post("/learn", json={"id": "late", "y": []}).is_success
        assert post("/learn", json={"id": "early", "y": ["red", "blue"]}).is_success
        assert post("/learn", json={"x": [0, 0, 0], "y": "red"}).status_code == 422
        assert post("/rename", json={"old": "red", "new": "pink"}).is_success
        assert post("/predict", json={"x": [4, 0, 0]}).json()["label"] == ["pink"]
    with opened(tmp_path, {}, "cpu", 9, {}) as (_, intake):
        post = TestClient(make_app(intake, None)).post
        assert post("/learn", json={"id": "early", "x": [9, 0, 9]}).is_success
        assert post("/relabel", json={"key": 1, "label": ["a", "b"]}).json() == {"samples": 200}
        assert set(post("/neighbours", json={"x": [9, 0, 9]}).json()[0]["label"]) == {
            "pink",
            "blue",
        }
