"""Exported folders give the learner's probabilities, with no streamcl in the loop."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from helpers import feed, make, samples, state_of, tiny_vit
from safetensors.torch import load_file
from tiny_models import adapting, save_text_model, texts
from tokenizers import Tokenizer
from torch.nn.functional import normalize

import streamcl
from streamcl.command.cli import main

STREAM = samples(70)


def assert_same_answers(learner, sample, features, folder):
    card = json.loads((folder / "streamcl.json").read_text())
    head = load_file(folder / "head.safetensors")["weight"]
    logits = card["logit_scale"] * normalize(features) @ normalize(head).T
    expected = learner.predict_proba_one(sample)
    assert (card["format_version"], card["labels"]) == (2, list(expected))
    np.testing.assert_allclose(
        logits[0].log_softmax(0).detach(), np.log(list(expected.values())), atol=1e-3
    )


@pytest.mark.parametrize("kind", ["peft", "merged"])
@pytest.mark.parametrize("method", ["seq-lora", "o-lora", "lb-cl", "tree-sar"])
def test_a_vit_with_fused_layers(method, kind, tmp_path):
    learner, image = feed(adapting(method), STREAM), STREAM[-1][0]
    before = state_of(learner)
    learner.export(tmp_path, format=kind)
    assert state_of(learner) == before
    model = tiny_vit().eval()
    if kind == "peft":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    else:
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    card = json.loads((tmp_path / "streamcl.json").read_text())
    pixels = torch.from_numpy((image / 255 - card["mean"]) / card["std"]).float()
    assert_same_answers(learner, image, model(pixels.permute(2, 0, 1)[None]), tmp_path)


@pytest.mark.parametrize("kind", ["peft", "merged"])
@pytest.mark.parametrize("model_type", ["t5", "llama"])
def test_a_text_model_by_the_command(model_type, kind, tmp_path):
    source, saved, out = tmp_path / "model", tmp_path / "saved", tmp_path / "new" / "out"
    settings = {"rank": 2, "segment_samples": 30, "learning_rate": 0.01, "precision": "fp32"}
    learner = streamcl.create(
        "inc-lora", backbone=save_text_model(model_type, source), max_tokens=8, settings=settings
    )
    feed(learner, texts(100, np.random.default_rng(0))).save(saved)
    outcome = CliRunner().invoke(main, ["export", str(saved), str(out), "--format", kind])
    assert outcome.exit_code == 0, outcome.output
    loader = transformers.T5EncoderModel if model_type == "t5" else transformers.AutoModel
    model = loader.from_pretrained(source if kind == "peft" else out)
    if kind == "peft":
        model = peft.PeftModel.from_pretrained(model, out)
    ids = torch.tensor([Tokenizer.from_file(str(out / "tokenizer.json")).encode("red cat").ids])
    features = model(input_ids=ids).last_hidden_state.mean(1)
    assert_same_answers(learner, "red cat", features, out)


def test_the_method_chooses_the_format_where_none_is_given(tmp_path):
    feed(adapting("seq-lora"), STREAM[:5]).export(tmp_path / "peft")
    feed(streamcl.create(), [([1.0], "a"), ([2.0], "b")]).export(tmp_path / "onnx")
    for name in ("peft", "onnx"):
        assert json.loads((tmp_path / name / "streamcl.json").read_text())["format"] == name


def test_what_cannot_be_exported_is_explained_and_nothing_is_overwritten(tmp_path):
    with pytest.raises(ValueError, match="only adapter methods export as peft, and this is er"):
        feed(make("er"), STREAM[:5]).export(tmp_path, format="peft")
    learner = adapting("seq-lora")
    with pytest.raises(ValueError, match="learned nothing"):
        learner.export(tmp_path)
    with pytest.raises(ValueError, match="Choose from: peft, merged, onnx"):
        feed(learner, STREAM[:5]).export(tmp_path, format="zip")
    (tmp_path / "mine").touch()
    with pytest.raises(FileExistsError, match="not an empty folder"):
        learner.export(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
