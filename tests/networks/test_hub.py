"""Real pretrained models, downloaded from the Hugging Face hub."""

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import feed, from_hub, samples
from safetensors.torch import load_file
from torch.nn.functional import normalize

import streamcl

TEXTS = [
    ("The striker scored twice in the second half.", "sport"),
    ("Shares fell after the bank cut its profit forecast.", "business"),
    ("She won the tennis final in three sets.", "sport"),
    ("The company's quarterly revenue beat expectations.", "business"),
]
SETTINGS = {"batch_size": 4, "segment_samples": 8, "precision": "fp32"}


@pytest.mark.slow
def test_dinov2_learns_and_peft_gives_its_probabilities(tmp_path):
    name, stream = "facebook/dinov2-small", samples(20, classes=2, side=28)
    learner = streamcl.create("tree-sar", backbone=from_hub(name), image_size=28, settings=SETTINGS)
    feed(learner, stream).export(tmp_path)
    image, label = stream[-1]
    assert learner.predict_one(image) == label

    model = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(name), tmp_path)
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    output = model(pixel_values=torch.from_numpy(pixels).float().permute(2, 0, 1)[None])
    head = load_file(tmp_path / "head.safetensors")["weight"]
    logits = 20 * normalize(output.last_hidden_state[:, 0]) @ normalize(head).T
    expected = np.log(list(learner.predict_proba_one(image).values()))
    np.testing.assert_allclose(logits[0].log_softmax(0).detach(), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "google-t5/t5-small"])
@pytest.mark.slow
def test_a_text_model_tells_topics_apart(name):
    learner = streamcl.create(
        "o-lora",
        backbone=from_hub(name),
        budget=streamcl.Budget(updates_per_sample="1/4"),
        max_tokens=16,
        settings=SETTINGS,
    )
    unseen = ["The goalkeeper won the cup final for his team.", "Investors sold the firm's stock."]
    assert feed(learner, TEXTS * 4).predict_many(unseen) == ["sport", "business"]
