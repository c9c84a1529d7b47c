"""What the adapter methods share: wrapping, merging, segments and prices."""

import numpy as np
import pytest
import timm
import torch
from helpers import ADAPTERS, engine_of, feed, image_of, samples, state_of, tiny_network, tiny_vit
from replay import taped
from tiny_models import adapting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.engine.segments import BurstSegments
from streamcl.networks.heads import CosineHead
from streamcl.networks.low_rank import matching_layers
from streamcl.samples.kind import INPUTS

STREAM = samples(90, classes=6)
IMAGES = torch.from_numpy(np.stack([image for image, _ in STREAM[::9]]))


@pytest.mark.parametrize(
    ("wanted", "count"), [("attention", 3), ("all", 12), ("fc1, attn.proj,", 6), ("0.mlp.fc2", 1)]
)
def test_layers_are_matched_by_the_end_of_their_names(wanted, count):
    assert len(matching_layers(tiny_vit(), wanted)) == count


@pytest.mark.parametrize(
    ("backbone", "settings", "cause"),
    [
        (lambda: "resnet32", {}, "matches no linear layer.*It has none"),
        (tiny_network, {}, "Set layers to all, or to some of: 8"),
        (tiny_vit, {"layers": "qkv,kv"}, "'kv' matches no linear layer.*qkv, proj, fc1, fc2"),
        (lambda: timm.models.Beit(8, 4, embed_dim=8, depth=1, num_heads=2), {}, "never calls"),
    ],
)
def test_matching_no_layer_is_an_error(backbone, settings, cause):
    with pytest.raises(ValueError, match=cause):
        streamcl.create("seq-lora", backbone=backbone(), image_size=8, settings=settings)


@pytest.mark.parametrize("method", ADAPTERS)
def test_only_merges_change_the_backbone(method):
    module = engine_of(feed(adapting(method), STREAM)).network.backbone
    held = module.state_dict()
    for name, original in tiny_vit().state_dict().items():
        merged = held.get(name.removesuffix("weight") + "adapter.merged")
        if merged is None:
            assert torch.equal(held[name], original)
        else:
            assert merged.any()
            torch.testing.assert_close(held[name] - merged, original)


@pytest.mark.parametrize("average", [0, 0.9])
@pytest.mark.parametrize("method", ADAPTERS)
def test_a_boundary_leaves_the_outputs_unchanged(method, average):
    state = engine_of(feed(adapting(method, weight_average=average), STREAM))
    before = state.weights.serving_network({INPUTS: IMAGES}, False)
    state.ledger.advance(10**9)
    state.schedule.renew()
    torch.testing.assert_close(
        state.weights.serving_network({INPUTS: IMAGES}, False), before, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("depth", [0, 2, 3])
@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.slow
def test_the_bill_is_what_torch_counts_and_a_little_more(method, depth):
    learner = adapting(method, freeze_depth=depth, segment_samples=30)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, STREAM[:40]).usage
    assert 0.95 * usage.flops < counter.get_total_flops() <= usage.flops <= usage.flop_budget
    assert (usage.flops_by_item["trials"] > 0) == (method == "lb-cl")


def test_a_frozen_base_and_frozen_blocks_save_their_backward_passes():
    full = engine_of(feed(streamcl.create("er", backbone=tiny_vit(), image_size=8), STREAM))
    costs = engine_of(adapting("tree-sar")).network.trace.backward_by_depth
    assert costs[0] < 0.6 * full.network.trace.backward_by_depth[0]
    assert costs[3] == 0 < costs[2] < costs[0] / 3


@pytest.mark.parametrize("method", ADAPTERS[1:])
@pytest.mark.slow
def test_bytes_and_an_updates_price_stay_put_over_100_segments(method):
    kept = {} if method == "inc-lora" else {"kept_segments": 4}
    learner, stream = adapting(method, 0.2, segment_samples=10, **kept), samples(40) * 30
    early, price = (
        feed(learner, stream[:80]).usage,
        engine_of(learner).schedule.train_step.prices.flops_by_depth,
    )
    late, engine = feed(learner, stream[80:]).usage, engine_of(learner)
    assert engine.parts.segments.closed > 100
    assert (late.nbytes_by_item, engine.schedule.train_step.prices.flops_by_depth) == (
        early.nbytes_by_item,
        price,
    )
    assert late.steps > 150
    assert late.nbytes_by_item["adapters"] > 0


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("o-lora", {"replay": "fresh", "segments": "new-classes"}),
        ("lb-cl", {"replay": "sar", "freezing": True, "injection": "triplets"}),
        ("inc-lora", {"replay": "uniform", "admission": "reservoir", "weight_average": 0.9}),
        ("tree-sar", {"arm": "random", "tree_depth": 0}),
    ],
)
@pytest.mark.slow
def test_any_mix_of_parts_resumes_exactly_and_replays_as_graphs(method, settings, tmp_path):
    feed(adapting(method, **settings), STREAM[:45]).save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=tiny_vit(), device="cpu")
    graphed = adapting(method, **settings)
    taped(graphed)
    assert state_of(feed(resumed, STREAM[45:])) == state_of(feed(graphed, STREAM))


def test_task_ids_set_the_boundaries_and_short_tasks_do_not_starve_updates():
    learner = adapting("lb-cl", segment_samples=5)
    for position, (image, label) in enumerate(STREAM):
        learner.learn_one(image, label, task=position // 45)
    assert engine_of(learner).parts.adapter.closed == 1
    steps = learner.usage.steps
    for position, (image, label) in enumerate(STREAM):
        learner.learn_one(image, label, task=position % 2)
    assert learner.usage.steps > steps + 10


def test_a_burst_of_new_classes_ends_a_segment_and_a_lone_one_does_not():
    segments = BurstSegments(20)
    segments.grow(16)
    labels = [0, 1] * 50 + [2] * 100 + [3, 4, 5] * 20
    assert [n for n, label in enumerate(labels) if segments.opens_with(label, None)] == [201]


def test_a_head_row_starts_from_its_first_batch_and_sits_out_until_then():
    head = CosineHead(2)
    head.grow(3)
    head.start_rows(torch.tensor([[3.0, 0], [0, 2], [0, -5]]), torch.tensor([0, 0, 1]))
    head.start_rows(torch.tensor([[1.0, 1]]), torch.tensor([1]))
    assert head.weight.tolist() == [[0.5, 0.5], [0, -1], [0, 0]]
    logits = head.padded(torch.tensor([[0.0, 7]]), torch.ones(3, dtype=torch.bool))
    assert logits[0].tolist() == pytest.approx([20 / 2**0.5, -20, -1e9])


def test_without_replay_the_classes_of_ended_segments_keep_their_rows():
    learner, rng = adapting("inc-lora"), np.random.default_rng(0)

    def learn_task(task, classes):
        labels = classes * 20
        learner.learn_many([image_of(index, rng) for index in labels], labels, task=task)
        return engine_of(learner).network.head.weight[:2].clone()

    learn_task(0, [0, 1])
    assert torch.equal(learn_task(1, [2, 3]), learn_task(2, [4, 5]))


@pytest.mark.parametrize(
    ("backbone", "budget", "settings", "trains"),
    [
        (tiny_vit, Budget("10M"), None, True),
        (tiny_vit, Budget("10M"), {"precision": "fp32", "watching": False, "drift": False}, True),
        (tiny_vit, Budget("10M"), {"rank": 0}, False),
        (tiny_vit, Budget("300K"), None, False),
        (tiny_vit, Budget("10M", "155KiB"), None, False),
        (tiny_vit, Budget(updates_per_sample=4), None, True),
        (lambda: tiny_network()[:-1], Budget("1G"), None, False),
    ],
)
def test_the_default_takes_adapters_where_they_are_paid_for(
    backbone, budget, settings, trains, tmp_path
):
    module = backbone().requires_grad_(False)
    streamcl.create(backbone=module, budget=budget, settings=settings).save(tmp_path / "saved")
    learner = feed(streamcl.load(tmp_path / "saved", backbone=module), STREAM[:30])
    assert learner.plan.split()[0] == "kernel"
    assert (learner.usage.steps > 0, learner.usage.flops_by_item["backward"] > 0) == (True, trains)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize("method", ADAPTERS)
def test_on_cuda_a_vit_learns_across_boundaries(method):
    learner = feed(adapting(method, 1, "cuda", precision="auto"), samples(100) * 2)
    rng = np.random.default_rng(5)
    assert learner.predict_many(image_of(i, rng) for i in range(4)) == ["c0", "c1", "c2", "c3"]
