"""A model gets its inputs as its own library would give them."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from helpers import engine_of, samples
from PIL import Image

import streamcl
from benchmarks.tiny_families import save_family
from streamcl.networks import pooling

pytestmark = pytest.mark.usefixtures("fp32")
WHOLE = {"do_resize": False, "do_center_crop": False}


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.MobileViTImageProcessor(**WHOLE),
        lambda: transformers.EfficientNetImageProcessor(
            **WHOLE, include_top=True, rescale_offset=True, rescale_factor=1 / 127.5
        ),
        lambda: transformers.ViTImageProcessor(do_resize=False, image_mean=[0.1, 0.2, 0.3]),
    ],
)
def test_pixels_are_those_of_the_models_processor(processor, tmp_path, monkeypatch):
    save_family("vit", tmp_path)
    (processor := processor()).save_pretrained(tmp_path)
    image, seen = samples(1, side=16)[0][0] * np.array([1, 2, 5], np.uint8), []
    learner = streamcl.create("ncm", backbone=f"hf:{tmp_path}", device="cpu")
    learner.learn_one(image, "a")
    learner.save(tmp_path / "saved")
    learner = streamcl.load(tmp_path / "saved", device="cpu")
    engine_of(learner).network.backbone.model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["pixel_values"]), with_kwargs=True
    )
    learner.predict_one(image)
    wanted = processor(Image.fromarray(image), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(seen[0], wanted, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_a_sentence_encoders_prompt_and_lower_casing_are_applied(includes_prompt, tmp_path):
    save_family("bert", tmp_path, "Text encoder")
    files = {
        "modules.json": [{"path": "", "type": "Transformer"}, {"path": "1", "type": "Pooling"}],
        "1/config.json": {"pooling_mode": "mean", "include_prompt": includes_prompt},
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"q": "q:"}, "default_prompt_name": "q"},
    }
    (tmp_path / "1").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    engine = engine_of(streamcl.create("ncm", backbone=f"hf:{tmp_path}", device="cpu"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, found = tokenizer("q:cat", return_tensors="pt")["input_ids"], engine.inputs.of_words("CAT")
    assert found[found >= 0].tolist() == ids[0].tolist()
    hidden = transformers.AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state
    skipped = 0 if includes_prompt else len(tokenizer("q:")["input_ids"]) - 1
    torch.testing.assert_close(engine.network.backbone.eval()(ids), hidden[:, skipped:].mean(1))


def test_offline_a_file_is_absent_only_where_the_cache_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    model, commit = tmp_path / "models--a--b", "0" * 40
    for path in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (model / path).mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    with pytest.raises(OSError, match="does not say whether it has a modules"):
        pooling.describe_pooling("a/b")
    (model / f".no_exist/{commit}/modules.json").touch()
    assert pooling.describe_pooling("a/b") is None


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirrors_bare_404_means_that_a_file_is_absent(tmp_path, monkeypatch, status):
    def download(*_, **__):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("not found") from cause

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with nullcontext() if status == 404 else pytest.raises(OSError, match="out of reach"):
        assert pooling.describe_pooling("a/b") is None
