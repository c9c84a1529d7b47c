"""What is kept of each task: its path, its head, and what it is recognised by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import add_rows_, upload
from streamcl.core.state import Part, State
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.layers import PRETRAINED, SKIP, Path
from streamcl.samples.labels import Label, label_nbytes

#: By router, the most of a class's samples in the task that make its centroid.
CENTROID_SAMPLES = {"discriminant": 128, "centroids": 16}
#: The least weight of one batch in the task's mean tokens, which drift as it trains.
TOKEN_RATE = 0.05


@dataclass(frozen=True)
class Task:
    #: None for a segment that was given no id.
    id: Label | None
    samples: int
    path: Path
    prompt: int | None
    #: The classes that it can answer, and a row for each.
    classes: Tensor
    head: Tensor
    #: Unit class means of the pretrained features.
    centroids: Tensor
    #: The mean class token at each plastic layer of its path.
    tokens: Tensor
    #: For the discriminant router, each centroid's length before it was made a unit.
    lengths: Tensor | None = None

    @classmethod
    def from_data(cls, data: State, device: torch.device) -> Self:
        moved: State = {
            k: v.to(device, copy=True) for k, v in data.items() if isinstance(v, Tensor)
        }
        return cls(**data | moved)

    @property
    def nbytes(self) -> int:
        tensors = (value for value in vars(self).values() if isinstance(value, Tensor))
        return sum(tensor.nbytes for tensor in tensors) + _plain_nbytes(self.id, len(self.path))


class OpenTask(Part):
    """The running means of the task that is being learned."""

    arrays = ("samples", "updates", "pretrained_tokens", "tokens", "first_tokens")
    class_arrays = ("arrived", "counts", "sums")

    def __init__(self, token_shape: tuple[int, int], width: int, router: str) -> None:
        self.maximum, self.keeps_lengths = CENTROID_SAMPLES[router], router != "centroids"
        self.samples = np.zeros((), np.int64)
        #: Of its chosen path.
        self.updates = np.zeros((), np.int64)
        self.pretrained_tokens = torch.zeros(token_shape)
        self.tokens = torch.zeros(token_shape)
        #: The first task's `pretrained_tokens`, which stand for the pretraining data's.
        self.first_tokens = torch.zeros(token_shape)
        self.arrived = np.zeros(0, np.bool_)
        self.counts = np.zeros(0, np.int32)
        self.sums = torch.zeros(0, width)

    def wanted(self, labels: np.ndarray, embedded: np.ndarray, rows: int) -> np.ndarray:
        """Slots to embed: a whole batch, or fewer if a class has no centroid yet."""
        counts = self.counts.copy()
        chosen: list[int] = []
        waiting = np.flatnonzero(~embedded & (counts[labels] < self.maximum))
        for slot in waiting[np.argsort(counts[labels[waiting]], kind="stable")]:
            if counts[labels[slot]] < self.maximum and len(chosen) < rows:
                counts[labels[slot]] += 1
                chosen.append(slot)
        slots = np.array(chosen, np.int64)
        return slots if len(slots) == rows or not self.counts[labels[slots]].all() else slots[:0]

    def observe_pretrained(self, features: Tensor, labels: np.ndarray, tokens: Tensor) -> None:
        np.add.at(self.counts, labels, 1)
        add_rows_(self.sums, upload(labels, features.device), normalize(features))
        self.pretrained_tokens.lerp_(tokens, len(labels) / int(self.counts.sum()))

    def means_of(self, labels: np.ndarray) -> Tensor:
        device = self.sums.device
        return self.sums[upload(labels, device)] / upload(self.counts[labels, None], device)

    def observe_update(self, tokens: Tensor) -> None:
        self.updates += 1
        self.tokens.lerp_(tokens, max(TOKEN_RATE, 1 / int(self.updates)))

    def record_nbytes(self, task: Label | None, classes: int | None = None) -> int:
        """The most that its `Task` can take, or one of that many classes."""
        row_nbytes = 8 + 4 * self.keeps_lengths + 2 * self.sums.shape[1] * self.sums.itemsize
        fixed = self.tokens.nbytes + _plain_nbytes(task, len(self.tokens))
        return (classes or int(self.arrived.sum())) * row_nbytes + fixed

    def restart(self, was_first: bool) -> None:
        if was_first:
            self.first_tokens.copy_(self.pretrained_tokens)
        for name, table in self.state_dict().items():
            if name != "first_tokens":
                table.zero_() if isinstance(table, Tensor) else table.fill(0)


def describe(tasks: Sequence[Task], bank: Bank) -> list[dict[str, Any]]:
    """See `Learner.grown_tasks`."""
    makers: dict[tuple[int, int | None], int] = {}
    plain_flops = bank.costs.trace.forward_flops_of(1)
    described = []
    for number, task in enumerate(tasks):
        operations, sources = [], []
        added = 0 if task.prompt is None else bank.costs.width
        for block, choice in enumerate(task.path):
            operation, source = "skip" if choice == SKIP else "reuse", makers.get((block, choice))
            if choice > PRETRAINED and source is None:
                makers[block, choice], parent = number, bank.layers[block].parents[choice]
                operation, source = (
                    "new" if parent is None else "adapt",
                    makers.get((block, parent)),
                )
                added += bank.size(block, parent)
            operations.append(operation)
            sources.append(source)
        flops = bank.costs.forward(bank.uses(task.path), 1)
        described.append(
            {
                "task": task.id,
                "samples": task.samples,
                "operations": operations,
                "sources": sources,
                "added_weights": added,
                "head_weights": task.head.numel(),
                "flops": flops,
                "flops_saved": plain_flops - flops,
            }
        )
    return described


def _plain_nbytes(task: Label | None, blocks: int) -> int:
    return 8 * (blocks + 2) + (0 if task is None else label_nbytes(task))
