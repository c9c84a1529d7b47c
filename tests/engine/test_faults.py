"""Updates that are not finite, and interrupts."""

import copy
import itertools
import linecache
import signal
import sys

import pytest
import torch
from helpers import engine_of, events, feed, make, samples, state_of, tiny_network

import streamcl

STREAM = samples(40)


def is_finite(learner):
    return all(t.isfinite().all() for t in engine_of(learner).network.state_dict().values())


def test_one_update_that_is_not_finite_is_skipped_and_counted():
    module, calls = tiny_network(), itertools.count()
    learner = feed(make("al-sar", backbone=module), STREAM[:20])
    first = engine_of(learner).network.backbone[0]
    first.register_forward_hook(lambda _, __, y: y * torch.inf if next(calls) == 1 else y)
    usage = feed(learner, STREAM[20:]).usage
    assert (usage.skipped_steps, is_finite(learner)) == (1, True)
    assert sum(learner.predict_proba_one(STREAM[0][0]).values()) == pytest.approx(1)


@pytest.mark.parametrize(("method", "stream"), [("er", STREAM * 3), ("default", events(200))])
def test_when_that_lasts_it_is_an_error_and_the_weights_are_finite(method, stream):
    rate = 1e10 if method == "er" else 1e30
    learner = streamcl.create(method, settings={"learning_rate": rate})
    with pytest.raises(streamcl.DivergedError, match="lower the learning rate"):
        feed(learner, stream)
    assert learner.usage.skipped_steps >= 10
    assert is_finite(learner)


def interrupted(learner, sample, line, interrupt):
    """Returns whether the call had that many lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "streamcl" not in frame.f_code.co_filename or "interrupts" in frame.f_code.co_filename:
            return None
        # As that block ends, the signal is still held, so nothing can be raised there.
        is_held = "with uninterrupted" in linecache.getline(
            frame.f_code.co_filename, frame.f_lineno
        )
        if event == "line" and not is_held and next(lines) == line:
            interrupt()
        return trace

    sys.settrace(trace)
    try:
        learner.learn_one(*sample)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def raise_it():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [raise_it, lambda: signal.raise_signal(signal.SIGINT)])
@pytest.mark.parametrize("method", ["default", "slda"])
@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_a_usable_learner(method, interrupt):
    """The sample brings a seventeenth class, so every table grows."""
    image, before = STREAM[0][0], signal.signal(signal.SIGINT, signal.default_int_handler)
    original = feed(make(method), [(image, n % 16) for n in range(19)])
    for line in itertools.count(step=23):
        if not interrupted(learner := copy.deepcopy(original), (image, 16), line, interrupt):
            break
        assert list(learner.predict_proba_one(image)) == learner.classes
        feed(learner, [(image, 17), (image, 16), (image, 0)])
        assert len(learner.predict_proba_one(image)) == 18
        assert state_of(learner)
    assert line > 200
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
