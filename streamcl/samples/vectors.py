"""Vectors and feature dicts. They are stored raw, so a replayed one gets today's statistics."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, trace_feature_backbone
from streamcl.samples.columns import Columns, KeyedColumns, columns_for
from streamcl.samples.features import DIVIDER, MAX_WORDS, WORD_PATTERN, is_features, read_features
from streamcl.samples.frames import is_row
from streamcl.samples.kind import INPUTS, Encoded, Fields, InputKind

#: A standardised feature is clipped to this many standard deviations.
MAX_SPREADS = 6


class Vectors(InputKind):
    name, noun, variant, observes = "features", "sample", "vectors", True
    #: float32 would round a time to two minutes.
    dtype, has_cheap_passes = torch.float64, True
    columns_kind: ClassVar[type[Columns]] = Columns
    lost: ClassVar[str | None] = None

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.columns = self.columns_kind(shape.height)
        self.tables["columns"] = self.columns
        self.standardisation = torch.zeros(3, shape.height, dtype=self.dtype, device=device)
        self.buffers["standardisation"] = self.standardisation
        #: Whether its owner sets `standardisation`, whose third row then fills missing values.
        self.scaling_is_given = False

    @staticmethod
    def recognises(x: object) -> bool:
        return is_features(x) and not Dicts.recognises(x)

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
        values, (means, scales, third) = batch.flatten(1), self.standardisation
        if self.scaling_is_given:
            return ((torch.where(values.isnan(), third, values) - means) * scales).float()
        scores = ((values - means) * scales).clamp(-MAX_SPREADS, MAX_SPREADS) + third
        return torch.where(scores.isnan(), 0, scores).float()

    def card(self) -> dict[str, Any]:
        return {"features": self.shape.height, "standardisation": self.standardisation.tolist()}

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        return {"features": (torch.zeros(2, self.shape.height, dtype=self.dtype), 1)}

    def embeddings(self, batch: Fields, features: Tensor) -> Tensor:
        """A small network's features would hide how far an input lies from all the others."""
        return self.prepare(batch[INPUTS])

    def similarities(self, distances: np.ndarray) -> np.ndarray:
        return 1 / (1 + distances)

    def slot_shape(self, values: np.ndarray) -> Shape:
        self.columns.check(values)
        return self.shape

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        return sample.fields | {INPUTS: self.columns.observe(sample.fields[INPUTS])}

    def as_read(self, stored: np.ndarray) -> np.ndarray:
        return self.columns.unplaced(stored.ravel())

    def columns_of(self, batch: Tensor) -> Tensor:
        return batch[:, : self.shape.height].flatten(1)

    def erase(self, kept: np.ndarray) -> bool:
        places = upload(columns := self.columns.erase(kept), self.device)
        if self.scaling_is_given:
            self.standardisation[::2].index_fill_(1, places, 0)
        else:
            fresh = upload(self.columns.standardisation()[:, columns].copy(), self.device)
            self.standardisation.index_copy_(1, places, fresh)
        return bool(len(columns))

    def refresh(self) -> None:
        if self.scaling_is_given:
            return
        if self.standardisation.is_cpu:  # numpy's copy takes a fifth of the time
            self.standardisation.numpy()[:] = self.columns.standardisation()
        else:
            self.standardisation.copy_(upload(self.columns.standardisation(), self.device))

    def reduced(self, values: np.ndarray) -> np.ndarray:
        return self.columns.placed(values)


class Dicts(Vectors):
    variant, columns_kind = "dicts", KeyedColumns
    lost = "it keeps their keys, categories and words as hashes"
    columns: KeyedColumns
    #: A word's amount is the number of its sample's words, to this power.
    word_power: ClassVar[float] = 0

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, Mapping) or is_row(x)

    @staticmethod
    def size_for(first: np.ndarray, max_features: int | None) -> Size:
        return max_features or columns_for(first), 1

    def card(self) -> dict[str, Any]:
        keys, taken = self.columns.keys, self.columns.taken
        hashes = list(map(str, keys[:taken].tolist()))
        card = super().card() | {"column_hashes": hashes, "first_shared_column": len(keys)}
        words = {"divider": DIVIDER.pattern, "pattern": WORD_PATTERN.pattern, "most": MAX_WORDS}
        return card | {
            "words": words | {"power": self.word_power} if self.columns.reads_words else None
        }
