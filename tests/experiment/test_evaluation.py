import math
from collections import Counter

import numpy as np
import pytest
from helpers import samples, state_of, write_folders
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.experiment.config import RunConfig
from streamcl.experiment.evaluation import metrics
from streamcl.experiment.result import result_of
from streamcl.experiment.run import Run


def test_a_short_last_interval_weighs_less():
    assert metrics.area_under_curve([100, 200, 250], [1, 0.5, 0.25]) == pytest.approx(0.65)


def test_task_figures_by_hand():
    matrix = np.array([[0.8, 0.1, 0.0], [0.9, 0.7, 0.3], [0.5, 0.6, 1.0]])
    assert metrics.forgetting(matrix) == pytest.approx((0.4 + 0.1) / 2)
    assert metrics.backward_transfer(matrix) == pytest.approx((-0.3 - 0.1) / 2)
    assert metrics.forward_transfer(matrix) == pytest.approx((0.1 + 0.3) / 2)


def test_knowledge_ratios_by_hand():
    truth = np.array([0, 1, 2, 3])
    high_bit, low_bit, nothing = truth // 2, truth % 2, truth * 0
    for before, after, lost, gained in (
        (high_bit, low_bit, 1, 1),
        (high_bit, high_bit, 0, 0),
        (truth, high_bit, 0.5, None),
        (nothing, low_bit, None, 0.5),
    ):
        assert metrics.knowledge_loss_ratio(truth, before, after) == pytest.approx(lost)
        assert metrics.knowledge_gain_ratio(truth, before, after) == pytest.approx(gained)


def conditional_information(a, b, condition):
    abc, c = Counter(zip(a, b, condition, strict=True)), Counter(condition)
    ac, bc = Counter(zip(a, condition, strict=True)), Counter(zip(b, condition, strict=True))
    terms = (n * math.log(n * c[z] / (ac[x, z] * bc[y, z])) for (x, y, z), n in abc.items())
    return sum(terms) / len(a)


@given(st.integers(0, 1000))
def test_knowledge_ratios_against_their_definitions(seed):
    y, before, after = np.random.default_rng(seed).integers(3, size=(3, 40))
    known = conditional_information(y, before, y * 0)
    unknown = conditional_information(y, y, before)
    lost, gained = (
        conditional_information(y, before, after),
        conditional_information(y, after, before),
    )
    assert metrics.knowledge_loss_ratio(y, before, after) == pytest.approx(lost / known)
    assert metrics.knowledge_gain_ratio(y, before, after) == pytest.approx(gained / unknown)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_folders(root / "train", samples(150, classes=6))
    write_folders(root / "test", samples(120, classes=6, seed=1))
    return str(root)


def finished(**options):
    run = Run(RunConfig(**options), "cpu")
    while not run.finished:
        run.advance()
    return run


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("stream", ["gaussian", "disjoint"])
def test_a_run_equals_the_slow_obvious_loop(data, stream):
    run = finished(data=data, method="al-sar", stream=stream, tasks=3, eval_every=40)
    result, train, test = result_of(run), run.stream.samples, run.splits.test
    learner = streamcl.create("al-sar", seed=1, device="cpu")

    def accuracy(labels):
        rows = [i for i in range(len(test)) if test.label(i) in labels]
        return np.mean([learner.predict_one(test.sample(i)) == test.label(i) for i in rows])

    correct, curve, matrix = 0, [], []
    for index in range(150):
        correct += learner.predict_one(train.sample(index)) == train.label(index)
        learner.learn_one(train.sample(index), train.label(index))
        if index + 1 in (40, 80, 120, 150):
            curve.append(accuracy(learner.classes))
        if index + 1 in [task.end for task in run.stream.tasks]:
            matrix.append([accuracy(task.labels) for task in run.stream.tasks])

    assert state_of(run.learner) == state_of(learner)
    assert result["prequential"]["accuracy"] == correct / 150
    assert [point["accuracy"] for point in result["curve"]] == curve
    assert result["a_auc"] == pytest.approx(np.dot(curve, [40, 40, 40, 30]) / 150)
    assert result["a_last"] == curve[-1]
    per_class = {row["label"]: row["accuracy"] for row in result["per_class_accuracy"]}
    assert per_class == {label: accuracy([label]) for label in learner.classes}
    if stream == "disjoint":
        assert result["tasks"]["accuracy_matrix"] == matrix
    else:
        assert [step["samples"] for step in result["knowledge"]["intervals"]] == [80, 120, 150]


def test_evaluation_leaves_no_mark_on_the_learner(data):
    often = finished(data=data, eval_every=7)
    once = finished(data=data, eval_every=1000, prequential=False)
    assert state_of(often.learner) == state_of(once.learner)
    assert result_of(once)["knowledge"]["undefined"] == "the stream was evaluated only once"


def test_a_blurry_stream_can_transfer_forward_and_a_disjoint_one_cannot(data):
    def forward_transfer(stream):
        run = finished(data=data, stream=stream, blur=0.4, tasks=2, updates_per_sample="1/2")
        return result_of(run)["tasks"]["forward_transfer"]

    assert forward_transfer("blurry") > 0.2
    assert forward_transfer("disjoint") == 0
