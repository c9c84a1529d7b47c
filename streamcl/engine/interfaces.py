"""The interfaces of a recipe's parts.

Parts return values. None of them sees the learner, steps the optimizer or bills.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from streamcl.core.state import Part
from streamcl.engine.model.network import Network
from streamcl.memory.episodic import Batch
from streamcl.memory.retrieval import Sketch
from streamcl.memory.store import Store, StorePart
from streamcl.networks.trace import Trace
from streamcl.samples.kind import Fields, InputKind

Gradients = dict[str, Tensor]


class Objective(StorePart):
    """A loss on one batch, whose rows are arrivals and then replays. By default, cross-entropy."""

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        """There is a logit for every class row. Rows that are not `active` have a very low one."""
        return cross_entropy(logits, batch.targets)

    def flops(self, rows: int, class_rows: int) -> int:
        """Of matrix products in one `loss` and its gradient. Elementwise work is not billed."""
        return 0


class Teacher(Objective, ABC):
    """An objective that runs a second network."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """How many forward passes it adds to the next update."""

    @abstractmethod
    def notes(self) -> dict[str, np.ndarray]:
        """What `loss` needs from the host. They become fields of the batch."""


class Freezer(Part, ABC):
    """Chooses, after each forward pass, how many of the lowest blocks skip the backward pass."""

    @abstractmethod
    def depth(self, signal: Tensor, flops_by_depth: Tensor) -> Tensor:
        """How many blocks to freeze, given the squared norm of the gradient at the features."""

    @abstractmethod
    def observe(self, depth: int, squared_norms: Tensor) -> None:
        """Take the squared gradient norm of each block that was not frozen."""

    @abstractmethod
    def flops(self) -> int:
        """The cost of one `depth` and one `observe`."""


class GradientTransform(Part):
    """Shapes a step. Its methods are part of the update, and keep its rules for CUDA graphs."""

    def steer(self, gradients: Gradients) -> None:
        """Change the task's gradients in place, before the optimizer sees them."""

    def settle(self, names: Collection[str]) -> None:
        """Correct the step that these weights have just taken."""

    def flops(self, names: Collection[str]) -> int:
        """The cost of one `steer` and one `settle`, with these weights live."""
        return 0


class Probe(Protocol):
    """Reads per-sample gradients off the backward pass, for the retriever."""

    def recording(self) -> AbstractContextManager[Tensor]: ...

    def sketch(self, gradients: Tensor, depth: int) -> Sketch: ...

    def flops(self, depth: int) -> int: ...


class CandidateSelector(Protocol):
    """Picks a batch's replayed rows from a larger draw of `candidates`."""

    @property
    def candidates(self) -> int: ...

    def pick(
        self, network: Network, trained: Mapping[str, Tensor], new: Batch, old: Batch, count: int
    ) -> Batch: ...

    def flops(self, trace: Trace, trained: Mapping[str, Tensor], new_rows: int) -> int: ...


class Readout(Part):
    """How features become an answer. By default, the head's own logits."""

    def head_width(self, feature_width: int) -> int:
        return feature_width

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        return head(features)

    def logits_flops(self) -> int:
        """What `logits` costs for one sample, beside the head's own product."""
        return 0

    def embeddings(self, inputs: InputKind, batch: Fields, features: Tensor) -> Tensor:
        """The vectors between which distances are measured."""
        return inputs.embeddings(batch, features)

    def head_rows(self, head: Any) -> Tensor:
        """The weights that `logits` reads, a row for each class."""
        return head.weight[: head.classes]

    def observe(self, features: Tensor, labels: Tensor) -> None:
        """Learn from a training batch."""

    def flops(self, rows: int, class_rows: int) -> int:
        """The cost of one `observe`."""
        return 0


class Unlearner:
    """Takes stored samples out of what was learned, which trained weights cannot do."""

    def withdraw(self, slots: np.ndarray) -> None:
        """Take these stored samples out."""

    def restore(self, slots: np.ndarray) -> None:
        """Put them back, under their present labels."""

    def withdrawal_flops(self, samples: int) -> int:
        """The cost of withdrawing this many, or of restoring them."""
        return 0

    def start_over(self, classes: list[int]) -> None:
        """The rule behind these classes has changed."""

    def forgetting(self, slots: np.ndarray, positions: np.ndarray) -> int:
        """These have been withdrawn, and will be removed. Returns the FLOPs that it took."""
        return 0

    def restandardised(self) -> None:
        """Some statistics of the inputs or the targets have been made anew."""

    def renamed(self, index: int) -> None:
        """This class has another label now."""

    def correcting(self, positions: np.ndarray) -> int:
        """Hear that these samples of the window will be changed. Returns the FLOPs that it took."""
        return 0

    def corrected(self) -> int:
        """Bring predictions up to date with a correction. Returns the FLOPs that it took."""
        return 0


def one_hot(targets: Tensor, logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(1, targets[:, None], 1)
