"""What a finished run can tell about its stream and its parts, for the report."""

from typing import Any

import numpy as np
import torch

from streamcl.adapters.lbcl import LearnMoreBotherLess
from streamcl.adapters.treelora import TreeGuided
from streamcl.data.dataset import Dataset
from streamcl.engine.adapt import AdapterTrainer
from streamcl.engine.freezing import AdaptiveFreezer
from streamcl.engine.state import LearnerState
from streamcl.learner import settled
from streamcl.memory.similarity import ClassSimilarity
from streamcl.run import Run

SCHEDULE_BINS, MOST_CLASSES = 40, 30


def insights(run: Run) -> dict[str, Any]:
    _, state = settled(run.learner, None)
    adapter = state.tables.get("adapter")
    return {
        "schedule": _schedule(run.stream.samples),
        "fisher": _fisher(state),
        "sensitivity": _sensitivity(state),
        "similarity": _similarity(state),
        "tree": adapter.draw() if isinstance(adapter, TreeGuided) else None,
    }


def _schedule(samples: Dataset) -> dict[str, Any]:
    """Arrivals in equal stretches of the stream, for classes spread over the order of arrival."""
    places, bins = np.arange(len(samples)), min(SCHEDULE_BINS, len(samples))
    present, classes = np.unique(samples.classes, return_inverse=True)
    order = np.argsort(np.bincount(classes, places) / np.bincount(classes), kind="stable")
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MOST_CLASSES)).astype(int)]
    stretches = places * bins // len(samples)
    return {
        "classes": len(order),
        "labels": [samples.names[index] for index in present[shown]],
        "counts": [np.bincount(stretches[classes == n], minlength=bins).tolist() for n in shown],
    }


def _fisher(state: LearnerState) -> dict[str, float] | None:
    if not isinstance(freezer := state.tables.get("freezer"), AdaptiveFreezer):
        return None
    names = (f"{n} {block.name}" for n, block in enumerate(state.engine.trace.blocks, start=1))
    return dict(zip(names, freezer.fisher().tolist(), strict=True))


@torch.inference_mode(False)
def _sensitivity(state: LearnerState) -> dict[str, float] | None:
    engine, adapter = state.engine, state.tables.get("adapter")
    if not (isinstance(engine, AdapterTrainer) and isinstance(adapter, LearnMoreBotherLess)):
        return None
    scores = adapter.closed and adapter.seed_samples
    return adapter.sensitivity_by_site(engine.probe_seeds()) if scores else None


def _similarity(state: LearnerState) -> dict[str, Any] | None:
    """The mean cosine of two classes' gradients, for the first to arrive."""
    if not isinstance(retriever := state.tables.get("retriever"), ClassSimilarity):
        return None
    means = retriever.means[: min(len(state.labels), MOST_CLASSES)].double()
    matrix = (means @ means.T).round(decimals=5).tolist()
    return {"labels": state.labels.labels[: len(means)], "matrix": matrix}
