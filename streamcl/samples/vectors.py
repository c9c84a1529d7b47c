"""Vectors and feature dicts. They are stored raw, so a replayed one gets today's statistics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, upload
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.core.torch_private import without_autocast
from streamcl.networks.binned import Rebinning, binned_layer
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, pool_features, trace_feature_backbone
from streamcl.rules.columns import GROWING, MAX_SPREADS
from streamcl.samples.bins import Bins, pool_for
from streamcl.samples.columns import Columns, KeyedColumns, columns_for
from streamcl.samples.features import (
    DIVIDER,
    MAX_WORDS,
    NUMBER,
    WORD_PATTERN,
    is_features,
    name_hash,
    names_in,
    read_features,
)
from streamcl.samples.frames import from_row, is_row
from streamcl.samples.key_names import MAX_COMPARED, KeyNames, RenamedKeyError, near_match
from streamcl.samples.kind import FRESH, INPUTS, Encoded, Fields, InputKind
from streamcl.samples.line import FITTED_COLUMNS, Line
from streamcl.samples.owners import Owners, names_among, names_with_missing
from streamcl.samples.quantiles import MIN_VALUES, Quantiles
from streamcl.samples.spelled import CODE, MAX_SPELLED, MONEY, NUMBERS

#: A survey's price for each value, and for each of a bin's weights.
VALUE_FLOPS, WEIGHT_FLOPS = 40, 12


class _Limits(Part):
    """As `limit` gives them, as of the last update."""

    arrays = ("table",)

    def __init__(self, width: int) -> None:
        self.table = torch.tensor([[-MAX_SPREADS], [MAX_SPREADS]], dtype=torch.float32).repeat(
            2, width
        )


class Vectors(InputKind):
    name, noun, variant, observes = "features", "sample", "vectors", True
    #: float32 would round a time to two minutes.
    dtype, has_cheap_passes, is_surveyed, has_fields = torch.float64, True, True, True
    columns_kind: ClassVar[type[Columns]] = Columns
    lost: ClassVar[str | None] = None

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.columns = self.columns_kind(shape.height)
        self.tables["columns"] = self.columns
        self.standardisation = torch.zeros(3, shape.height, dtype=self.dtype, device=device)
        self.buffers["standardisation"] = self.standardisation
        self.limits: _Limits | None = None
        self.bins, self._bin_weights = None, 0
        if layer := binned_layer(backbone.module):
            self.bins, self._bin_weights = Bins(layer, device), layer.bin_weight.numel()
            self.buffers["bins"] = self.bins.table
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

    @staticmethod
    def bins_for(values: np.ndarray) -> int:
        return pool_for(len(values))

    def describe(self, shape: Shape) -> str:
        return f"samples of {self.shape.height} features"

    def prediction_rows(self) -> int:
        return self._rows_for(max(self.shape.height, 256), 2**18, 2**21)

    def prepare(self, batch: Tensor) -> Tensor:
        values, (means, scales, third) = batch.flatten(1), self.standardisation
        if self.scaling_is_given:
            return ((torch.where(values.isnan(), third, values) - means) * scales).float()
        return self._scores(values, *self._range(seen=False))

    def features(self, backbone: nn.Module, batch: Fields) -> Tensor:
        with without_autocast():
            prepared = self._for_network(self.columns_of(batch[INPUTS]), batch.get(FRESH))
        return pool_features(backbone(prepared), len(prepared))

    def from_onnx(self, *given: Tensor) -> Tensor:
        return self._for_network(self.columns_of(given[0]), None)

    def begin_surveys(self, with_line: bool) -> None:
        self.tables["ranges"] = self.columns.begin_surveys()
        self.limits = self.tables["limits"] = _Limits(self.shape.height)
        if with_line:
            self.line = self.tables["line"] = Line(self.shape.height)

    def along_line(self, batch: Tensor) -> Tensor:
        assert self.line
        means, scales, _ = self.standardisation
        scores = (self.columns_of(batch) - means) * scales
        beyond = (scores - scores.clamp(*self._range(seen=True))) / scales
        return self.line.amounts(torch.where(beyond.isnan(), 0, beyond))

    def survey(
        self, rows: np.ndarray, targets: np.ndarray | None, is_fair: np.ndarray | None = None
    ) -> Rebinning | None:
        columns = self._varying()
        found = Quantiles(rows := rows[:, columns])
        # Rows that were picked for their targets would make a rare value look usual.
        self.columns.follow(
            columns, (found if is_fair is None else Quantiles(rows[is_fair])).usual()
        )
        if self.line and targets is not None and (tame := targets == targets).sum() >= MIN_VALUES:
            means, scales, _ = standardisation = self.columns.standardisation()
            scores = np.nan_to_num((rows[tame] - means[columns]) * scales[columns])
            inside = scores.clip(*self.columns.limits(standardisation)[2:, columns])
            self.line.fit(columns, inside, scores - inside, scales[columns], targets[tame])
        return self.bins.follow(columns, found) if self.bins else None

    def survey_flops(self, rows: int) -> int:
        columns = len(self._varying())
        fitted = min(columns, FITTED_COLUMNS) if self.line else 0
        return rows * (VALUE_FLOPS * columns + 2 * fitted**2) + WEIGHT_FLOPS * self._bin_weights + 1

    def growing_columns(self) -> np.ndarray:
        return np.flatnonzero(self.columns.ranges.records > GROWING)

    def erase_edges(self, kept: np.ndarray) -> Rebinning | None:
        return self.bins.erase(kept) if self.bins else None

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

    def fields_of(self, x: object, values: np.ndarray) -> list[Any]:
        return list(range(len(values)))

    def fields_among(self, inputs: list[np.ndarray]) -> list[Any]:
        return list(range(self.shape.height))

    def owners(self, names: Sequence[Any], own: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return lambda values: np.arange(len(values))

    def example(self) -> Any:
        return list(map(_rounded, self.columns.means.tolist()))

    def blank(self, values: np.ndarray) -> np.ndarray:
        return values[:0] if values.dtype.names else np.full_like(values, np.nan)

    def columns_of(self, batch: Tensor) -> Tensor:
        return batch[:, : self.shape.height].flatten(1)

    def erase(self, kept: np.ndarray) -> bool:
        places = upload(columns := self.columns.erase(kept), self.device)
        if self.scaling_is_given:
            self.standardisation[::2].index_fill_(1, places, 0)
        else:
            fresh = upload(self.columns.standardisation()[:, columns].copy(), self.device)
            self.standardisation.index_copy_(1, places, fresh)
            self._limit(download(self.standardisation))
        return bool(len(columns))

    def refresh(self) -> None:
        if self.scaling_is_given:
            return
        _write(self.standardisation, standardisation := self.columns.standardisation())
        self._limit(standardisation)

    def reduced(self, values: np.ndarray) -> np.ndarray:
        return self.columns.placed(values)

    def _varying(self) -> np.ndarray:
        return np.flatnonzero(self.columns.ranges.lowest < self.columns.ranges.highest)

    def _limit(self, standardisation: np.ndarray) -> None:
        if self.limits:
            _write(self.limits.table, self.columns.limits(standardisation))

    def _range(self, seen: bool) -> Any:
        return (
            self.limits.table[2 * seen :][:2].double()
            if self.limits
            else (-MAX_SPREADS, MAX_SPREADS)
        )

    def _scores(self, values: Tensor, low: Any, high: Any) -> Tensor:
        means, scales, offsets = self.standardisation
        scores = ((values - means) * scales).clamp(low, high) + offsets
        return torch.where(scores.isnan(), 0, scores).float()

    def _for_network(self, values: Tensor, fresh: Tensor | None) -> Tensor:
        """With a `line`, the network gets nothing beyond the range that was seen."""
        scores = (
            self._scores(values, *self._range(seen=True)) if self.line else self.prepare(values)
        )
        if not self.bins:
            return scores
        flags = torch.zeros_like(scores[:, :1]) if fresh is None else fresh.float()[:, None]
        return torch.cat([scores, self.bins.inputs(values), flags], 1)


class Dicts(Vectors):
    variant, columns_kind = "dicts", KeyedColumns
    lost = "it keeps their keys, categories and words as hashes"
    columns: KeyedColumns
    #: A word's amount is the number of its sample's words, to this power.
    word_power: ClassVar[float] = 0
    key_names: KeyNames
    names_in = staticmethod(names_in)

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.key_names = self.tables["key_names"] = KeyNames(shape.height)

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, Mapping) or is_row(x)

    @staticmethod
    def size_for(first: np.ndarray, max_features: int | None) -> Size:
        return max_features or columns_for(first), 1

    @staticmethod
    def bins_for(values: np.ndarray) -> int:
        return pool_for(int(np.count_nonzero(values["kind"] == NUMBER)))

    def taken_columns(self) -> int:
        return int(self.columns.taken)

    def fields_of(self, x: object, values: np.ndarray) -> list[Any]:
        return names_with_missing(from_row(x))

    def fields_among(self, inputs: list[np.ndarray]) -> list[Any]:
        return names_among(np.concatenate(inputs), self.key_names.names())

    def owners(self, names: Sequence[Any], own: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return Owners(names, own)

    def named_numbers(self, columns: np.ndarray) -> dict[str, float]:
        places = (
            (name, self.columns.places.get(name_hash(name))) for name in self.key_names.names()
        )
        found = {name: columns.item(place) for name, place in places if place is not None}
        return {name: value for name, value in found.items() if value == value}

    def example(self) -> Any:
        """A category's values are known only as hashes, so it is left empty."""
        means = self.named_numbers(self.columns.means)
        return {
            name: _rounded(means[name]) if name in means else ""
            for name in self.key_names.columns()
        }

    def check_question(self, names: tuple[Any, ...]) -> bool:
        known, places = self.key_names, self.columns.places
        if known.is_empty or any(
            not isinstance(name, str) or name in known or name_hash(name) in places
            for name in names
        ):
            return True
        if pair := near_match(names[:MAX_COMPARED], known.columns()):
            raise RenamedKeyError(*pair)
        return False

    def card(self) -> dict[str, Any]:
        keys, taken = self.columns.keys, self.columns.taken
        hashes = list(map(str, keys[:taken].tolist()))
        card = super().card() | {"column_hashes": hashes, "first_shared_column": len(keys)}
        words = {"divider": DIVIDER.pattern, "pattern": WORD_PATTERN.pattern, "most": MAX_WORDS}
        patterns = {"money": MONEY.pattern, "code": CODE.pattern, "longest": MAX_SPELLED}
        return card | {
            "spelled": patterns | {"numbers": {mark: own.pattern for mark, own in NUMBERS.items()}},
            "words": words | {"power": self.word_power} if self.columns.reads_words else None,
        }


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _write(table: Tensor, values: np.ndarray) -> None:
    if table.is_cpu:  # numpy's copy takes a fifth of the time
        table.numpy()[:] = values
    else:
        table.copy_(upload(values, table.device))
