import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import engine_of, feed, make, samples, state_of, tiny_network
from torch import nn

import streamcl
from streamcl.networks.trace import trace_backbone

BUDGET = streamcl.Budget(updates_per_sample=0.5)


def block_names(module):
    return [block.name for block in trace_backbone(module, (32, 32), 2).blocks]


def test_a_norm_joins_the_block_before_it():
    blocks = trace_backbone(tiny_network(), (8, 8), 2).blocks
    assert [block.parameters for block in blocks] == [
        ("0.weight", "1.weight", "1.bias"),
        ("3.weight", "3.bias"),
        ("8.weight", "8.bias"),
    ]


def test_a_resnet_splits_into_its_residual_blocks():
    layers = [f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)]
    assert block_names(timm.create_model("resnet18", num_classes=0)) == ["conv1", *layers]
    assert block_names(torchvision.models.resnet18()) == ["conv1", *layers, "fc"]


class Homemade(nn.Module):
    """Declared out of order, for grey images, with an unused layer, a branch and a `.view`."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4 * 6 * 6, 5)
        self.unused = nn.Linear(2, 2)
        self.first = nn.Conv2d(1, 4, 3)

    def forward(self, x):
        x = self.first(x / 2 if x.max() > 100 else x)
        return self.last(x.view(len(x), -1))


def test_a_homemade_module_is_ordered_by_use_and_trains():
    assert [block.name for block in trace_backbone(Homemade(), (8, 8), 2).blocks] == [
        "first",
        "last",
    ]
    usage = feed(make(backbone=Homemade(), budget=BUDGET), samples(20)).usage
    assert usage.steps >= 9
    assert usage.nbytes_by_item["samples"] == 64 * usage.memory_slots


@pytest.mark.parametrize("method", ["al-sar", "balanced-er"])
@pytest.mark.parametrize("module", [nn.Identity(), tiny_network().requires_grad_(False)])
def test_a_backbone_with_nothing_to_train_still_trains_the_head(method, module):
    usage = feed(make(method, backbone=module, budget=BUDGET), samples(60)).usage
    assert usage.steps >= 25
    assert 0 < usage.flops_by_item["backward"] <= usage.flops_by_item["forward"]


@pytest.mark.parametrize(
    ("prepare", "moves"),
    [
        (lambda module: module.eval(), True),
        (lambda module: module[1].eval(), False),
        (lambda module: module[1].requires_grad_(False), False),
    ],
)
def test_a_norm_that_the_user_froze_keeps_its_statistics(prepare, moves):
    module = tiny_network()
    prepare(module)
    learner = make(backbone=module, budget=BUDGET)
    for image, label in samples(10):
        learner.predict_one(image)
        learner.learn_one(image, label)
    assert (
        learner._session.state.snapshot()["state"]["network"]["backbone.1.running_mean"].any()
        == moves
    )


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext"])
def test_timm_models_take_the_first_images_size_and_resume(name, tmp_path):
    stream = samples(8, side=32)
    learner = feed(make(backbone=f"timm:{name}", budget=BUDGET), stream[:4])
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", device="cpu")
    assert state_of(feed(resumed, stream[4:])) == state_of(feed(learner, stream[4:]))
    assert learner.usage.steps >= 3


def test_only_a_tagged_name_is_pretrained_and_loading_downloads_nothing(monkeypatch, tmp_path):
    asked, create_model = [], timm.create_model

    def recording(name, pretrained, **options):
        asked.append(pretrained)
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", recording)
    make(backbone="timm:test_resnet", budget=None)
    make(backbone="timm:test_resnet.r160_in1k", budget=None).save(tmp_path / "saved")
    streamcl.load(tmp_path / "saved")
    assert asked == [False, True, False]


def test_a_module_that_does_not_fit_is_explained_and_can_try_again():
    learner = make(backbone=nn.Sequential(nn.Flatten(), nn.Linear(192, 4)))
    with pytest.raises(ValueError, match="cannot take these images. 9×9 colour: mat1"):  # noqa: RUF043
        learner.learn_one(np.zeros((9, 9, 3), np.uint8), "a")
    assert feed(learner, samples(5)).usage.samples == 5
    with pytest.raises(ValueError, match="N×D features"):
        make(backbone=nn.Flatten(2), image_size=8)


def test_built_in_networks_run_channels_last():
    learner = feed(make(backbone="small", budget=None), samples(1))
    weight = engine_of(learner).network.backbone.block2[0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last)
