"""Runs that score the stream itself, and River's models as rivals."""

import csv
import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import events
from river import evaluate, forest, metrics
from sklearn.metrics import average_precision_score, roc_auc_score

import streamcl
from streamcl.command.cli import main
from streamcl.experiment.config import RunConfig
from streamcl.experiment.result import result_of
from streamcl.experiment.run import Run
from streamcl.learner.checkpoint import read_checkpoint

STREAM = [({"tiny": x["tiny"], "huge": x["huge"]}, y) for x, y in events(150)]
FOREST = "river:forest.ARFClassifier"


@pytest.fixture
def table(tmp_path):
    rows = (f"{x['tiny']!r},{x['huge']!r},{y},{1e4 * x['tiny']!r}" for x, y in STREAM)
    (path := tmp_path / "table.csv").write_text("\n".join(["tiny,huge,label,amount", *rows]))
    return str(path)


def command(*words):
    outcome = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


@pytest.mark.parametrize("horizon", [1, 9])
def test_the_scores_are_those_of_a_plain_loop(horizon):
    learner, chances = streamcl.create(horizon=horizon, seed=1), []
    for place, (x, _) in enumerate(STREAM):
        chances.append(learner.predict_proba_one(x))
        if place >= horizon - 1:
            learner.learn_one(*STREAM[place - horizon + 1])
    truth = np.array([y for _, y in STREAM])
    right = truth == [max(p, key=p.get, default="") for p in chances]
    last = np.sum(truth[horizon:] == truth[:-horizon]) / len(truth)
    losses = [-math.log(max(p.get(y, 0), 1e-6)) for p, y in zip(chances, truth, strict=True) if p]
    result = streamcl.evaluate(STREAM, horizon=horizon, eval_every=40)
    expected = {
        "horizon": horizon,
        "accuracy": right.mean(),
        "last_label_accuracy": last,
        "commonest_class_accuracy": np.mean(truth == "low"),
        "balanced_accuracy": np.mean([right[truth == y].mean() for y in ("low", "high")]),
        "kappa": (right.mean() - last) / (1 - last),
        "log_loss": np.mean(losses),
    }
    ranked = [(y == "high", p.get("high", 0)) for p, y in zip(chances, truth, strict=True) if p]
    for name, score in (("roc_auc", roc_auc_score), ("average_precision", average_precision_score)):
        wanted = pytest.approx(score(*zip(*ranked, strict=True)), abs=2e-3)
        assert result["prequential"].pop(name) == result[name] == wanted
    assert result["prequential"] == pytest.approx(expected, abs=1e-4)
    assert [point["accuracy"] for point in result["curve"]] == pytest.approx(
        [right[n : n + 40].mean() for n in range(0, 150, 40)]
    )


def test_a_rival_scores_as_in_rivers_own_evaluation():
    score = evaluate.progressive_val_score(
        STREAM, forest.ARFClassifier(3, seed=1), metrics.Accuracy(), delay=5
    )
    result = streamcl.evaluate(STREAM, method=FOREST, horizon=5, settings={"n_models": 3})
    # River leaves out the first five, which have no answer.
    assert result["prequential"]["accuracy"] * 150 == pytest.approx(score.get() * 145)


def test_a_rival_of_two_classes_takes_any_labels_and_held_out_tests():
    method = "river:preprocessing.StandardScaler|linear_model.LogisticRegression"
    stream = [(x, "ab"[x["tiny"] > 0]) for x, _ in STREAM]
    assert streamcl.evaluate(stream, method=method, stream="as-is")["a_last"] > 0.8


@pytest.mark.parametrize("method", ["default", FOREST])
def test_a_stopped_run_keeps_the_answers_that_wait_for_labels(method, table, tmp_path):
    config = RunConfig.of({"data": table, "columns": "tiny,huge", "method": method, "horizon": 7})
    whole = Run(config, "cpu")
    while whole.position < 60:
        whole.advance()
    whole.save(tmp_path / "saved")
    runs = whole, Run(config, "cpu", read_checkpoint(tmp_path / "saved"))
    for run in runs:
        while not run.finished:
            run.advance()
    one, other = ((r["prequential"], r["curve"]) for r in map(result_of, runs))
    assert one == other


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "river:forest.Nope"}, "no model"),
        ({"method": "river:os.system"}, "no model"),
        ({"method": "river:forest.ARFRegressor"}, "needs a Classifier"),
        ({"method": FOREST, "settings": {"trees": 3}}, "trees"),
        ({"horizon": 3, "holdout": 0.1}, "no holdout"),
        ({"target": "number", "stream": "gaussian"}, "as-is"),
    ],
)
def test_what_cannot_be_run_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        streamcl.evaluate(STREAM, **options)


def test_the_commands_run_and_report_classes_numbers_and_rivals(table, tmp_path):
    out, shared = (
        tmp_path / "runs",
        ["run", "--data", table, "--columns", "tiny,huge", "--limit", 90],
    )
    for number, method in enumerate(["default", FOREST]):
        assert "Kappa" in command(
            *shared, "--method", method, "--horizon", 5, "--out", out / f"c{number}"
        )
    for number, method in enumerate(["river:tree.HoeffdingTreeRegressor", "default"]):
        options = "--target", "number", "--label-column", "amount", "--method", method
        assert "Mean absolute error" in command(*shared, *options, "--out", out / f"n{number}")
    result = json.loads((out / "n1/result.json").read_text())
    amounts = 1e4 * np.array([0, *(x["tiny"] for x, _ in STREAM[:90])])
    assert result["prequential"]["last_value_error"] == pytest.approx(abs(np.diff(amounts)).mean())
    assert (out / "n1/accuracy.png").exists()
    assert "budgets are unequal" not in command("report", out)
    rows = list(csv.DictReader((out / "report-files/leaderboard.csv").read_text().splitlines()))
    errors = [float(row["mean_absolute_error"]) for row in rows if row["mean_absolute_error"]]
    assert (len(errors), errors) == (2, sorted(errors))
    assert {row["method"]: bool(row["flops"]) for row in rows if row["kappa"]} == {
        "default": True,
        FOREST: False,
    }


def test_a_study_takes_a_rival(table, tmp_path):
    (study := tmp_path / "study.toml").write_text(
        f'methods = ["default", "{FOREST}"]\nhorizon = 5\nseeds = [1]'
    )
    assert FOREST in command(
        "sweep", study, "--data", table, "--dry-run", "--out", tmp_path / "out"
    )
