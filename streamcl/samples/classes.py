"""Targets that are classes. A class is its own group."""

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.networks.heads import GrowingHead
from streamcl.samples.kind import Fields, TargetKind
from streamcl.samples.labels import Label, as_label


class Classes(TargetKind):
    def read(self, y: object, task: Label | None) -> tuple[Label, dict[str, np.ndarray]]:
        return as_label(y), {}

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return preferred(width)

    def loss(self, logits: Tensor, groups: Tensor, fields: Fields) -> Tensor:
        return cross_entropy(logits, groups)

    def score(self, answer: Label | None, truth: Label) -> float:
        return answer == truth
