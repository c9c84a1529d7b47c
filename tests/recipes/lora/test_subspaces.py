"""O-LoRA's and LB-CL's formulas, against autograd and hand-worked numbers."""

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, samples
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import adapting

from streamcl.networks.low_rank import AdaptedLinear, Form
from streamcl.recipes.lora.adapter import Site
from streamcl.recipes.lora.lb_cl.triplets import (
    LearnMoreBotherLess,
    Triplets,
    leading_basis,
    mixture,
    sensitivity,
)
from streamcl.recipes.lora.o_lora import Orthogonal

RNG = np.random.default_rng(0)
STREAM = samples(100, classes=6)
SEEDS = st.integers(0, 1000)


def site_of(inputs, outputs, rank, values=False):
    layer = AdaptedLinear(torch.nn.Linear(inputs, outputs), Form("all", rank, 1.0, values))
    layer.weight.requires_grad_(False)
    return Site("layer", layer, 1)


def steered(adapter, site):
    """What the adapter adds to a zero gradient, for the up and the down factor."""
    weights = {site.up_name: site.pair.up.weight, site.down_name: site.pair.down.weight}
    gradients = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    adapter.steer(gradients)
    return tuple(gradients.values())


def random_triplets(seed, segments=3):
    generator = torch.Generator().manual_seed(seed)
    shapes = (segments, 2, 5), (segments, 2), (segments, 2, 4)
    return Triplets(*(torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes))


def test_o_loras_penalty_is_nothing_at_first_and_then_the_absolute_overlap():
    site = site_of(3, 2, 1)
    adapter, down = Orthogonal([site], RNG, 2, 0.5), site.pair.down.weight.detach()
    assert not steered(adapter, site)[1].any()
    for row in ([0.0, 0, 9], [1.0, 0, 0], [0.0, 1, 0]):  # The first is no longer kept.
        down.copy_(torch.tensor([row]))
        adapter.renew(1, RNG, list)
    down.copy_(torch.tensor([[1.0, -2, 5]]))  # The penalty is 0.5 × (|1| + |−2|).
    assert [g.tolist() for g in steered(adapter, site)] == [[[0], [0]], [[0.5, -0.5, 0]]]


def test_o_lora_without_its_penalty_is_inc_lora():
    def head(method, **settings):
        learner = adapting(method, 1, **settings)
        engine_of(learner).ledger.advance(10**5)  # for the boundaries, so that no update waits
        state = engine_of(feed(learner, STREAM[:50]))
        assert state.parts.adapter.closed == 2
        return state.network.head.weight

    assert torch.equal(head("o-lora", penalty=0), head("inc-lora"))
    assert not torch.equal(head("o-lora"), head("inc-lora"))


def test_lb_cls_penalty_has_autograds_gradient():
    site = site_of(6, 5, 2, values=True)
    adapter = LearnMoreBotherLess([site], RNG, 2, 0.1, "none", False, 1)
    up, down = site.pair.up.weight, site.pair.down.weight
    errors = (gram - torch.eye(2) for gram in (up.T @ up, down @ down.T))
    expected = torch.autograd.grad(0.1 * sum(e.square().sum() for e in errors), [up, down])
    torch.testing.assert_close(steered(adapter, site), expected)


@given(SEEDS)
def test_scores_equal_autograd_sample_by_sample(seed):
    old = random_triplets(seed)
    old.values[0, 0] = 0
    weights = [tensor.clone().requires_grad_() for tensor in old]
    inputs = torch.from_numpy(np.random.default_rng(seed).normal(size=(3, 7, 4)))
    expected, gradients = torch.zeros_like(old.values), []
    for x in inputs:
        output = x @ torch.einsum("kro,kr,kri->io", *weights)
        *found, at_output = torch.autograd.grad(output.sin().sum(), [*weights, output])
        left, values, right = ((w * g).abs() for w, g in zip(old, found, strict=True))
        expected += values + left.mean(2) + right.mean(2)
        gradients.append(at_output)
    scores = sensitivity(old, inputs, torch.stack(gradients))
    torch.testing.assert_close(scores, expected)
    assert scores[0, 0] == 0


@given(SEEDS)
def test_a_mixture_of_one_triplet_in_two_signs_is_that_triplet(seed):
    one = random_triplets(seed, 1)
    both = Triplets(*(torch.cat([t, sign * t]) for t, sign in zip(one, (-1, 1, -1), strict=True)))
    for scores in (torch.zeros(2, 2), torch.tensor([[1.0, 3], [5, 0]])):
        mixed = mixture(both, scores.double())
        torch.testing.assert_close(
            torch.einsum("ro,r,ri->roi", *mixed), torch.einsum("kro,kr,kri->roi", *one)
        )
        torch.testing.assert_close(mixed.left.norm(dim=1), torch.ones(2).double())


def test_a_mixture_weighs_each_slot_by_its_scores():
    vectors = torch.tensor([[[1.0, 0]], [[0.0, 1]]])
    mixed = mixture(Triplets(vectors, torch.ones(2, 1), vectors), torch.tensor([[3.0], [4]]))
    assert mixed.left[0].tolist() == pytest.approx([0.6, 0.8])


def test_the_basis_drops_dependent_directions_and_keeps_the_strongest():
    vectors = torch.tensor([[0.0, 1, 0], [3, 0, 0], [-3, 0, 0]])
    assert leading_basis(vectors, 3).abs().tolist() == [[1, 0, 0], [0, 1, 0]]
    assert leading_basis(vectors, 1).abs().tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("projection", [True, False])
@pytest.mark.parametrize("injection", ["none", "vectors", "triplets"])
def test_injection_sets_the_start_and_projection_holds_adams_steps(injection, projection):
    learner = adapting("lb-cl", injection=injection, projection=projection, segment_samples=999)
    state = engine_of(feed(learner, STREAM[:50]))
    pair = state.parts.adapter.sites[1].pair

    def vectors():
        return [pair.up.weight.detach().T.clone(), pair.down.weight.detach().clone()]

    old = vectors()
    state.ledger.advance(10**7)
    state.schedule.renew()
    start = vectors()
    assert bool(pair.values.any()) == (injection == "triplets")
    feed(learner, STREAM[50:])
    for before, first, last in zip(old, start, vectors(), strict=True):
        assert torch.allclose(torch.cosine_similarity(before, first), torch.ones(2)) == (
            injection != "none"
        )
        assert (last - first).norm() > 0.05
        assert bool(((last - first) @ before.T).abs().max() < 1e-5) == projection
