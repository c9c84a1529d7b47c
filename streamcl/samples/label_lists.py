"""Targets that are lists of labels. Each label is a row of the head, with a loss of its own."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from streamcl.core.chat import as_answer
from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.core.shape import Shape
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import GrowingHead, ZeroedHead
from streamcl.rules.threshold import FIRST_LOGIT, MAX_LABELS, ThresholdState
from streamcl.samples.kind import Encoded, Fields
from streamcl.samples.labels import Label, as_label
from streamcl.samples.numbers import as_number
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.threshold import Threshold, sigmoid

INDICES = "label_indices"
#: The group of a sample with no label. Every sample brings it, so it is always the first.
UNLABELLED = ""
#: From a least-squares estimate, which lies near [0, 1], to a logit.
_ESTIMATE_SCALE = 12


def as_labels(y: Any) -> tuple[Label, ...]:
    """Without repeats, and in one order, since a set's own differs between processes."""
    if isinstance(y, Mapping) and all(isinstance(v, int | np.bool_) for v in y.values()):
        y = [label for label, applies in y.items() if applies]  # as River gives them
    y = y.tolist() if isinstance(y, np.ndarray | Tensor) else y
    if isinstance(y, str | bytes | Mapping) or not isinstance(y, Iterable):
        raise InvalidTypeError(f"labels must be a list or a set, such as [{shown(y, 40)}] or []")
    if len(labels := [as_label(label, "list's label") for label in islice(y, 2**16)]) > 1:
        is_flags = len(set(labels)) < len(labels) and set(labels) <= {0, 1}
        if is_flags or all(isinstance(label, bool) for label in labels):
            raise InvalidValueError(f"{shown(labels, 40)} is a row of flags; list the labels")
    if any(isinstance(label, str) and not label.strip() for label in labels):
        raise InvalidValueError("a label must not be empty; for none, give an empty list")
    if len(unique := set(labels)) > MAX_LABELS:
        raise InvalidValueError(f"a sample has at most {MAX_LABELS} labels, not {len(unique):,}")
    return tuple(sorted(unique, key=lambda label: (isinstance(label, str), label)))


def as_any_target(y: Any) -> Label | float | tuple[Label, ...]:
    """Where it is not yet known which kind a learner takes."""
    if isinstance(y := as_answer(y), float | np.floating | Decimal):
        return as_number(y)
    is_list = isinstance(y, list | tuple | set | frozenset | Mapping) or getattr(y, "ndim", 0) == 1
    return as_labels(y) if is_list else as_label(y)


class LabelLists(TargetKind):
    noun, subject, output = "list of labels", "a learner of several labels", "probabilities"
    exports, index_field, is_additive = ("onnx",), INDICES, True
    score_names = "sample_f1", "last_label_f1"

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.fields[INDICES] = torch.int32, Shape(MAX_LABELS, 1, 1)
        self.threshold = self.tables["threshold"] = Threshold()

    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        return Encoded({}, UNLABELLED, task, more=as_labels(y))

    def indexed(self, indices: Sequence[int]) -> dict[str, np.ndarray]:
        field = np.full((MAX_LABELS, 1, 1), -1, np.int32)
        field[: len(indices), 0, 0] = indices
        return {INDICES: field}

    def watch(self, outputs: np.ndarray, values: np.ndarray | None, weights: np.ndarray) -> None:
        assert values is not None
        self.threshold.observe(outputs, values, weights)

    def fade(self, kept: float) -> None:
        self.threshold.fade(kept)

    def settle(self) -> None:
        self.threshold.settle()

    def threshold_state(self) -> ThresholdState:
        return self.threshold.state()

    def as_target(self, label: Label) -> Any:
        return as_labels([label])

    def from_form(self, text: str, labels: Mapping[str, Label], parse: Callable[[str], Any]) -> Any:
        return parse(text) if text.startswith("[") else [text]

    def taught_again(
        self, fields: Mapping[str, np.ndarray], group: int, groups: Sequence[Label]
    ) -> Encoded:
        return self.read(self.recalled(group, fields[INDICES], groups), None, "")

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return ZeroedHead(width)

    def indicators(self, groups: Tensor, fields: Fields, outputs: int) -> Tensor:
        places = fields[INDICES].flatten(1).long() + 1
        hot = torch.zeros(len(places), outputs + 1, device=places.device)
        return hot.scatter_(1, places, 1)[:, 1:]

    def from_estimates(self, estimates: Tensor) -> Tensor:
        return _ESTIMATE_SCALE * (estimates - 0.5) - FIRST_LOGIT

    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        hot = self.indicators(groups, fields, logits.shape[1])
        each = binary_cross_entropy_with_logits(logits + FIRST_LOGIT, hot, reduction="none")
        losses = each.where(logits > -1e8, 0).sum(1)  # The others sit this batch out.
        return losses.mean() if reduction == "mean" else losses

    def decode(self, outputs: np.ndarray, logit_scale: float) -> np.ndarray:
        return sigmoid(self.threshold.calibrated(outputs[:, 1:] + FIRST_LOGIT))

    def decode_traced(self, outputs: Tensor, logit_scale: float) -> Tensor:
        return self.threshold.calibrated(outputs[:, 1:] + FIRST_LOGIT).sigmoid()

    def answers(self, rows: np.ndarray, groups: Sequence[Label]) -> list[Any]:
        counts = (rows >= self.threshold.probability).sum(1).tolist()
        orders = np.argsort(-rows, 1, kind="stable") + 1
        return [[groups[i] for i in order[:n]] for order, n in zip(orders, counts, strict=True)]

    def blank(self) -> Any:
        return []

    def doubt(self, row: np.ndarray) -> float:
        """By the label that lies nearest to the threshold."""
        return -math.log(np.abs(row - self.threshold.probability).min(initial=1) + 1e-30)

    def additive(self, rows: np.ndarray, column: int) -> np.ndarray:
        return np.log((rows[:, column] + 1e-300) / (1 - rows[:, column] + 1e-16))

    def values(self, batch: Fields) -> Tensor | None:
        return batch.get(INDICES)

    def recalled(self, group: int, values: np.ndarray | None, groups: Sequence[Label]) -> Any:
        assert values is not None
        return [groups[int(index)] for index in values.ravel() if index >= 0]

    def classes(self, groups: Iterable[Any]) -> list[Label]:
        lists = (one if isinstance(one, list | tuple) else [one] for one in groups)
        return [label for labels in lists for label in labels if label != UNLABELLED]

    def card(self, groups: Sequence[Label], logit_scale: float) -> dict[str, Any]:
        return {"labels": self.classes(groups), "threshold": self.threshold.probability}

    @staticmethod
    def score(answer: Sequence[Label] | None, truth: Sequence[Label]) -> float:
        """The sample's own F1."""
        given, wanted = set(answer or ()), set(truth)
        return 2 * len(given & wanted) / (len(given) + len(wanted)) if given or wanted else 1
