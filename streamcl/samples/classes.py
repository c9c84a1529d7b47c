"""Targets that are classes. A class is its own group."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.core.errors import InvalidValueError
from streamcl.networks.heads import LOGIT_SCALE, GrowingHead
from streamcl.samples.kind import Encoded, Fields
from streamcl.samples.labels import Label, as_label
from streamcl.samples.target_kind import TargetKind


class Classes(TargetKind):
    noun, subject, output, classifies = "label", "a classifier", "probabilities", True
    exports, is_additive = ("peft", "merged", "onnx"), True

    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        if isinstance(label := as_label(y), str) and not label.strip():
            raise InvalidValueError("a label must not be empty")
        return Encoded({}, label, task)

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return preferred(width)

    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        return cross_entropy(logits, groups, reduction=reduction)

    def decode(self, outputs: np.ndarray, logit_scale: float) -> np.ndarray:
        outputs -= np.maximum.reduce(outputs, 1, keepdims=True)
        outputs *= logit_scale
        np.exp(outputs, out=outputs)
        return np.divide(outputs, np.add.reduce(outputs, 1, keepdims=True), out=outputs)

    def decode_traced(self, outputs: Tensor, logit_scale: float) -> Tensor:
        return (outputs * logit_scale).softmax(1)

    def answers(self, rows: np.ndarray, groups: Sequence[Label]) -> list[Any]:
        return [groups[index] for index in rows.argmax(1).tolist()]

    def indicators(self, groups: Tensor, fields: Fields, outputs: int) -> Tensor:
        return (groups[:, None] == torch.arange(outputs, device=groups.device)).float()

    def from_estimates(self, estimates: Tensor) -> Tensor:
        return LOGIT_SCALE * estimates

    def doubt(self, row: np.ndarray) -> float:
        """By the least margin. The logarithm tells the sure samples apart too."""
        *rest, second, _ = np.sort(np.append(row, 0)).tolist()
        return math.log(sum(rest) + 2 * second + 1e-30)

    def additive(self, rows: np.ndarray, column: int) -> np.ndarray:
        """The others' sum keeps the digits that 1 − p would lose."""
        return np.log((rows[:, column] + 1e-300) / (np.delete(rows, column, 1).sum(1) + 1e-300))

    def classes(self, groups: Iterable[Any]) -> list[Label]:
        return list(groups)

    @staticmethod
    def score(answer: Label | None, truth: Label) -> float:
        return answer == truth

    @staticmethod
    def asked(learner: Any, xs: list[Any]) -> tuple[list[Any], list[dict[Label, float]]]:
        chances = learner.predict_proba_many(xs)
        return [max(one, key=one.__getitem__, default=None) for one in chances], chances
