"""Which classes of two states are the same one, through renamings, merges and rollbacks.

An identity is the hash of a label, and of how many classes have given that label up before.
"""

from collections import Counter
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from streamcl.core.state import State
from streamcl.samples.labels import Label, label_hash


class Branch(NamedTuple):
    """A class that was merged into another, with the marks of the samples that it brought."""

    lineage: list[int]
    marks: np.ndarray


class Lineages:
    def __init__(self, saved: State) -> None:
        self._ancestors = {label: set(hashes) for label, hashes in saved["ancestors"]}
        #: By a label's hash, so that a forgotten one is not spelled out.
        self._given_up = Counter[int](dict(saved["given_up"]))
        self._branches: dict[Label, list[Branch]] = {}
        for branch in saved["branches"].values():
            own = Branch(branch["lineage"], np.array(branch["marks"].tolist(), np.int64))
            self._branches.setdefault(branch["label"], []).append(own)

    @property
    def has_merges(self) -> bool:
        return any(self._branches.values())

    def of(self, label: Label) -> set[int]:
        """Two classes share some of it if they may share samples, in any snapshots."""
        before = self._given_up[first := label_hash(label)]
        return self._ancestors.get(label, set()) | {
            label_hash((first, before)) if before else first
        }

    def rename(self, old: Label, new: Label, marks: np.ndarray | None) -> None:
        """For a merge, `marks` are those of the old class's samples."""
        branches = self._branches.get(old, [])
        if marks is not None:
            brought = np.concatenate([marks[:0], *(branch.marks for branch in branches)])
            branches = [*branches, Branch(sorted(self._own(old)), np.setdiff1d(marks, brought))]
        self._branches[new] = self._branches.get(new, []) + branches
        self._ancestors[new] = self.of(old) | self._ancestors.get(new, set())
        self.end(old)

    def end(self, label: Label) -> None:
        """A later class of this name is another."""
        self._ancestors.pop(label, None)
        self._branches.pop(label, None)
        self._given_up[label_hash(label)] += 1

    def among(self, label: Label, marks: np.ndarray, lineage: Set[int]) -> np.ndarray | None:
        """Those of a class's samples that are of this lineage; None for the whole class."""
        branches, is_own = self._branches.get(label, []), bool(lineage & self._own(label))
        others = [b.marks for b in branches if lineage.isdisjoint(b.lineage) == is_own]
        if is_own and not others:
            return None
        return marks[np.isin(marks, np.concatenate([marks[:0], *others])) != is_own]

    def keep(self, marks: np.ndarray) -> None:
        """Just the marks of the samples that are still stored."""
        for branches in self._branches.values():
            branches[:] = [b._replace(marks=np.intersect1d(b.marks, marks)) for b in branches]

    def lose_marks(self) -> None:
        """Another learner has taken over. Forgetting part of a merge now takes all of it."""
        self._branches.clear()

    def _own(self, label: Label) -> set[int]:
        return self.of(label).difference(*(b.lineage for b in self._branches.get(label, [])))

    def state_dict(self) -> State:
        branches = ({"label": y, **b._asdict()} for y, own in self._branches.items() for b in own)
        return {
            "ancestors": [[label, sorted(hashes)] for label, hashes in self._ancestors.items()],
            "given_up": list(self._given_up.items()),
            "branches": {str(place): branch for place, branch in enumerate(branches)},
        }
