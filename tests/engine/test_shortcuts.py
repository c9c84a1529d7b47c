"""The paths that skip a step give what those give."""

import numpy as np
import pytest
import torch
from helpers import engine_of, events, feed, samples, state_of
from torch import nn

import streamcl
from streamcl.networks.flat import flattened


def test_one_dict_gets_the_answer_that_it_gets_in_a_batch():
    learner = feed(streamcl.create(device="cpu"), stream := events(100))
    xs = [x for x, _ in stream[:5]] + [{"new": 1.0}]
    batch = np.array(
        [[*shares.values()] for _, shares in learner._session.answers(xs, None, 0.0, in_full=True)]
    )
    singly = [list(learner.predict_proba_one(x).values()) for x in xs]
    assert batch == pytest.approx(np.array(singly), abs=1e-5)


def test_a_dict_that_is_changed_between_predicting_and_learning_is_read_again():
    reused, plain, x = streamcl.create(), streamcl.create(), {}
    for given, y in events(30):
        reused.predict_one(x)
        x.update(given)
        reused.learn_one(x, y)
        plain.learn_one(dict(reversed(given.items())), y)
    assert state_of(reused) == state_of(plain)


def stock_layers():
    twice = nn.Conv2d(4, 4, 3, padding="same", dilation=2)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)),
        *(nn.ReLU(), twice, nn.Dropout(), twice, nn.BatchNorm2d(4, affine=False), nn.SiLU()),
        *(nn.Conv2d(4, 8, 3, 2, 2, dilation=2, groups=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)),
    )


def test_a_layer_with_a_hook_is_called_as_it_is():
    (module := stock_layers())[1].register_forward_hook(lambda _, __, out: -out)
    assert flattened(stock_layers(), None)
    assert flattened(module, None) is None


@pytest.mark.parametrize("backbone", ["compact:8", "small", "resnet32", stock_layers])
@pytest.mark.parametrize("folds", [True, False])
def test_the_prepared_predictor_follows_every_change_and_is_counted(backbone, folds, monkeypatch):
    monkeypatch.setattr("streamcl.engine.loop.PREPARED_SHARE", 0.04 * folds)
    budget = streamcl.Budget(updates_per_sample=0.25, memory="64MiB")
    settings = {"precision": "fp32", "batch_size": 4}
    backbone = backbone() if callable(backbone) else backbone
    learner = streamcl.create(backbone=backbone, budget=budget, device="cpu", settings=settings)
    stream = samples(18, side=16)
    for x, y in stream:
        learner.learn_one(x, y)
        predictor = engine_of(learner).schedule.predictor(None)
        with torch.no_grad():
            plain = predictor.network({"inputs": torch.tensor(x[None])}, training=False).numpy()
        assert predictor.outputs([x]) == pytest.approx(plain, abs=1e-4, rel=1e-4)
    assert all(engine_of(learner).weights.flat.values())
    assert ("predictor" in learner.usage.nbytes_by_item) == folds
