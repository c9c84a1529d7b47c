"""The default method: its choices, its draws, its loss and its optimizer."""

import numpy as np
import pytest
import torch
from helpers import draw, empty_store, feed, samples, state_of, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.engine.model.muon import muon_flops, whiteners
from streamcl.engine.model.optimizer import Optimizer, Rates
from streamcl.memory.episodic import Batch
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.builtin import compact
from streamcl.networks.trace import trace_backbone
from streamcl.recipes.priors import PriorAdjusted
from streamcl.samples.kind import INPUTS

ONE = torch.tensor(1.0)


@pytest.mark.parametrize(
    ("budget", "side", "plan"),
    [
        ("cifar10-tiny", 32, "compact:16, batch 32"),
        (Budget("200M", "7.64MiB", exempt=["optimizer"]), 32, "compact:24, batch 64"),
        (Budget("1G", "7.64MiB", exempt=["optimizer"]), 32, "compact:32, batch 64"),
        (Budget("2M", "7.64MiB"), 32, "compact:8, batch 16"),
        (Budget("6G", "1GiB"), 32, "compact:64, batch 128"),
        (Budget("6G", "4MiB"), 32, "compact:16, batch 32"),
        (Budget("200M", "12MiB"), 224, "compact:24, batch 16"),
    ],
)
def test_the_plan_follows_the_flops_the_bytes_and_the_input(budget, side, plan):
    assert streamcl.create(budget=budget, image_size=side).plan == f"default on {plan}"


def test_the_first_image_settles_the_plan_even_after_a_checkpoint(tmp_path):
    learner = streamcl.create(budget=Budget("3M", "1MiB"), device="cpu")
    assert learner.plan == "default on auto, batch auto"
    learner.save(tmp_path / "saved")
    resumed = feed(streamcl.load(tmp_path / "saved", device="cpu"), samples(30))
    assert resumed.plan.startswith("default on compact:8, batch")
    assert state_of(resumed) == state_of(feed(learner, samples(30)))
    resumed.save(tmp_path / "saved")
    assert state_of(streamcl.load(tmp_path / "saved", device="cpu")) == state_of(learner)


def test_what_the_user_gives_is_kept():
    learner = streamcl.create(backbone="small", image_size=32, settings={"batch_size": 5})
    assert learner.plan == "default on small, batch 5"
    assert streamcl.create(backbone=tiny_network().requires_grad_(False)).plan.startswith("kernel")


@pytest.mark.parametrize("size", [(1, 1), (28, 28), (224, 224), (32, 640)])
def test_the_compact_network_takes_any_size_at_a_similar_cost(size):
    usual = trace_backbone(compact(16, (32, 32)), (32, 32), 2)
    trace = trace_backbone(compact(16, size), size, 2)
    assert (trace.feature_width, len(trace.blocks)) == (128, 6)
    assert trace.forward_flops < 3 * usual.forward_flops


def test_draws_favour_little_used_samples_and_small_classes():
    retriever, rng = FreshFirst(freshness=0.5), np.random.default_rng(0)
    store = empty_store(5, 2, retriever)
    for slot, label in enumerate([0, 0, 0, 0, 1]):
        store.write(slot, {INPUTS: np.zeros((1, 2, 1), np.uint8)}, label)
    uses, counts = np.array([0, 3, 15, 0, 0]), np.zeros(5)
    for _ in range(4000):
        store.column("uses")[:] = uses
        draw(retriever, store, 1, rng)
        counts += store.column("uses") - uses
    weights = np.array([1 / 2, 1 / 4, 1 / 8, 1 / 2, 1])
    assert counts / 4000 == pytest.approx(weights / weights.sum(), abs=0.025)


def learned_odds(rows, smoothing, steps, rate):
    """Of the common class over the one that has one of the rows, from a bias alone."""
    objective, bias = PriorAdjusted(smoothing), torch.zeros(16, requires_grad=True)
    objective.grow(16)
    batch, active = Batch({}, torch.tensor([0] * (rows - 1) + [1]), None), torch.arange(16) < 2
    for _ in range(steps):
        loss = objective.loss(bias.expand(rows, 16).where(active, -1e9), active, batch, None)
        bias.detach().sub_(*torch.autograd.grad(loss, bias), alpha=rate)
    return float((bias[0] - bias[1]).detach().exp())


def test_skewed_draws_teach_even_logits():
    """With nothing to tell the classes apart, plain cross-entropy would learn odds of 7 to 1."""
    odds = learned_odds(8, smoothing=0, steps=300, rate=1)
    assert odds == pytest.approx(7 * (1 / 8 + 0.01) / (7 / 8 + 0.01), rel=0.01)


def test_smoothing_does_not_favour_a_rare_class():
    """Smoothed evenly, the class that is 1 in 64 would get 2.7 times the odds of the other."""
    prior = (1 / 64 + 0.01) / 1.02
    target = 0.9 / 64 + 0.1 * prior
    odds = 1 / learned_odds(64, smoothing=0.1, steps=400, rate=4)
    assert odds == pytest.approx(target / (1 - target) / (prior / (1 - prior)), rel=0.01)
    assert odds < 1


def test_smoothing_spreads_over_the_classes_seen_and_no_spare_row():
    objective, targets = PriorAdjusted(smoothing=0.2), torch.tensor([0, 1, 2])
    objective.grow(16)
    logits, active = torch.arange(48.0).sin().view(3, 16), torch.arange(16) < 3
    loss = objective.loss(logits.where(active, -1e9), active, Batch({}, targets, None), None)
    expected = nn.functional.cross_entropy(logits[:, :3], targets, label_smoothing=0.2)
    torch.testing.assert_close(loss, expected)


def orthogonalised(matrix):
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    return whiteners([matrix], ONE)[0] @ matrix


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([1e-9, 1.0, 1e6]))
def test_muon_applies_its_polynomial_to_the_singular_values(rows, columns, scale):
    matrix = scale * torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.pow(4).sum() ** 0.25
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    torch.testing.assert_close(orthogonalised(matrix), expected, atol=2e-3, rtol=0)


def test_a_zero_gradient_gives_a_zero_step():
    assert not orthogonalised(torch.zeros(3, 5)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_the_backbones_matrices_and_is_billed(layout):
    torch.manual_seed(0)
    shapes = [(16, 8, 3, 3), (32, 16, 1, 1), (24, 40), (16, 4, 3, 3)]
    weights = {f"backbone.{n}": nn.Parameter(torch.randn(shape)) for n, shape in enumerate(shapes)}
    nn.ParameterList(weights.values()).to(memory_format=layout)
    optimizer = Optimizer(weights, Rates(adam=1, muon=0.2))
    expected = {name: weight.detach().clone() for name, weight in weights.items()}
    means = dict.fromkeys(weights, 0)
    for _ in range(3):
        gradients = {name: torch.randn_like(weight) for name, weight in weights.items()}
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            step = orthogonalised((0.9 * means[name] + 0.1 * gradient).flatten(1))
            expected[name] = expected[name] * (1 - 0.1 * 0.03) - 0.1 * step.reshape(gradient.shape)
        with FlopCounterMode(display=False) as counter:
            optimizer.step(gradients, ONE / 2)
    torch.testing.assert_close(weights, expected)
    assert optimizer.nbytes == sum(weight.nbytes for weight in weights.values())
    assert 1 < sum(map(muon_flops, weights.values())) / counter.get_total_flops() < 1.11
