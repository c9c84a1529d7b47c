import numpy as np
import pytest
import timm
import torch
from timm.models import Beit, SwinTransformer, VisionTransformer
from torch import nn

from streamcl.networks.builtin import resnet32
from streamcl.networks.trace import pool_features, trace_backbone
from streamcl.recipes.al_sar import probe as probe_module
from streamcl.recipes.al_sar.probe import GradientProbe

TRANSFORMER = {"img_size": 32, "num_classes": 0, "embed_dim": 16}
MODELS = {
    "odd convolutions": lambda: nn.Sequential(
        nn.Conv2d(3, 6, (3, 5), stride=(2, 1), padding=(0, 2)),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, 12, 3, dilation=2, groups=3, padding="same"),
        nn.Conv2d(12, 12, 3, stride=2, groups=12),
        nn.Conv2d(12, 4, 3, padding=1, padding_mode="reflect"),
    ),
    "resnet": lambda: timm.create_model("test_resnet", num_classes=0, zero_init_last=False),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=0),
    "vit": lambda: VisionTransformer(patch_size=8, depth=2, num_heads=2, **TRANSFORMER),
    "beit": lambda: Beit(patch_size=8, depth=2, num_heads=2, **TRANSFORMER),
    "swin": lambda: SwinTransformer(depths=(2, 1), num_heads=(2, 2), window_size=2, **TRANSFORMER),
}


def probe_of(module, rows=3):
    return GradientProbe(module, trace_backbone(module, (32, 32), rows), np.random.default_rng(0))


@pytest.mark.parametrize("layers", [4, 1000])  # Version 1 checkpoints probe every layer.
@pytest.mark.parametrize("name", MODELS)
def test_rows_equal_one_backward_pass_a_sample(name, layers, monkeypatch):
    monkeypatch.setattr(probe_module, "PROBED_LAYERS", layers)
    monkeypatch.setattr(probe_module, "MIN_COORDINATES", 400)
    torch.manual_seed(0)
    module = MODELS[name]().to(memory_format=torch.channels_last).eval()
    probe, images = probe_of(module), torch.randn(3, 3, 32, 32)

    def backward(batch):
        module.zero_grad()
        pool_features(module(batch), len(batch)).sin().sum().backward()

    with probe.recording() as gradients:
        backward(images)
    assert (gradients != 0).float().mean() > 0.2
    for row, image in zip(gradients, images, strict=True):
        backward(image[None])
        places = zip(probe.layer_indices, probe.weight_indices, strict=True)
        expected = torch.stack([probe.layers[i].module.weight.grad.flatten()[j] for i, j in places])
        torch.testing.assert_close(
            row, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())
        )


def test_it_reads_a_twentieth_of_a_percent_and_skips_frozen_blocks():
    probe = probe_of(resnet32())
    assert probe.coordinates == 232
    blocks = np.array([probe.layers[index].block for index in probe.layer_indices])
    assert set(blocks) == {4, 8, 11, 15}
    assert len(set(probe.layer_indices)) == 4
    sketch = probe.sketch(torch.zeros(3, 232), depth=11)
    assert sketch.first_live == (blocks < 11).sum()
    # The last five blocks have 8×8 outputs.
    assert probe.flops(11) == 2 * 3 * 64 * sketch.gradients.shape[1]
