"""How alike the gradients of two classes are, or those of two groups of classes."""

import sys
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vector_norm

from streamcl.core.devices import add_rows_
from streamcl.core.state import Part
from streamcl.memory.retrieval import Sketch

#: The weight of one sample in its group's moving average.
SIMILARITY_RATE = 0.001
_TINY = 1e-30


class ClassSimilarity(Part):
    """Each group's mean unit gradient. The dot product of two is their samples' mean cosine.

    The first `max_groups` classes each found a group; 0 is no limit. Every later class joins the
    group nearest to its latest gradient, so the means stop growing.
    """

    arrays = ("shares",)
    class_arrays: ClassVar[tuple[str, ...]] = ("means", "evidence", "joined")

    def __init__(self, coordinates: int, max_groups: int) -> None:
        self.max_groups = max_groups or sys.maxsize
        self.means = torch.zeros(0, coordinates)
        # The weight behind each mean; dividing by it removes the average's start-up bias.
        self.evidence = torch.zeros(0)
        # For each later class, 1 + its group, or 0 until it is first drawn.
        self.joined = torch.zeros(0, dtype=torch.int32)
        # Each coordinate's mean share of a unit gradient's squared length.
        self.shares = torch.zeros(coordinates)

    def rows(self, name: str, class_rows: int) -> int:
        groups = min(class_rows, self.max_groups)
        lengths = {"means": groups, "evidence": groups, "joined": class_rows - groups}
        return lengths.get(name, class_rows)

    def drop_class(self, index: int, into: int | None) -> None:
        if not len(self.joined):
            super().drop_class(index, into)
            return
        for name in self.class_arrays:  # Groups go by their founders' places, so all start again.
            getattr(self, name)[...] = 0

    def observe(self, labels: Tensor, sketch: Sketch) -> None:
        """Masks stand in for branches here, so that a CUDA graph can hold it."""
        lengths = vector_norm(sketch.gradients, dim=1, keepdim=True)
        usable = (lengths > 0) & (lengths < torch.inf)
        units = torch.where(usable, sketch.gradients / lengths, 0)
        present, live = usable[:, 0].float(), slice(sketch.first_live, None)
        if sketch.first_live == 0:
            count = present.sum()
            squares = units.square().sum(0) / count.clamp(min=1)
            self.shares.lerp_(squares, SIMILARITY_RATE * count.sign())
        else:  # The live coordinates alone must not claim a whole unit of length.
            total = self.shares.sum()
            units *= torch.where(total > 0, self.shares[live].sum() / total, 1).sqrt()

        means = self.means[:, live]
        groups = self._regroup(labels, units, means, usable[:, 0]) if len(self.joined) else labels
        counts = torch.zeros_like(self.evidence).index_add_(0, groups, present)
        gain = (1 - (1 - SIMILARITY_RATE) ** counts.double()).float()
        self.evidence += gain * (1 - self.evidence)
        steps = (gain / (self.evidence * counts).clamp_(min=_TINY))[groups] * present
        add_rows_(means, groups, steps[:, None] * (units - means[groups]))

    def weigh(self, class_uses: Tensor) -> tuple[Tensor, Tensor]:
        """S @ class_uses, and S's diagonal. Classes not yet observed take the average entries."""
        if not len(self.joined):
            return _weigh(self.means, self.evidence > 0, class_uses)
        # Row 0 stands for the classes that have joined no group.
        founders = torch.arange(1, len(self.means) + 1, device=class_uses.device)
        rows = torch.cat([founders, self.joined])
        uses = add_rows_(class_uses.new_zeros(len(founders) + 1), rows, class_uses)
        means = torch.nn.functional.pad(self.means, (0, 0, 1, 0))
        similar, alike = _weigh(means, torch.nn.functional.pad(self.evidence, (1, 0)) > 0, uses)
        return similar[rows], alike[rows]

    def similarity_flops(self, rows: int) -> int:
        """The cost of one `observe` and one `weigh`."""
        groups, coordinates = self.means.shape
        per_group = 7 + (2 * rows + 2 if len(self.joined) else 0)
        return coordinates * (per_group * groups + 10 * rows) + len(self.joined)

    def _regroup(self, labels: Tensor, units: Tensor, means: Tensor, usable: Tensor) -> Tensor:
        """Each row's group."""
        cosines = units @ means.T / vector_norm(means, dim=1).clamp_(min=_TINY)
        later = labels >= len(means)
        groups = torch.where(later, cosines.argmax(1), labels)
        # Of one class's rows the highest group wins, which does not depend on the kernel's order.
        latest = torch.zeros_like(self.joined).scatter_reduce_(
            0, (labels - len(means)).clamp_(min=0), ((groups + 1) * (later & usable)).int(), "amax"
        )
        self.joined.copy_(torch.where(latest > 0, latest, self.joined))
        return groups


def _weigh(means: Tensor, known: Tensor, uses: Tensor) -> tuple[Tensor, Tensor]:
    """The table S is never formed. Means that are not `known` are zero."""
    count = known.sum()
    diagonal = means.square().sum(1)
    trace = diagonal.sum()
    mean_diagonal = trace / count.clamp(min=1)
    mean_other = (means.sum(0).square().sum() - trace) / (count * (count - 1)).clamp(min=1)
    if_known = means @ (means.T @ uses) + mean_other * (uses * ~known).sum()
    if_unknown = mean_other * (uses.sum() - uses) + mean_diagonal * uses
    return torch.where(known, if_known, if_unknown), torch.where(known, diagonal, mean_diagonal)
