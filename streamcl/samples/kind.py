"""What a kind of input, or of target, must say. The engine never asks which kind it holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import GrowingHead
from streamcl.networks.trace import Trace
from streamcl.samples.labels import Label

#: The field that holds a sample's input. A kind of target may add others.
INPUTS = "inputs"
#: A batch, by field.
Fields = Mapping[str, Tensor]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A sample that has been read. A half that waits for the other lacks fields or a group."""

    fields: dict[str, np.ndarray]
    #: What the memory balances on.
    group: Label | None
    task: Label | None = None
    #: Whether it was too long, and lost a part.
    cut: bool = False


class InputKind(ABC):
    """The class reads inputs before there is a network. An instance serves one network."""

    #: As data sets and messages call it, and one of them.
    name: ClassVar[str]
    noun: ClassVar[str]
    dtype: ClassVar[torch.dtype]
    #: What a checkpoint stores, where the backbone alone does not tell the kind.
    variant: ClassVar[str | None] = None
    augments: ClassVar[bool] = False
    #: Whether every batch has one shape, as CUDA graphs need.
    fixed_shapes: ClassVar[bool] = True
    #: Whether `observe` keeps statistics, which `refresh` then hands to the network.
    observes: ClassVar[bool] = False

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        #: The network's input.
        self.shape = shape
        self.device = device
        #: Saved and counted: the first with the network's weights, and the second on their own.
        self.buffers: dict[str, Tensor] = {}
        self.tables: dict[str, Part] = {}

    @staticmethod
    @abstractmethod
    def recognises(x: object) -> bool:
        """Whether it is meant as this kind. It may still be malformed."""

    @staticmethod
    @abstractmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        """Check one input. Returns its values, and whether they were cut."""

    @staticmethod
    def size_for(first: np.ndarray, most_features: int | None) -> Size:
        """The network's input, where the first sample decides it."""
        return len(first), 1

    @staticmethod
    @abstractmethod
    def trace(module: nn.Module, size: Size, rows: int) -> Trace: ...

    @abstractmethod
    def describe(self, shape: Shape) -> str:
        """Samples in slots of this shape, in words."""

    @abstractmethod
    def prediction_rows(self) -> int:
        """On a CPU, a larger batch falls out of the cache."""

    @abstractmethod
    def prepare(self, batch: Tensor) -> Tensor:
        """What the backbone takes."""

    def slot_shape(self, values: np.ndarray) -> Shape:
        """The slot that these need. It refuses values that do not suit this network."""
        return self.shape

    def observe(self, values: np.ndarray) -> np.ndarray:
        """The values to store, for a sample that is being learned."""
        return values

    def refresh(self) -> None:  # noqa: B027
        """Called only with an update, so that predictions hold between them."""

    def hold_still(self) -> None:  # noqa: B027
        """Prepare a sample the same way for good, whatever arrives later."""

    def reduced(self, values: np.ndarray) -> np.ndarray:
        """For prediction. Those of one shape are batched together."""
        return values

    def shrunk(self, x: Any) -> Any:
        """An input that learns the same as `x`, and may take less room in a journal."""
        return x

    def trimmed(self, batch: Tensor) -> Tensor:
        """The batch without the padding that none of its rows needs."""
        return batch

    def _rows_for(self, values: int, on_cpu: int, elsewhere: int) -> int:
        return max(1, (on_cpu if self.device.type == "cpu" else elsewhere) // values)


class TargetKind(ABC):
    #: The fields that it stores beside each input.
    fields: ClassVar[Mapping[str, tuple[torch.dtype, Shape]]] = {}

    @abstractmethod
    def read(self, y: object, task: Label | None) -> tuple[Label, dict[str, np.ndarray]]:
        """Check one target. Returns the group that the memory balances on, and its fields."""

    @abstractmethod
    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        """`preferred` is the recipe's choice among heads for classes."""

    @abstractmethod
    def loss(self, logits: Tensor, groups: Tensor, fields: Fields) -> Tensor:
        """The plain loss, which a recipe's objective may replace."""

    @abstractmethod
    def score(self, answer: Label | None, truth: Label) -> float:
        """From 0 to 1."""
