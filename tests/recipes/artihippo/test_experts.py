"""ArtiHippo's four operations on timm and Hugging Face ViTs, and the price of any path."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from conformance import FORMULAS
from helpers import tiny_network, tiny_vit
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models import SwinTransformer
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.networks.huggingface import ImageEncoder
from streamcl.networks.low_rank import Form
from streamcl.networks.trace import trace_backbone
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.layers import PRETRAINED, SKIP
from streamcl.recipes.artihippo.placement import PLACEMENTS, with_experts

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
KINDS = ("timm", "vit", "dinov2")


@cache
def original(kind):
    if kind == "timm":
        return tiny_vit().eval()
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, image_size=8, patch_size=4, intermediate_size=48, **sizes
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config)
    model.pooler = None
    return ImageEncoder(model, {}, pools=False).eval()


def bank_of(kind="timm", placement="projection"):
    module = with_experts(original(kind), placement)
    return Bank(module, trace_backbone(module, (8, 8), len(IMAGES)), Form(placement, 2, 2.0))


def along(bank, path, prompt=None):
    bank.select(path, prompt)
    return bank.backbone(IMAGES)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_reuse_and_an_untrained_adapt_give_the_backbone(kind, placement):
    bank, expected = bank_of(kind, placement), original(kind)(IMAGES)
    rng = np.random.default_rng(0)
    adapting, new = ([bank.add(b, parent, rng) for b in range(3)] for parent in (PRETRAINED, None))
    assert torch.allclose(along(bank, bank.pretrained_path), expected, atol=1e-6)
    assert torch.allclose(along(bank, adapting), expected, atol=1e-6)
    assert not torch.equal(along(bank, new), along(bank, adapting))


@pytest.mark.parametrize("placement", ["query", "key", "value"])
def test_a_placement_takes_its_third_of_a_fused_layer(placement):
    third = original("timm").blocks[1].attn.qkv.weight.chunk(3)["qkv".index(placement[0])]
    assert torch.equal(bank_of("timm", placement).layers[1].weight, third)


def test_skip_leaves_the_residual_stream_and_the_mlp():
    bank, tokens = bank_of(), torch.rand(2, 5, 24)
    bank.select([PRETRAINED, SKIP, PRETRAINED])
    plain = original("timm").blocks[1]
    assert torch.equal(bank.backbone.blocks[1](tokens), tokens + plain.mlp(plain.norm2(tokens)))


def test_an_adapted_expert_is_its_parent_plus_a_product():
    bank, rng, x = bank_of(), np.random.default_rng(0), torch.rand(5, 24)
    layer, numbers = bank.layers[0], [bank.add(0, None, rng)]
    weight = layer.expert(numbers[0]).weight.detach().clone()
    for _ in range(2):
        numbers.append(bank.add(0, numbers[-1], rng))
        pair = layer.expert(numbers[-1])
        weight += 2 * pair.up.weight.detach().normal_() @ pair.down.weight
    layer.choice = numbers[-1]
    assert torch.allclose(layer(x), x @ weight.T, atol=1e-4)
    assert bank.nbytes == 4 * (24 * 24 + 24 + 2 * (2 * 24 * 2))


@cache
def stocked(kind, placement):
    """Fixed: 1 adapts the pretrained layer, and 2 is new. Candidates: 3 and 4 adapt, 5 is new."""
    bank, rng = bank_of(kind, placement), np.random.default_rng(0)
    for parents in ((PRETRAINED, None), (PRETRAINED, 1, None)):
        bank.freeze()
        for block in range(3):
            for parent in parents:
                bank.add(block, parent, rng)
    bank.add_prompt(0)
    return bank


@pytest.mark.parametrize(
    ("kind", "placement"),
    [("timm", "projection"), ("timm", "value"), ("dinov2", "mlp"), ("vit", "query")],
)
@settings(max_examples=25)
@given(path=st.lists(st.integers(SKIP, 5), min_size=3, max_size=3), prompted=st.booleans())
def test_any_path_costs_what_torch_counts(kind, placement, path, prompted):
    bank = stocked(kind, placement)
    trained = bank.candidate_weights(path) + [bank.prompts.offsets["0"]] * prompted
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as forward:
        features = along(bank, path, 0 if prompted else None)
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as backward:
        if trained:
            features.sum().backward(inputs=trained)
    uses = bank.uses(path)
    assert bank.costs.forward(uses, 4) == forward.get_total_flops()
    assert bank.costs.backward(uses, prompted, 4) == backward.get_total_flops()


def test_other_backbones_are_refused_by_name():
    with pytest.raises(ValueError, match="needs a Vision Transformer"):
        streamcl.create("artihippo", backbone=tiny_network())
    with pytest.raises(ValueError, match="needs a Vision Transformer"):
        streamcl.create("artihippo", backbone="resnet32")
    swin = SwinTransformer(8, 1, 3, 0, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4)
    with pytest.raises(ValueError, match="one sequence of tokens"):
        streamcl.create("artihippo", backbone=swin, image_size=8)
