"""The paths that skip a step give what those give."""

import numpy as np
import pytest
import torch
from helpers import engine_of, events, feed, samples, state_of

import streamcl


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


@pytest.mark.parametrize("backbone", ["compact:8", "small", "resnet32"])
@pytest.mark.parametrize("folds", [True, False])
def test_the_prepared_predictor_follows_every_change_and_is_counted(backbone, folds, monkeypatch):
    monkeypatch.setattr("streamcl.engine.loop.PREPARED_SHARE", 0.04 * folds)
    budget = streamcl.Budget(updates_per_sample=0.25, memory="64MiB")
    settings = {"precision": "fp32", "batch_size": 4}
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
