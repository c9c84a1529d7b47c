"""What a finished run can tell about its stream and its parts, for the report."""

from typing import Any

import numpy as np

from streamcl.data.dataset import Dataset
from streamcl.experiment.run import Run

SCHEDULE_BINS, MAX_CLASSES = 40, 30


def insights(run: Run) -> dict[str, Any]:
    keys = ("fisher", "sensitivity", "similarity", "tree")
    is_grouped = not (run.config.defaults.reads_amounts or run.config.defaults.reads_lists)
    schedule = _schedule(run.stream.samples) if is_grouped else None
    return {"schedule": schedule} | {key: run.session and run.session.finding(key) for key in keys}


def _schedule(samples: Dataset) -> dict[str, Any]:
    """Arrivals in equal stretches of the stream, for classes spread over the order of arrival."""
    places, bins = np.arange(len(samples)), min(SCHEDULE_BINS, len(samples))
    present, classes = np.unique(samples.classes, return_inverse=True)
    order = np.argsort(np.bincount(classes, places) / np.bincount(classes), kind="stable")
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MAX_CLASSES)).astype(int)]
    stretches = places * bins // len(samples)
    return {
        "classes": len(order),
        "labels": [samples.names[index] for index in present[shown]],
        "counts": [np.bincount(stretches[classes == n], minlength=bins).tolist() for n in shown],
    }
