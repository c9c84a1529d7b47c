"""How one field of a sample is held in a slot. `shape` is always that of the store's inputs."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from streamcl.core.shape import Shape
from streamcl.samples.pixels import conform


class Codec(ABC):
    dtype: torch.dtype

    @abstractmethod
    def held_shape(self, shape: Shape) -> tuple[int, ...]: ...

    @abstractmethod
    def encode(self, values: np.ndarray, shape: Shape) -> np.ndarray: ...

    @abstractmethod
    def decode(self, held: Tensor, shape: Shape) -> Tensor:
        """A whole batch, on its device."""

    def slot_nbytes(self, shape: Shape) -> int:
        return math.prod(self.held_shape(shape)) * self.dtype.itemsize

    def flops(self, shape: Shape) -> int:
        """Of decoding one slot, or of encoding one."""
        return 0


class Raw(Codec):
    """The values themselves. Without a `fixed` shape, an image is resized to fill its slot."""

    def __init__(self, dtype: torch.dtype, fixed: Shape | None = None) -> None:
        self.dtype = dtype
        self.fixed = fixed

    def held_shape(self, shape: Shape) -> Shape:
        return self.fixed or shape

    def encode(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        return conform(values, self.fixed or shape)

    def decode(self, held: Tensor, shape: Shape) -> Tensor:
        return held


class Padded(Raw):
    """A column of values, and then zeros."""

    def encode(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        if values.shape == shape:
            return values
        padded = np.zeros(shape, values.dtype)
        padded[: len(values)] = values[: len(padded)]
        return padded
