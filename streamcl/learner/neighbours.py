"""The stored samples that are most like a given one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamcl.core.errors import check_integer
from streamcl.core.host import default_torch_modes
from streamcl.learner.session import Session
from streamcl.learner.stored import described, input_at, numbers_at
from streamcl.samples.keys import Key
from streamcl.samples.labels import Label

SLICE_SECONDS = 0.0006


@dataclass(frozen=True)
class Neighbour:
    """A stored sample, from `Learner.neighbours`."""

    #: None if it was given none.
    key: Key | None
    #: Its label, its list of labels or its number.
    label: Label | list[Label] | float
    #: 1 for the same sample, and less for others.
    similarity: float
    #: Its input, as `Learner.samples` gives it. None where the learner stores none.
    x: Any = field(default=None, compare=False, repr=False)
    #: For a dict that is stored as hashes: those of its numbers whose names are known.
    numbers: dict[str, float] | None = field(default=None, compare=False, repr=False)


@default_torch_modes()
def neighbours(
    session: Session, x: object, count: int, pause: Callable[[float], None] | None = None
) -> list[Neighbour]:
    """With `pause`, it works in short slices, and calls that after each with the time it took."""
    state, count = session.state, check_integer("the number of neighbours", count, 1)
    session.require_embeddings()
    values = session.read(x)
    if not ((engine := state.engine) and (current := session.predictor())):
        return []
    (place,), memory = (
        current.examined([current.network.inputs.reduced(values)]).embeddings,
        engine.memory,
    )
    found, most = list[Neighbour](), engine.inputs.prediction_rows()
    for store, slots in memory.places():
        distances, rows, quickest = np.zeros(0), 1 if pause else most, np.inf
        while len(batch := slots[len(distances) : len(distances) + rows]):
            started = time.perf_counter()
            embeddings = engine.schedule.stored.embeddings(store, batch)
            distances = np.append(distances, np.linalg.norm(embeddings - place, axis=1))
            if pause:
                pause(seconds := time.perf_counter() - started)
                # A shorter slice than the quickest would take no less time.
                allowed = max(SLICE_SECONDS, 1.5 * (quickest := min(quickest, seconds)))
                rows = min(most, 2 * rows) if seconds < 0.75 * allowed else rows
                rows = max(1, rows // 2) if seconds > allowed else rows
        nearest = np.argsort(distances, kind="stable")[:count]
        similarities = engine.inputs.similarities(distances[nearest]).tolist()
        for slot, similarity in zip(slots[nearest].tolist(), similarities, strict=True):
            target, key = described(engine, store, slot)
            held = input_at(state, store, slot), numbers_at(state, store, slot)
            found.append(Neighbour(key, target, similarity, *held))
    return sorted(found, key=lambda neighbour: -neighbour.similarity)[:count]
