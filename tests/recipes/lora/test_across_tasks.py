"""The head that sets tasks against each other, and a base in bf16."""

import numpy as np
import pytest
import torch
from helpers import SHORT_STREAM_SETTINGS, feed, make, samples, state_of, tiny_vit
from torch.nn.functional import normalize, one_hot

from streamcl import Budget
from streamcl.recipes.lora.discriminant import SHRINKAGE, Discriminant


def test_the_discriminants_rows_are_the_whitened_class_means():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(60) % 3
    features = torch.randn(60, 5, generator=generator) + 2 * one_hot(labels, 5)
    (head := Discriminant(5)).grow(3)
    head.observe(features, labels)
    units = normalize(features).numpy()
    means = np.array([units[labels == label].mean(0) for label in range(3)])
    within = np.cov((units - means[labels]).T, bias=True)
    shrunk = (1 - SHRINKAGE) * within + SHRINKAGE * np.trace(within) / 5 * np.eye(5)
    assert head.whitened.numpy() == pytest.approx(means @ np.linalg.inv(shrunk), rel=1e-3, abs=1e-3)


def test_a_base_in_bf16_takes_fewer_bytes_and_learns_just_the_same():
    def taught(base):
        settings = SHORT_STREAM_SETTINGS["seq-lora"] | {"layers": "attention", "precision": "bf16"}
        options = {"backbone": tiny_vit(), "budget": Budget(updates_per_sample=0.2)}
        return feed(make("seq-lora", settings=settings | base, **options), samples(20))

    halved, whole = taught({}), taught({"base_precision": "fp32"})
    image = samples(1)[0][0]
    assert halved.predict_proba_one(image) == whole.predict_proba_one(image)
    assert len(state_of(halved)) < 0.9 * len(state_of(whole))
