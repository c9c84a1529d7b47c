"""What a runner knows of each class: its samples, its recent answers, and its earlier names."""

from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np

from streamcl.core.state import State
from streamcl.engine.recent.window import key_hash
from streamcl.learner.corrections import Correction
from streamcl.learner.state import LearnerState
from streamcl.live.records import labels_in, renamed
from streamcl.samples.labels import Label

RECENT_ANSWERS = 1000


def stored_counts(state: LearnerState) -> Counter[Label]:
    if not (engine := state.engine):
        return Counter()
    store = engine.memory.store if engine.memory.admission else engine.memory.recent
    fields = {name: held[: store.size] for name, held in store.fields.items()}
    indices = engine.target.class_indices(store.labels, fields)
    sizes = np.bincount(indices, minlength=len(engine.labels)).tolist()
    counts = dict(zip(engine.labels, sizes, strict=True))
    return Counter({label: counts[label] for label in engine.target.classes(engine.labels)})


class ClassBook:
    def __init__(self, state: LearnerState, saved: State | None = None) -> None:
        """Of what a learner was taught before it had a book, only the stored samples count."""
        saved = saved or {"counts": stored_counts(state).items(), "recent": [], "ancestors": []}
        self.counts = Counter[Label](dict(saved["counts"]))
        #: The labels given, those answered, and how many samples each pair stands for.
        self.recent = deque[Any](saved["recent"], RECENT_ANSWERS)
        #: For a class that was renamed or merged: the hashes of the labels that it has had.
        self._ancestors = {label: set(hashes) for label, hashes in saved["ancestors"]}

    def note(self, truth: Any, answer: Any, weight: float) -> None:
        self.counts.update(labels_in(truth))
        if weight:
            self.recent.append((labels_in(truth), labels_in(answer), weight))

    def lineage(self, label: Label) -> set[int]:
        """Two classes share some of it if they may share samples, in any snapshots."""
        return self._ancestors.get(label, set()) | {
            key_hash(ascii(label + 0 if isinstance(label, bool) else label).encode())
        }

    def apply(self, correction: Correction, state: LearnerState) -> int:
        """To the learner, and then to the book."""
        before, old, new = stored_counts(state), correction.old, correction.new
        touched, after = correction.apply(state), stored_counts(state)
        if correction.action == "rename" and old is not None:
            self._ancestors[new] = self.lineage(old) | self._ancestors.get(new, set())
            count = self.counts.pop(old, 0)
            self.counts[new] += count
        else:
            self.counts = Counter({k: max(0, self.counts[k] + after[k] - before[k]) for k in after})
        if old not in (None, new):
            self._ancestors.pop(old, None)
            mended = ((renamed(t, old, new), renamed(a, old, new), w) for t, a, w in self.recent)
            self.recent = deque(mended, RECENT_ANSWERS)
        return touched

    def rows(self, stored: Counter[Label]) -> list[dict[str, Any]]:
        """It may be asked while another thread learns."""
        right, given, wanted = (defaultdict[Label, float](float) for _ in range(3))
        scored, mistaken = Counter[Label](), defaultdict[Label, Counter[Label]](Counter)
        for truth, answer, weight in self.recent.copy():
            for label in answer:
                given[label] += weight
            for label in truth:
                wanted[label] += weight
                scored[label] += 1
                if label in answer:
                    right[label] += weight
                else:
                    mistaken[label].update(other for other in answer if other not in truth)
        return [
            {
                "label": label,
                "count": max(self.counts[label], size),
                "stored": size,
                "scored": scored[label],
                "precision": right[label] / given[label] if given[label] else None,
                "recall": right[label] / wanted[label] if wanted[label] else None,
                "confused_with": max(
                    mistaken[label], key=mistaken[label].__getitem__, default=None
                ),
                "confusions": max(mistaken[label].values(), default=0),
            }
            for label, size in stored.items()
        ]

    def state_dict(self) -> State:
        return {
            "counts": list(self.counts.items()),
            "recent": list(self.recent),
            "ancestors": [[label, sorted(hashes)] for label, hashes in self._ancestors.items()],
        }
