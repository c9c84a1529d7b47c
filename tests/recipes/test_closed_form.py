"""Closed-form heads against their batch formulas, and the solver's bills."""

import numpy as np
import pytest
import torch
from helpers import CLOSED_FORM, feed, image_of, make, samples, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from streamcl import Budget
from streamcl.recipes.closed_form.heads import LinearDiscriminant, NearestMean, Ridge

WIDTH, CLASSES = 5, 3
seeds = st.integers(0, 10**6)


def fitted(head, seed):
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(CLASSES), rng.integers(CLASSES, size=rng.integers(1, 30)))
    features = rng.normal(size=(len(labels), WIDTH)) + 3 * labels[:, None]
    head.grow(CLASSES)
    for row in rng.permutation(len(labels)):
        head.observe(head.lift(torch.from_numpy(features[[row]]))[0], labels[row])
    weights, biases = head.solve(np.arange(CLASSES))
    return features, labels, weights.numpy(), biases.numpy()


def class_means(features, labels):
    return np.stack([features[labels == label].mean(0) for label in range(CLASSES)])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@given(seeds)
def test_ncm_is_the_cosine_to_the_mean_unit_feature(seed):
    features, labels, weights, biases = fitted(NearestMean(WIDTH), seed)
    assert weights == pytest.approx(20 * unit(class_means(unit(features), labels)))
    assert not biases.any()


@given(seeds, st.floats(0.01, 10))
def test_slda_equals_batch_lda_with_a_shrunk_covariance(seed, shrinkage):
    features, labels, weights, biases = fitted(LinearDiscriminant(WIDTH, shrinkage), seed)
    means = class_means(features, labels)
    covariance = np.cov((features - means[labels]).T, bias=True)
    share = shrinkage * WIDTH / (shrinkage * WIDTH + len(labels))
    shrunk = (1 - share) * covariance + share * np.eye(WIDTH) * covariance.diagonal().mean()
    expected = means @ np.linalg.inv(shrunk)
    assert weights == pytest.approx(expected)
    assert biases == pytest.approx(-np.diag(expected @ means.T) / 2)


@given(seeds, st.sampled_from([0, 9]))
def test_ridge_equals_regularised_least_squares(seed, random_features):
    head = Ridge(WIDTH, 0.5, random_features, np.random.default_rng(0))
    features, labels, weights, _ = fitted(head, seed)
    lifted = np.maximum(features @ head.projection.numpy(), 0) if random_features else features
    width = lifted.shape[1]
    penalty = 0.5 * width * np.square(lifted).mean()
    rows = np.vstack([lifted, np.sqrt(penalty) * np.eye(width)])
    wanted = np.vstack([np.eye(CLASSES)[labels], np.zeros((width, CLASSES))])
    assert weights == pytest.approx(20 * np.linalg.lstsq(rows, wanted)[0].T, abs=1e-9)


@pytest.mark.parametrize("method", CLOSED_FORM[:3])
def test_with_enough_credit_the_order_does_not_matter_and_the_backbone_stays(method):
    stream, budget = samples(40), Budget("10M")
    options = {"budget": budget, "settings": {"watching": False}}  # Calibration follows the order.
    forward, backward = (feed(make(method, **options), s) for s in (stream, stream[::-1]))
    image = stream[0][0] // 2 + stream[-1][0] // 2
    assert forward.predict_proba_one(image) == pytest.approx(
        backward.predict_proba_one(image), abs=1e-4
    )
    weights = forward._session.state.snapshot()["state"]["network"]
    for name, tensor in tiny_network().state_dict().items():
        assert torch.equal(weights[f"backbone.{name}"], tensor)


def test_the_linear_algebra_is_billed():
    """Identity gives 3 features; one class, so each of the 4 samples is embedded and solved."""
    learner = make(
        "slda", backbone=nn.Identity(), budget=Budget("1M"), settings={"watching": False}
    )
    items = feed(learner, samples(4, classes=1)).usage.flops_by_item
    assert items["statistics"] == 4 * (2 * 9 + 4 * 3)
    assert items["solves"] == 4 * (27 // 3 + 3 * 9 + 4 * 3)


@pytest.mark.parametrize("method", CLOSED_FORM[:3])
def test_the_default_budget_embeds_every_sample(method):
    usage = feed(make(method, budget=None), samples(100)).usage
    assert usage.steps == 100
    assert usage.flops_by_item["solves"] > 0


def test_a_short_budget_does_not_fall_into_step_with_cycling_labels():
    learner = make("ncm", budget=Budget(updates_per_sample="9/40"))
    rng = np.random.default_rng(0)
    feed(learner, [(image_of(index % 4, rng), index % 4) for index in range(200)])
    counts = learner._session.state.snapshot()["state"]["tables"]["head"]["counts"][:4]
    assert counts.sum() == learner.usage.steps < 51
    assert counts.max() - counts.min() <= 1


def test_a_class_that_no_solve_has_seen_is_answered_by_its_mean():
    learner = make("ridge", budget=Budget(updates_per_sample=1), settings={"random_features": 96})
    feed(learner, samples(60))
    solved, before = (
        learner.usage.flops_by_item["solves"],
        learner.predict_proba_one(samples(1)[0][0]),
    )
    learner.learn_one(image := image_of(7, np.random.default_rng(0)), "late")
    assert learner.usage.flops_by_item["solves"] == solved > 0
    assert learner.predict_one(image) == "late"
    after = learner.predict_proba_one(samples(1)[0][0])
    assert after["c1"] / after["c0"] == pytest.approx(before["c1"] / before["c0"], rel=1e-4)


@pytest.mark.parametrize("method", CLOSED_FORM)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_wide_head_answers_before_its_first_solve(method, is_sorted):
    rng, labels = np.random.default_rng(0), np.arange(385) % 77
    labels = np.sort(labels) if is_sorted else labels
    centres, learner = (
        100 + rng.normal(size=(77, 384)),
        make(method, backbone="linear", budget=None, settings=None),
    )
    learner.learn_many(centres[labels] + rng.normal(size=(385, 384)) / 2, labels)
    assert learner.predict_many(centres + rng.normal(size=(77, 384)) / 2) == list(range(77))
