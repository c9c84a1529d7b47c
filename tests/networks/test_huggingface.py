"""`hf:` backbones, on tiny models saved in the hub's layout."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import engine_of, feed, make, samples, state_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 16,
}
CONFIGS = {
    "dinov2": TINY,
    "vit": TINY | {"intermediate_size": 32},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
}
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]


def save_model(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)
    return model.eval()


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("kind", CONFIGS)
def test_features_are_the_models_own_under_its_normalisation(kind, tmp_path):
    model, (image, label) = save_model(kind, tmp_path), samples(1)[0]
    learner = feed(make("slda", backbone=f"hf:{tmp_path}", budget=None), [(image, label)])
    pixels = torch.from_numpy((image / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    output = model(pixels, **({"interpolate_pos_encoding": True} if kind == "vit" else {}))
    expected = (
        output.pooler_output.flatten() if kind == "resnet" else output.last_hidden_state[0, 0]
    )
    sums = engine_of(learner).byte_budget.tables["head"].sums
    np.testing.assert_allclose(sums[0], expected.detach(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_trains_by_blocks_is_billed_and_loads_without_its_source(kind, tmp_path):
    save_model(kind, tmp_path / "model")
    learner = make("al-sar", backbone=f"hf:{tmp_path / 'model'}", budget=None, freeze_depth=1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, samples(12)).usage
    assert len(engine_of(learner).network.trace.blocks) == (4 if kind == "resnet" else 3)
    assert 0.9 * usage.flops < counter.get_total_flops() <= usage.flops

    learner.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "model")
    resumed = streamcl.load(tmp_path / "saved", device="cpu")
    assert state_of(feed(resumed, samples(8))) == state_of(feed(learner, samples(8)))


def test_the_default_starts_with_a_pretrained_backbone_frozen(tmp_path):
    save_model("dinov2", tmp_path)
    plan = streamcl.create(backbone=f"hf:{tmp_path}", image_size=8).plan
    assert plan == f"kernel on hf:{tmp_path}, frozen"


def test_what_cannot_be_loaded_is_explained(tmp_path):
    with pytest.raises(ValueError, match="cannot load hf:"):
        streamcl.create(backbone=f"hf:{tmp_path}")
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="bert model has no tokenizer"):
        streamcl.create(backbone=f"hf:{tmp_path}")
