"""TreeLoRA's tree, search, penalty and fusing."""

import math

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, samples
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import adapting

from streamcl.networks.low_rank import AdaptedLinear, Form
from streamcl.recipes.lora.adapter import Site
from streamcl.recipes.lora.tree_lora.guidance import RAMP_UPDATES, TreeGuided
from streamcl.recipes.lora.tree_lora.tree import drawing, grow_tree, lower_bounds, search, split

RNG = np.random.default_rng(0)
TREES = given(st.integers(0, 1000), st.integers(1, 12), st.integers(0, 4))


def test_the_lower_bound_by_hand():
    bounds = lower_bounds(torch.tensor([8.0, 3, 0]), torch.tensor([8.0, 2, 0]), torch.tensor(10.0))
    assert bounds.tolist() == pytest.approx([-0.0730, -0.6460, -math.inf], abs=1e-4)


def test_a_split_is_at_the_median_distance_or_else_in_half():
    threshold, near = split(torch.tensor([[0.0], [1], [2], [10]]))
    assert (threshold, near.tolist()) == (2.75, [False, True, True, False])
    assert split(torch.ones(4, 1))[1].tolist() == [True, True, False, False]


@TREES
def test_every_segment_is_drawn_once_and_no_deeper_than_the_limit(seed, count, depth):
    signatures = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 2, 3)))
    cells, deltas = grow_tree(signatures, depth)
    assert 0 <= cells.min() <= cells.max() < 2**depth
    assert np.bincount(cells).max() == math.ceil(count / 2**depth)
    lines = drawing([f"<{n}>" for n in range(count)], cells, deltas).splitlines()
    leaves = [line for line in lines if "<" in line]
    assert sorted(int(line.split("<")[1][:-1]) for line in leaves) == list(range(count))
    assert max(line.index("<") for line in leaves) <= 3 * (depth + 1)


def slow_search(costs, pulls, cells, deltas, depth):
    def plain(arms):
        count = pulls[arms].sum()
        bonus = 2 * math.sqrt(math.log(pulls.sum() + 1) / count) if count else math.inf
        return costs[arms].sum() / max(count, 1) - bonus

    def under(node):
        shift = depth + 1 - node.bit_length()
        return [arm for arm, cell in enumerate(cells) if (2**depth + cell) >> shift == node]

    def bound(node):
        if not (arms := under(node)):
            return math.inf
        below = [[arm] for arm in arms]
        best = min(map(plain, below) if node >= 2**depth else map(bound, (2 * node, 2 * node + 1)))
        return max(best, plain(arms) - deltas[node])

    node = 1
    while node < 2**depth:
        node = min(2 * node, 2 * node + 1, key=bound)
    return min(under(node), key=lambda arm: plain([arm]))


@TREES
def test_the_search_equals_a_recursive_descent(seed, count, depth):
    rng = np.random.default_rng(seed)
    cells, deltas = grow_tree(torch.from_numpy(rng.normal(size=(count, 2, 3))), depth)
    stored = np.arange(count + 2) < count
    pulls = rng.integers(0, 30, (3, count + 2)) * stored * 1.0
    costs = pulls * rng.random(pulls.shape)
    found = search(*map(torch.from_numpy, (costs, pulls, stored, np.pad(cells, (0, 2)), deltas)))
    expected = [slow_search(*sums, cells, deltas, depth) for sums in zip(costs, pulls, strict=True)]
    assert found.tolist() == expected


class TwoLayers:
    """Of different sizes, so that one row is padded."""

    def __init__(self, kept=4, arm="search"):
        form = Form("all", 1, 1.0)
        self.sites = [Site(str(n), AdaptedLinear(torch.nn.Linear(n, 2), form), 1) for n in (2, 3)]
        self.tree = TreeGuided(self.sites, RNG, kept, 0.7, 2, arm)
        self.weights = {}
        for site in self.sites:
            pair = site.pair
            self.weights |= {site.down_name: pair.down.weight, site.up_name: pair.up.weight}

    def step(self, *by_layer):
        """Give each layer a constant gradient. Returns what the penalty added."""
        given = {
            n: torch.full_like(w, by_layer[i // 2]) for i, (n, w) in enumerate(self.weights.items())
        }
        gradients = {name: gradient.clone() for name, gradient in given.items()}
        self.tree.steer(gradients)
        return [gradients[name] - given[name] for name in given]

    def store(self, weight, *by_layer, samples=10):
        for tensor in self.weights.values():
            tensor.detach().fill_(weight)
        self.step(*by_layer)
        self.tree.renew(samples, RNG, list)


@pytest.mark.parametrize(
    ("arm", "minimum", "maximum"), [("search", 900, 1000), ("random", 430, 570)]
)
def test_each_layer_finds_its_own_most_similar_segment(arm, minimum, maximum):
    layers = TwoLayers(arm=arm)
    layers.store(0, 1, -1)
    layers.store(0, -1, 1)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for _ in range(1000):
            layers.step(1, 1)
    pulls = layers.tree.pulls
    assert pulls[:, :2].sum(1).tolist() == pulls.sum(1).tolist() == [1000, 1000]
    assert all(minimum < count < maximum for count in pulls.diagonal())


def test_the_penalty_ramps_up_to_the_gradient_of_the_mean_absolute_distance():
    layers = TwoLayers()
    assert not any(added.any() for added in layers.step(1, 1))
    layers.store(0.1, 1, 1)
    weights = list(layers.weights.values())
    for weight in weights:
        weight.detach().copy_(torch.from_numpy(RNG.normal(size=weight.shape)))
    rows = [torch.cat([w.flatten() for w in weights[n : n + 2]]) for n in (0, 2)]
    expected = torch.autograd.grad(0.7 * sum((row - 0.1).abs().mean() for row in rows), weights)
    added = [layers.step(1, 1) for _ in range(RAMP_UPDATES + 5)]
    torch.testing.assert_close(added[0], [gradient / RAMP_UPDATES for gradient in expected])
    torch.testing.assert_close(added[-1], list(expected))


def test_a_full_tree_fuses_its_closest_leaves_by_their_samples():
    layers = TwoLayers(kept=3)
    layers.store(1, 1, 1, samples=10)
    layers.store(9, -1, -1)
    layers.store(5, 1.2, 1.2, samples=30)
    layers.store(7, 3, -3)
    assert layers.tree.weights[:, 0, 0].tolist() == [4, 9, 7]
    assert layers.tree.signatures[:, 0, 0].tolist() == pytest.approx([1.15, -1, 3])
    assert "segment 3, fused with 1 older: 40 samples" in layers.tree.draw()


def test_without_its_penalty_it_is_seq_lora():
    def head(method, **settings):
        learner = adapting(method, 1, **settings)
        engine_of(learner).ledger.advance(10**5)  # for the boundaries, so that no update waits
        return engine_of(feed(learner, samples(50))).network.head.weight

    assert torch.equal(head("tree-lora", penalty=0), head("seq-lora"))
    assert not torch.equal(head("tree-lora"), head("seq-lora"))


def test_the_tree_is_drawn_and_sized_by_the_bytes():
    learner = adapting("tree-sar")
    assert learner.draw_tree() == "No segment has ended yet."
    assert feed(learner, samples(70)).draw_tree().count(": 20 samples") == 3
    # A fifth of 2 MiB would hold 87 leaves of 2 × 3 layers × 192 weights × 4 bytes.
    assert learner.settings["kept_segments"] == 64
    assert adapting("tree-sar", rank=16).settings["kept_segments"] == 10
    with pytest.raises(ValueError, match="o-lora has no tree"):
        adapting("o-lora").draw_tree()
