"""The stored samples that are most like a given one."""

from dataclasses import dataclass

import numpy as np

from streamcl.core.errors import check_integer
from streamcl.core.host import default_torch_modes
from streamcl.learner.session import Session
from streamcl.memory.episodic import NOT_STORED
from streamcl.memory.store import KEY, Store
from streamcl.samples.keys import Key, unpacked_key
from streamcl.samples.labels import Label


@dataclass(frozen=True)
class Neighbour:
    """A stored sample, from `Learner.neighbours`."""

    #: None if it was given none.
    key: Key | None
    #: Its label, its list of labels or its number.
    label: Label | list[Label] | float
    #: 1 for the same sample, and less for others.
    similarity: float


@default_torch_modes()
def neighbours(session: Session, x: object, count: int) -> list[Neighbour]:
    state, count = session.state, check_integer("the number of neighbours", count, 1)
    session.require_embeddings()
    values = session.read(x)
    if not ((engine := state.engine) and (current := session.predictor())):
        return []
    (place,), memory = current.examined([engine.inputs.reduced(values)]).embeddings, engine.memory
    unstored = np.flatnonzero(memory.recent.column("stored_at") == NOT_STORED)
    found, rows = [], engine.inputs.prediction_rows()
    for store, slots in ((memory.store, np.arange(memory.store.size)), (memory.recent, unstored)):
        for batch in (slots[start : start + rows] for start in range(0, len(slots), rows)):
            embeddings, _, targets = engine.schedule.stored.examine(store, batch)
            similarities = engine.inputs.similarities(np.linalg.norm(embeddings - place, axis=1))
            for row in np.argsort(-similarities, kind="stable")[:count]:
                group, own = store.labels[batch[row]], None if targets is None else targets[row]
                target = engine.target.recalled(group, own, engine.labels)
                found.append(Neighbour(_key(store, batch[row]), target, float(similarities[row])))
    return sorted(found, key=lambda neighbour: -neighbour.similarity)[:count]


def _key(store: Store, slot: int) -> Key | None:
    return unpacked_key(store.columns[KEY][slot]) if KEY in store.columns else None
