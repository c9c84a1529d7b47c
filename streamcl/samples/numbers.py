"""Targets that are numbers. They form one group, and the head's one row gives a standard score."""

import math
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from streamcl.core.devices import download
from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import GrowingHead, ZeroedHead
from streamcl.rules.arrays import gathered
from streamcl.rules.columns import (
    OUTLIER_SPREADS,
    SIZE_POWER,
    SIZES,
    ScaleState,
    note_target,
    refresh_scale,
    relative_spread,
)
from streamcl.samples.columns import Columns
from streamcl.samples.kind import Encoded, Fields
from streamcl.samples.labels import Label
from streamcl.samples.quantiles import MIN_VALUES, power_above
from streamcl.samples.spelled import MAX_MAGNITUDE
from streamcl.samples.target_kind import TargetKind

VALUE, SCALE = "value", "scale"
#: Up to this share of the targets are far, if they lie this many times further out than the rest.
FAR_SHARE, FAR_GAP = 1 / 4, 8
#: A sample's spread is rough where the tail is long, so the running one may be off by this factor.
UNFIT = 4
#: Errors go by size while the spread is below this many means. Noisier answers would be biased.
MAX_TILTED = 1.5
_ANY_RANGE = np.full(1, -np.inf), np.full(1, np.inf)


def as_number(y: Any) -> float:
    if isinstance(y, np.generic | np.ndarray | Tensor) and y.ndim == 0:
        y = y.item()
    if not isinstance(y, Real | Decimal):
        raise InvalidTypeError(f"a target must be a number, not {shown(y)}")
    if y != y or not abs(y) <= MAX_MAGNITUDE:  # type: ignore[operator]
        raise InvalidValueError(f"the target is NaN, infinite or beyond ±{MAX_MAGNITUDE:g}")
    return float(y)


class _Scale(Part):
    """The targets' mean and spread, as of the last update, and how many spreads make one wild."""

    arrays = ("mean", "spread", "reach", "zeros", "negatives", "floor", "farthest", "tilt")

    def __init__(self) -> None:
        self.mean, self.spread = np.zeros(()), np.zeros(())
        self.reach, self.zeros = np.full((), float(OUTLIER_SPREADS)), np.zeros((), np.int64)
        #: No answer is below the floor.
        self.negatives, self.floor = np.zeros((), np.int64), np.full((), -np.inf)
        #: From a survey: how far from the mean real targets lie, and whether errors go by size.
        self.farthest, self.tilt = np.zeros(()), np.zeros(())


class Numbers(TargetKind):
    noun, subject, output, metric = "number", "a learner of numbers", "number", "mean_error"
    exports, has_amounts, is_additive = ("onnx",), True, True
    score_names = "mean_absolute_error", "last_value_error"

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.fields[VALUE] = torch.float64, Shape(1, 1, 1)
        self.running, self.scale = Columns(1), _Scale()
        self.tables = {"targets": self.running, "target_scale": self.scale}

    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        return Encoded({VALUE: np.full((1, 1, 1), as_number(y))}, 0, task)

    def observe(self, sample: Encoded) -> None:
        self.running.observe(value := sample.fields[VALUE].ravel())
        note_target(self.scale_state(), self.running.state(), value[0])

    def refresh(self) -> None:
        refresh_scale(self.scale_state(), self.running.state())

    def scale_state(self) -> ScaleState:
        ranges = self.running.ranges
        low, high = (ranges.lowest, ranges.highest) if self.running.is_surveyed else _ANY_RANGE
        return gathered(ScaleState, self.scale, lowest=low, highest=high)

    def erase(self, kept: Sequence[Fields]) -> bool:
        values = np.concatenate([download(batch[VALUE].flatten(1)) for batch in kept])
        if (values < 0).any():  # It may be a new target.
            self.scale.negatives[...], self.scale.floor[...] = self.scale.negatives or 1, -np.inf
        if erased := bool(len(self.running.erase(values))):
            self.refresh()
        return erased

    def begin_surveys(self) -> None:
        self.tables["target_ranges"] = self.running.begin_surveys()

    def is_wild(self, amounts: np.ndarray) -> np.ndarray:
        mean, spread = self.standardisation()
        return np.abs(amounts - mean) > self.scale.reach * spread

    def far_among(self, amounts: np.ndarray) -> np.ndarray:
        distances = np.abs(amounts - np.median(amounts))
        ranked = np.sort(distances[distances > 0])
        outer = ranked[max(MIN_VALUES // 2, int((1 - FAR_SHARE) * len(ranked))) - 1 :]
        if len(gaps := np.flatnonzero(outer[1:] > FAR_GAP * outer[:-1])):
            return distances > outer[gaps[0]]
        return self.is_wild(amounts)

    def survey(self, amounts: np.ndarray, is_far: np.ndarray, are_real: bool) -> None:
        real = amounts if are_real or 2 * is_far.sum() > len(amounts) else amounts[~is_far]
        usual = np.array([[real.mean()], [real.std() * (len(real) >= MIN_VALUES / 2)]])
        self.running.follow(np.zeros(1, np.int64), usual, UNFIT)
        self.scale.farthest[...] = power_above(2 * np.ptp(real)) * are_real
        # Rare or newly large amounts would weigh too little to be learned.
        mean, spread, newest = *usual.ravel(), real[-len(real) // 8 :].mean()
        is_level = newest - mean < spread / 2 and spread < MAX_TILTED * mean
        self.scale.tilt[...] = is_level and not are_real
        self.refresh()

    def less(self, fields: Fields, amounts: Tensor) -> Fields:
        return {**fields, VALUE: fields[VALUE] - amounts[..., None, None]}

    def as_outputs(self, amounts: Tensor) -> Tensor:
        return (amounts / self.standardisation()[1]).float()

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return ZeroedHead(width)

    def standardisation(self) -> tuple[float, float]:
        return float(self.scale.mean), float(self.scale.spread) or 1

    def notes(self) -> dict[str, np.ndarray]:
        relative = relative_spread(self.scale_state())
        return {SCALE: np.array([*self.standardisation(), self.scale.reach, relative])}

    def standard(self, values: Any, scale: Any = None) -> Any:
        """The targets of a batch, as the head should give them. A wild one counts as one spread."""
        mean, spread, reach = (
            (*self.standardisation(), float(self.scale.reach)) if scale is None else scale[:3]
        )
        scores = (values.reshape(-1) - mean) / spread
        is_wild = abs(scores) > reach
        return scores * ~is_wild + scores.clip(-1, 1) * is_wild

    def amount(self, sample: Encoded) -> float:
        return sample.fields[VALUE].item()

    def decode(self, outputs: np.ndarray, logit_scale: float) -> np.ndarray:
        scale = self.scale
        return np.maximum(outputs[:, :1] * float(scale.spread) + float(scale.mean), scale.floor)

    def decode_traced(self, outputs: Tensor, logit_scale: float) -> Tensor:
        scale = self.scale  # A plain float would be exported as float32.
        amounts = outputs.double() * torch.tensor(scale.spread) + torch.tensor(scale.mean)
        return amounts.maximum(torch.tensor(scale.floor))

    def answers(self, rows: np.ndarray, groups: Sequence[Label]) -> list[Any]:
        return rows[:, 0].tolist()

    def values(self, batch: Fields) -> Tensor | None:
        return batch.get(VALUE)

    def recalled(self, group: int, values: np.ndarray | None, groups: Sequence[Label]) -> Any:
        assert values is not None
        return values.item()

    def indicators(self, groups: Tensor, fields: Fields, outputs: int) -> Tensor:
        return pad(self.standard(fields[VALUE]).float()[:, None], (0, outputs - 1))

    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        """Squared, since any other loss would estimate something else than the mean."""
        outputs, scale = logits[:, 0], fields.get(SCALE)
        losses = (outputs - self.standard(fields[VALUE], scale).float()).square() / 2
        if scale is not None:
            losses = losses * (1 + outputs.detach() * scale[3].float()).clamp(*SIZES) ** SIZE_POWER
        return losses.mean() if reduction == "mean" else losses

    @staticmethod
    def score(answer: float | None, truth: float) -> float:
        return math.nan if answer is None else abs(answer - truth)

    @classmethod
    def stream_score(cls, answer: float | None, truth: float) -> float:
        return abs((answer or 0) - truth)
