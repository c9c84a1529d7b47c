"""The fast prediction path against a plain `eval()` pass."""

import copy

import numpy as np
import pytest
import timm
import torch
from helpers import engine_of, feed, image_of, make, samples, tiny_network
from torch import nn

from streamcl import Budget
from streamcl.data.dataset import Dataset
from streamcl.experiment.evaluation.examiner import Examiner
from streamcl.networks.builtin import compact, resnet32
from streamcl.networks.folding import Folded
from streamcl.networks.layers import Gelu, HalvingMaxPool, MeanPool
from streamcl.networks.trace import trace_backbone
from streamcl.samples.images import Images


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), wiring

    def forward(self, x):
        return self.wiring(self.conv, self.norm, x)


def hooked():
    module = Wired(lambda conv, norm, x: norm(conv(x)))
    module.conv.register_forward_hook(lambda _, __, out: out.relu())
    return module


MODULES = {
    "resnet32": (resnet32, 33),
    "compact, whose first norm follows a pool": (lambda: compact(4, (16, 16)), 5),
    "timm": (lambda: timm.create_model("resnet10t", num_classes=0), 14),
    "with a bias": (lambda: Wired(lambda conv, norm, x: norm(conv(x))), 1),
    "read twice": (lambda: Wired(lambda conv, norm, x: norm(y := conv(x)) + y), 0),
    "changed in place": (lambda: Wired(lambda conv, norm, x: norm(conv(x).relu_())), 0),
    "shared convolution": (lambda: Wired(lambda conv, norm, x: conv(norm(conv(x)))), 0),
    "shared norm": (lambda: Wired(lambda conv, norm, x: norm(conv(norm(x)))), 0),
    "hooked": (hooked, 0),
}


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_folding_changes_no_output(name):
    torch.manual_seed(0)
    build, count = MODULES[name]
    module, x = build(), torch.randn(3, 3, 16, 16)
    for norm in (layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.running_var.uniform_(0.5, 2)
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.uniform_(-1, 1)
    pairs = [
        tuple(map(module.get_submodule, p)) for p in trace_backbone(module, (16, 16), 2).foldable
    ]
    assert len(pairs) == count
    if not pairs:
        return
    expected = module.eval()(x)
    with Folded(pairs, torch.float32).refresh().applied():
        torch.testing.assert_close(module(x), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(module(x), expected)


@pytest.mark.parametrize("size", [(4, 6), (5, 3), (1, 1)])
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (Gelu(), nn.GELU()),
        (MeanPool(), nn.AdaptiveAvgPool2d(1)),
        (HalvingMaxPool(), nn.MaxPool2d(2, ceil_mode=True)),
    ],
)
def test_the_faster_layers_equal_the_stock_ones(ours, stock, size):
    x = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    x = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(ours(x), stock(x))
    gradients = (torch.autograd.grad(f(x.requires_grad_()).sin().sum(), x) for f in (ours, stock))
    torch.testing.assert_close(*gradients)


@pytest.mark.usefixtures("fp32")
def test_batches_of_mixed_shapes_keep_their_order(monkeypatch):
    monkeypatch.setattr(Images, "prediction_rows", lambda kind: 5)
    learner = feed(make(budget=Budget(updates_per_sample=1)), samples(100) * 2)
    rng = np.random.default_rng(0)
    images = [image_of(index % 4, rng, side) for index, side in enumerate((8, 4, 20) * 12)]
    answers = learner.predict_many(images)
    assert answers == [learner.predict_one(image) for image in images]
    assert len(set(answers)) > 2


class Caching(nn.Module):
    """Keeps a tensor that it made for the last batch size, as some position tables do."""

    scale = torch.ones(0)

    def forward(self, x):
        if len(self.scale) != len(x):
            self.scale = x.new_ones(len(x), 1)
        return x * self.scale


def test_a_tensor_cached_while_predicting_can_be_trained_with():
    module = tiny_network().append(Caching())
    learner = feed(make(backbone=module, settings={"weight_average": 0}), samples(10))
    learner.predict_many([image for image, _ in samples(16)])
    assert learner.usage.steps < feed(learner, samples(10)).usage.steps


class CountedImages(Dataset):
    def sample(self, index):
        self.source.append(index)
        return samples(len(self))[index][0]


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize(
    ("method", "options", "fixed"),
    [
        ("slda", {}, True),
        ("er", {"backbone": tiny_network().requires_grad_(False)}, True),
        ("er", {"freeze_depth": 3}, False),  # its batch norm's statistics still move
        ("default", {}, False),
    ],
)
def test_test_images_are_decoded_once_and_fixed_features_computed_once(method, options, fixed):
    stream = samples(24)
    test = CountedImages.of([], [label for _, label in stream])
    examiner, learner, embedded = Examiner(test), make(method, **copy.deepcopy(options)), []
    for asked in (np.arange(0, 24, 2), np.arange(24), np.arange(0), np.arange(5, 9)):
        backbone = engine_of(feed(learner, stream)).weights.serving_network.backbone
        with backbone.register_forward_hook(lambda _, __, out: embedded.append(len(out))):
            answers = [learner.classes[index] for index in examiner.answers(learner, asked)]
        assert answers == learner.predict_many(stream[index][0] for index in asked)
    assert sorted(test.source) == list(range(24))
    assert sum(embedded) == (24 if fixed else 40)
