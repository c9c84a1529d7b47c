"""The ledger against closed forms, and against torch's own counter."""

import numpy as np
import pytest
import torch
from helpers import feed, make, samples
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from streamcl import Budget
from streamcl.networks.builtin import resnet32
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import trace_backbone

ONE_UPDATE = Budget(updates_per_sample=1)


def count(module, x):
    with OperatorCounter() as forward:
        loss = module(x).sum()
    with OperatorCounter() as backward:
        loss.backward()
    assert not forward.unpriced | backward.unpriced
    return forward.flops, backward.flops


def test_a_multiply_add_is_two_flops():
    assert count(nn.Linear(10, 20), torch.ones(1, 10)) == (400, 400)
    assert count(nn.Linear(10, 20), torch.ones(1, 10, requires_grad=True)) == (400, 800)


@pytest.mark.parametrize("groups", [1, 4, 32])
def test_a_grouped_convolutions_backward_is_two_forwards(groups):
    flops = 2 * (2 * 32 * 6 * 6) * (9 * 32 // groups)
    x = torch.ones(2, 32, 8, 8, requires_grad=True)
    assert count(nn.Conv2d(32, 32, 3, groups=groups), x) == (flops, 2 * flops)


def test_a_transposed_convolution_is_priced_by_its_input():
    flops = 2 * (4 * 5 * 5) * (6 * 2 * 2)
    assert count(nn.ConvTranspose2d(4, 6, 2, stride=2), torch.ones(1, 4, 5, 5)) == (flops, flops)


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_a_transformer_block_matches_the_closed_form(kernel):
    rows, tokens, width = 2, 10, 32
    flops = rows * (24 * tokens * width**2 + 4 * tokens**2 * width)
    with sdpa_kernel(kernel):
        assert count(Block(width, 4), torch.ones(rows, tokens, width)) == (flops, 2 * flops)


def test_resnet32_has_its_published_cost():
    trace = trace_backbone(resnet32(), (32, 32), 16)
    assert len(trace.blocks) == 16
    assert sum(trace.forward_by_block) == trace.forward_flops
    assert round((trace.forward_flops + trace.backward_by_depth[0]) / 1e9, 2) == 6.62
    assert round(trace.backward_by_depth[11] / 1e9, 2) == 1.40


def tiny_vit():
    return VisionTransformer(8, 2, num_classes=0, embed_dim=16, depth=2, num_heads=2)


@pytest.mark.parametrize(
    ("backbone", "depth"),
    [("small", depth) for depth in range(5)]
    + [("resnet32", depth) for depth in (0, 6, 11, 16)]
    + [("vit", depth) for depth in range(4)],
)
def test_billed_equals_counted_at_every_forced_depth(backbone, depth):
    source = tiny_vit() if backbone == "vit" else backbone
    learner = make("balanced-er", backbone=source, freeze_depth=depth, budget=ONE_UPDATE)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, samples(2)).usage
    assert list(usage.steps_by_freeze_depth) == [depth]
    billed = usage.flops_by_item["forward"] + usage.flops_by_item["backward"]
    assert billed == counter.get_total_flops()


def test_adaptive_freezing_is_billed_as_counted_and_buys_more_updates():
    learner = make("al-sar", backbone="small", budget=ONE_UPDATE)
    with FlopCounterMode(display=False) as counter:
        usage = feed(learner, samples(120, side=16)).usage
    assert len(usage.steps_by_freeze_depth) > 1
    assert usage.steps > 120
    assert 1 <= usage.flops / counter.get_total_flops() < 1.03


def test_an_operator_without_a_price_is_named():
    class Spectral(nn.Linear):
        def forward(self, x):
            return super().forward(torch.fft.rfft(x.flatten(1)).abs())

    with pytest.warns(UserWarning, match=r"unbilled: .*_fft_r2c"):
        make(backbone=Spectral(97, 4)).learn_one(np.zeros((8, 8, 3), np.uint8), "a")
