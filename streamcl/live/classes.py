"""What a runner knows of each class: its samples, its recent answers, and its earlier names."""

from collections import Counter, defaultdict, deque
from collections.abc import Set
from typing import Any

import numpy as np

from streamcl.core.state import State
from streamcl.engine.corrections import Corrections
from streamcl.learner.corrections import Correction
from streamcl.learner.state import LearnerState
from streamcl.live.lineage import Lineages
from streamcl.live.records import labels_in, renamed
from streamcl.samples.labels import Label

RECENT_ANSWERS = 1000
_NO_HISTORY: State = {"recent": [], "ancestors": [], "given_up": [], "branches": {}}


def stored_counts(state: LearnerState) -> Counter[Label]:
    if not (engine := state.engine):
        return Counter()
    store = engine.memory.store if engine.memory.admission else engine.memory.recent
    indices = engine.target.class_indices(store.labels, store.filled())
    sizes = np.bincount(indices, minlength=len(engine.labels)).tolist()
    counts = dict(zip(engine.labels, sizes, strict=True))
    return Counter({label: counts[label] for label in engine.target.classes(engine.labels)})


def marks_of(state: LearnerState, label: Label | None = None) -> np.ndarray:
    return Corrections(state.engine).marks(label) if state.engine else np.zeros(0, np.int64)


class ClassBook:
    def __init__(self, state: LearnerState, saved: State | None = None) -> None:
        """Of what a learner was taught before it had a book, only the stored samples count."""
        saved = saved or {"counts": stored_counts(state).items(), **_NO_HISTORY}
        self.counts = Counter[Label](dict(saved["counts"]))
        #: The labels given, those answered, and how many samples each pair stands for.
        self.recent = deque[Any](saved["recent"], RECENT_ANSWERS)
        self.lineages = Lineages(saved)

    def note(self, truth: Any, answer: Any, weight: float) -> None:
        self.counts.update(labels_in(truth))
        if weight:
            self.recent.append((labels_in(truth), labels_in(answer), weight))

    def apply(self, correction: Correction, state: LearnerState) -> int:
        """To the learner, and then to the book."""
        before, old, new = stored_counts(state), correction.old, correction.new
        renames = correction.action == "rename" and old in before and old != new
        merged = marks_of(state, old) if renames and new in before else None
        touched, after = correction.apply(state), stored_counts(state)
        if renames and old is not None:
            self.lineages.rename(old, new, merged)
            count = self.counts.pop(old, 0)
            self.counts[new] += count
        else:
            self.counts = Counter({k: max(0, self.counts[k] + after[k] - before[k]) for k in after})
        for gone in (label for label in before if label not in after):
            if not renames:
                self.lineages.end(gone)
            into = new if renames else None
            mended = (
                (renamed(t, gone, into), renamed(a, gone, into), w) for t, a, w in self.recent
            )
            self.recent = deque(mended, RECENT_ANSWERS)
        if self.lineages.has_merges:
            self.lineages.keep(marks_of(state))
        return touched

    def erase(self, label: Label, lineage: Set[int], state: LearnerState) -> None:
        """From an earlier state: what this class has of one that was forgotten later."""
        marks = self.lineages.among(label, marks_of(state, label), lineage)
        whole = Correction("forget", old=label)
        self.apply(whole if marks is None else Correction("forget", marks=(*marks,)), state)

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
            **self.lineages.state_dict(),
        }
