"""Targets that are classes. A class is its own group."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.networks.heads import GrowingHead
from streamcl.samples.kind import Encoded, Fields, TargetKind
from streamcl.samples.labels import Label, as_label


class Classes(TargetKind):
    classifies = True

    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        return Encoded({}, as_label(y), task)

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return preferred(width)

    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        return cross_entropy(logits, groups, reduction=reduction)

    @staticmethod
    def score(answer: Label | None, truth: Label) -> float:
        return answer == truth
