"""What every method promises, ours and yours, checked on a small network and a short stream."""

import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_choice
from streamcl.recipes.registry import methods
from streamcl.testing.subjects import SUBJECTS, Subject, feed, state_of

#: Labels and counters are billed, and not held as tensors.
_UNHELD_NBYTES = 2048


def tensor_nbytes(root: object) -> int:
    """The bytes behind every tensor and array that can be reached from `root`.

    The compiled path holds no state. Its few tables of addresses count as Python's overhead.
    """
    found, seen, pending = {}, set(), [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            _require(item.grad_fn is None, "a kept tensor holds an autograd graph; detach it")
            found[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
            pending.append(item.grad)
        elif isinstance(item, np.ndarray):
            found[id(item)] = item.nbytes if item.base is None else 0
            pending.append(item.base)
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set):
            pending.extend(item)
        elif isinstance(item, nn.Module) or any(
            kind.__module__.startswith("streamcl") for kind in type(item).__mro__
        ):
            own = getattr(item, "__dict__", {})
            pending.extend(value for name, value in own.items() if name != "compiled")
    return sum(found.values())


def it_learns(subject: Subject) -> None:
    learner, questions, expected = subject.taught()
    answers = learner.predict_many(questions)
    _require(answers == expected, f"on a plain lesson it answers {answers}, and not {expected}")


def the_seed_alone_decides(subject: Subject) -> None:
    def generators() -> object:
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    before, state = generators(), state_of(feed(subject.make(), subject.stream))
    _require(generators() == before, "it draws from a global generator")
    _require(state == subject.unbroken, "two runs with one seed differ")


def resuming_equals_an_unbroken_run(subject: Subject) -> None:
    learner, start = subject.make(), 0
    for stop in (0, 1, subject.length * 137 // 200, subject.length * 19 // 20):
        with tempfile.TemporaryDirectory() as folder:
            feed(learner, subject.stream[start:stop]).save(path := Path(folder, "saved"))
            learner, start = subject.loaded(path), stop
    same = state_of(feed(learner, subject.stream[start:])) == subject.unbroken
    _require(same, "a resumed run differs; list all state in arrays or class_arrays")


def prediction_changes_nothing(subject: Subject) -> None:
    learner = subject.make()
    for x, y in subject.stream:
        usage = learner.usage
        if learner.classes:
            probabilities = learner.predict_proba_one(x)
            _require(list(probabilities) == learner.classes, "a label has no probability")
            _require(abs(sum(probabilities.values()) - 1) < 1e-9, "they do not sum to 1")
        if usage.samples % 10 == 0:
            learner.predict_many(x for x, _ in subject.stream[:3])
        _require(learner.usage == usage, "predicting changes the ledger")
        learner.learn_one(x, y)
    _require(state_of(learner) == subject.unbroken, "predicting changes what is learned")


def learn_many_equals_a_loop(subject: Subject) -> None:
    learner = subject.make()
    third = subject.length // 3
    for part in (subject.stream[:third], subject.stream[third:]):
        learner.learn_many(np.array([x for x, _ in part]), np.array([y for _, y in part]))
    _require(state_of(learner) == subject.unbroken, "learn_many differs from a loop")


def budgets_hold_at_every_sample(subject: Subject) -> None:
    """Checked from outside: by torch's operator counter, and by the tensors really held."""
    learner = subject.eager().make(Budget(subject.short_rate, subject.cap))
    with subject.countable(), FlopCounterMode(display=False) as counter:
        for count, (x, y) in enumerate(subject.stream, start=1):
            learner.learn_one(x, y)
            usage, counted, held = learner.usage, counter.get_total_flops(), tensor_nbytes(learner)
            _require(counted <= usage.flops, f"{counted} FLOPs ran, and {usage.flops} were billed")
            _require(
                usage.flops <= usage.flop_budget == subject.short_rate * count, "it overspends"
            )
            billed = usage.nbytes
            _require(
                0 <= billed - held < _UNHELD_NBYTES, f"it holds {held} bytes, and bills {billed}"
            )
            _require(billed <= usage.peak_nbytes <= subject.cap, "it passes the cap on bytes")
    _require(
        usage.flop_budget - usage.flops < 6 * subject.short_rate, "it leaves its budget unspent"
    )
    visible = usage.flops - usage.flops_by_item["watching"]  # much of which runs in numpy
    _require(counted > 0.85 * visible, f"{usage.flops} FLOPs were billed, and {counted} ran")


CHECKS: list[Callable[[Subject], None]] = [
    it_learns,
    the_seed_alone_decides,
    resuming_equals_an_unbroken_run,
    prediction_changes_nothing,
    learn_many_equals_a_loop,
    budgets_hold_at_every_sample,
]


def check_method(
    method: str,
    settings: Mapping[str, Any] | None = None,
    *,
    device: str = "cpu",
    target: str = "class",
) -> None:
    """Raise an AssertionError that lists each promise which the method breaks on that device."""
    check_choice("method", method, methods())
    check_choice("target", target, SUBJECTS)
    subject, broken = SUBJECTS[target](method, settings or {}, device), []
    for check in CHECKS:
        try:
            check(subject)
        except AssertionError as error:
            broken.append(f"{check.__name__.replace('_', ' ')}: {error}")
    _require(not broken, "\n  ".join([f"{method} breaks the contract.", *broken]))


def _require(condition: bool, problem: str) -> None:
    """Not `assert`, which `python -O` removes."""
    if not condition:
        raise AssertionError(problem)
