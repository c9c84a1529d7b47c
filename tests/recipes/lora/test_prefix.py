"""Blocks that are fixed for good, whose outputs are stored; and layers that rest."""

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, make, samples, state_of, tiny_vit
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget

STREAM = samples(70)
SETTINGS = {"fix_after": 5, "cache_bytes": 9000, "rank": 2, "replay": "uniform", "freezing": True}


def fixed(monkeypatch):
    """The toy's Fisher information is noise, so the first two blocks are given none."""
    monkeypatch.setattr(
        "streamcl.recipes.al_sar.freezing.AdaptiveFreezer.fisher",
        lambda _: torch.tensor([0.0, 0, 1, 1]),
    )
    settings = SETTINGS | {"precision": "fp32", "augment": "none"}
    budget = Budget(updates_per_sample=0.3)
    return make("seq-lora", backbone=tiny_vit(24, 4), budget=budget, settings=settings)


def billed_and_counted(learner, stream):
    before = learner.usage
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        after = feed(learner, stream).usage
    billed = sum(after.flops_by_item[n] - before.flops_by_item[n] for n in ("forward", "backward"))
    return billed, counter.get_total_flops(), after.steps - before.steps


def test_replay_skips_the_fixed_blocks_and_is_billed_for_what_runs(monkeypatch):
    learner = feed(fixed(monkeypatch), STREAM[:20])
    engine = engine_of(learner)
    lower = engine.network.backbone.blocks[1].attn.qkv.adapter.up.weight
    before = lower.clone()
    billed, counted, steps = billed_and_counted(learner, STREAM[20:])
    assert torch.equal(lower, before)
    assert engine.parts.shortcut.depth == 2
    assert billed == pytest.approx(counted, rel=0.01)
    assert steps > 1.4 * 0.3 * 50


def test_stored_outputs_give_the_whole_networks_features(monkeypatch):
    engine = engine_of(feed(fixed(monkeypatch), STREAM))
    network, store, prefix = engine.network, engine.memory.store, engine.parts.shortcut
    batch = engine.memory.replay(torch.arange(70), torch.zeros(70), 70)
    lower, missing = prefix.lower_outputs(network, batch, store)
    with prefix.skipping(network, lower):
        skipping = network.features(batch.fields, False)
    assert missing == 70 - len(prefix.outputs) > 0
    torch.testing.assert_close(skipping, network.features(batch.fields, False), atol=0.05, rtol=0)


def test_it_resumes_exactly_and_forgetting_empties_the_cache(monkeypatch, tmp_path):
    learner = feed(fixed(monkeypatch), STREAM[:40])
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=tiny_vit(24, 4), device="cpu")
    assert state_of(feed(resumed, STREAM[40:])) == state_of(feed(learner, STREAM[40:]))
    for label in learner.classes:
        learner.forget(label=label)
    assert not engine_of(learner).parts.shortcut.outputs.any()


def test_a_backbone_or_a_method_that_cannot_be_fixed_is_refused():
    with pytest.raises(ValueError, match="needs a vision transformer"):
        make("seq-lora", image_size=8, settings=SETTINGS | {"layers": "all"})
    with pytest.raises(ValueError, match="merges no adapters"):
        make("inc-lora", backbone=tiny_vit(), image_size=8, settings=SETTINGS)


def test_resting_layers_save_what_they_are_billed_less_and_none_starves():
    settings = {"resting": 0.5, "muon_rate": 0, "watching": 0, "drift": False, "batch_size": 16}
    learner = make("default", backbone="compact:4", budget=Budget(), settings=settings)
    billed, counted, steps = billed_and_counted(feed(learner, STREAM[:8]), STREAM[8:])
    assert billed == pytest.approx(counted, rel=0.001)
    assert steps > 1.08 * 62 / 4
    assert np.all(engine_of(learner).parts.rester.waits < steps)
