"""A thread's learners share their working memory, so none may read what another left there."""

import numpy as np
import pytest
from helpers import state_of
from test_compiled import BUDGETS, stream

import streamcl
from streamcl.compiled.workspace import _BLOCK, Workspace

WORDS = 2**21
NANS, NOISE = np.full(WORDS, -1), np.random.default_rng(0).integers(2**63, size=WORDS) * 2


def learned(form, target, hidden, leftovers):
    other = Workspace(np.zeros(1000, np.int64))
    other.spare(WORDS, np.int64)
    rows = stream(form, "number" if target == "number" else "class", 330, hidden, flips_at=200)
    odd = {"settings": {"batch_size": 5}, "budget": BUDGETS[2]} if hidden % 2 else {}
    learner = streamcl.create(target=target, backbone=f"mlp:{hidden}", device="cpu", **odd)
    ask = learner.predict_interval_one if target == "number" else learner.predict_proba_one
    said = []
    for number, (x, y) in enumerate(rows):
        if number % 7 == 0:
            other.claim()
            start = _BLOCK.start - _BLOCK.memory.ctypes.data
            _BLOCK.memory[start : start + 8 * WORDS].view(np.int64)[:] = leftovers
        said.append(number and ask(x))
        y = [*range(y + 1)] if target == "labels" else y
        learner.learn_one(x, y, key=number, weight=1 + number % 2 * (number > 100))
    assert learner._session.state.compiled._binding.workspace.nbytes < other.nbytes
    return said, state_of(learner)


@pytest.mark.parametrize("hidden", [24, 7])
@pytest.mark.parametrize("target", ["class", "number", "labels"])
@pytest.mark.parametrize("form", ["vectors", "mixed"])
def test_no_result_depends_on_what_was_left_in_working_memory(form, target, hidden):
    clean = learned(form, target, hidden, 0)
    assert learned(form, target, hidden, NANS) == clean == learned(form, target, hidden, NOISE)
