"""Vectors and feature dicts. They are stored raw, so a replayed one gets today's statistics."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, trace_feature_backbone
from streamcl.samples.columns import Columns, KeyedColumns, columns_for
from streamcl.samples.features import is_features, read_features
from streamcl.samples.kind import INPUTS, Encoded, InputKind

#: A standardised feature is clipped to this many standard deviations.
MOST_SPREADS = 6


class Vectors(InputKind):
    name, noun, dtype, variant, observes = "features", "sample", torch.float32, "vectors", True
    columns_kind: ClassVar[type[Columns]] = Columns

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.columns = self.tables["columns"] = self.columns_kind(shape.height)
        self.buffers["standardisation"] = torch.zeros(3, shape.height, device=device)
        self.standardises = True

    @staticmethod
    def recognises(x: object) -> bool:
        return is_features(x) and not isinstance(x, Mapping)

    @staticmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace:
        return trace_feature_backbone(backbone.module, size, rows)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        return read_features(x), False

    def describe(self, shape: Shape) -> str:
        return f"samples of {self.shape.height} features"

    def prediction_rows(self) -> int:
        return self._rows_for(max(self.shape.height, 256), 2**18, 2**21)

    def prepare(self, batch: Tensor) -> Tensor:
        values = batch.flatten(1)
        if not self.standardises:
            return values.nan_to_num()
        means, scales, offsets = self.buffers["standardisation"]
        scores = ((values - means) * scales).clamp_(-MOST_SPREADS, MOST_SPREADS)
        return scores.add_(offsets).nan_to_num_()

    def slot_shape(self, values: np.ndarray) -> Shape:
        self.columns.check(values)
        return self.shape

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        return sample.fields | {INPUTS: self.columns.observe(sample.fields[INPUTS])}

    def refresh(self) -> None:
        self.buffers["standardisation"].copy_(upload(self.columns.standardisation(), self.device))

    def hold_still(self) -> None:
        self.standardises = False

    def reduced(self, values: np.ndarray) -> np.ndarray:
        return self.columns.placed(values)


class Dicts(Vectors):
    variant, columns_kind = "dicts", KeyedColumns

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, Mapping)

    @staticmethod
    def size_for(first: np.ndarray, most_features: int | None) -> Size:
        return most_features or columns_for(first), 1
