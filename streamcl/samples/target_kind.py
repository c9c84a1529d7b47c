"""What a kind of target must say. The engine never asks which kind it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download
from streamcl.core.errors import InvalidValueError
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import GrowingHead
from streamcl.rules.columns import ScaleState
from streamcl.rules.threshold import ThresholdState
from streamcl.samples.kind import Encoded, Fields
from streamcl.samples.labels import Label


class TargetKind(ABC):
    #: As messages call one target, and a learner of such targets.
    noun: ClassVar[str]
    subject: ClassVar[str]
    #: The name of the rows that `decode` gives.
    output: ClassVar[str]
    #: Whether its answers are generated text, in place of a head's decoded outputs.
    generative: ClassVar[bool] = False
    #: Whether its groups are the answers.
    classifies: ClassVar[bool] = False
    #: Whether its targets are amounts, which `values` gives.
    has_amounts: ClassVar[bool] = False
    #: Whether `additive` gives its answers as numbers.
    is_additive: ClassVar[bool] = False
    #: Where a sample has several classes: the field that holds their indices, and then -1s.
    index_field: ClassVar[str | None] = None
    #: The name of the mean of `score`. An "accuracy" lies from 0 to 1.
    metric: ClassVar[str] = "accuracy"
    #: In a stream's summary, the names of its score and of the last target's; None for classes.
    score_names: ClassVar[tuple[str, str] | None] = None
    #: The formats that it exports as, the usual one first.
    exports: ClassVar[tuple[str, ...]]

    def __init__(self, backbone: Backbone) -> None:
        #: What it stores beside each input.
        self.fields: dict[str, tuple[torch.dtype, Shape]] = {}
        self.tables: dict[str, Part] = {}

    def class_indices(self, groups: np.ndarray, fields: Fields) -> np.ndarray:
        """Every class of every one of these samples."""
        indices = download(fields[self.index_field]).ravel() if self.index_field else groups
        return indices[indices >= 0]

    def notes(self) -> dict[str, np.ndarray]:
        """What `loss` finds among its fields. A CUDA graph would keep plain numbers unchanged."""
        return {}

    def observe(self, sample: Encoded) -> None:  # noqa: B027
        """See a sample that is being learned."""

    def indexed(self, indices: Sequence[int]) -> dict[str, np.ndarray]:
        """The `index_field` of a sample with these classes."""
        return {}

    def watch(  # noqa: B027
        self, outputs: np.ndarray, values: np.ndarray | None, weights: np.ndarray
    ) -> None:
        """See the head's outputs for samples that it has yet to learn, and their `values`."""

    def fade(self, kept: float) -> None:  # noqa: B027
        """Keep just this share of what `watch` has seen."""

    def settle(self) -> None:  # noqa: B027
        """Answer by what `watch` has seen. It is called only as the weights change."""

    def amount(self, sample: Encoded) -> float:
        return 0

    def refresh(self) -> None:  # noqa: B027
        """Hand running statistics to the network. It is called only with an update."""

    def erase(self, kept: Sequence[Fields]) -> bool:
        """Drop any single value that is not in these batches. Returns whether there was one."""
        return False

    @abstractmethod
    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        """Check one target. The result has its fields, and the group that memory balances on."""

    @abstractmethod
    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        """`preferred` is the recipe's choice among heads for classes."""

    @abstractmethod
    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        """The plain loss, which a recipe's objective may replace."""

    def decode(self, outputs: np.ndarray, logit_scale: float) -> np.ndarray:
        """From the head's outputs in float64, which it may overwrite, to a row for each sample."""
        raise NotImplementedError

    def decode_traced(self, outputs: Tensor, logit_scale: float) -> Tensor:
        """`decode` in tensor operations alone, for export."""
        raise NotImplementedError

    def answers(self, rows: np.ndarray, groups: Sequence[Label]) -> list[Any]:
        """What the user gets for each decoded row."""
        raise NotImplementedError

    def values(self, batch: Fields) -> Tensor | None:
        """A batch's targets, where they are not its groups."""
        return None

    def recalled(self, group: int, values: np.ndarray | None, groups: Sequence[Label]) -> Any:
        """A stored sample's target as it was given, from its row of `values`."""
        return groups[group]

    def indicators(self, groups: Tensor, fields: Fields, outputs: int) -> Tensor:
        """What least squares is to fit: a row of this many outputs for each sample."""
        raise NotImplementedError

    def from_estimates(self, estimates: Tensor) -> Tensor:
        """From estimates of `indicators`, to outputs as a head gives them."""
        return estimates

    def doubt(self, row: np.ndarray) -> float | None:
        """How much a label would tell, for a decoded row. None if the row does not say."""
        return None

    def additive(self, rows: np.ndarray, column: int) -> np.ndarray:
        """One column of decoded rows, on the scale on which contributions add up."""
        return rows[:, column]

    def blank(self) -> Any:
        """The answer before any learning."""
        return None

    def standard(self, values: Any) -> Any:
        """Amounts as the head should give them, flattened."""
        raise NotImplementedError

    def scale_state(self) -> ScaleState | None:
        """The amounts' mean and spread."""
        return None

    def begin_surveys(self) -> None:
        """For a kind with a `scale_state`, as are the next five."""
        raise NotImplementedError

    def is_wild(self, amounts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def far_among(self, amounts: np.ndarray) -> np.ndarray:
        """Which of them lie apart from the others."""
        raise NotImplementedError

    def survey(self, amounts: np.ndarray, is_far: np.ndarray, are_real: bool) -> None:
        """Take its scale from these. The far ones count only if they are real."""
        raise NotImplementedError

    def less(self, fields: Fields, amounts: Tensor) -> Fields:
        """A batch whose targets lack this column of amounts."""
        raise NotImplementedError

    def as_outputs(self, amounts: Tensor) -> Tensor:
        """What the head's outputs must gain, for the answers to gain these."""
        raise NotImplementedError

    def threshold_state(self) -> ThresholdState | None:
        """From what probability a label is given."""
        return None

    def as_target(self, label: Label) -> Any:
        """The target of a sample with just this label."""
        return label

    def from_form(self, text: str, labels: Mapping[str, Label], parse: Callable[[str], Any]) -> Any:
        """A target that came as text. `labels` are by their spelling, and `parse` reads JSON."""
        return labels.get(text, text)

    def taught_again(
        self, fields: Mapping[str, np.ndarray], group: int, groups: Sequence[Label]
    ) -> Encoded:
        """A stored sample's target, as `read` gave it."""
        return Encoded({name: fields[name] for name in self.fields}, groups[group])

    def classes(self, groups: Iterable[Any]) -> list[Label]:
        """Those of these groups, or targets, that are classes."""
        return []

    @classmethod
    def has_labels(cls) -> bool:
        return cls.classifies or bool(cls.index_field)

    @classmethod
    def require_classes(cls, need: str) -> None:
        if not cls.classifies:
            lack = "no one class a sample" if cls.index_field else "no classes"
            raise InvalidValueError(f"{cls.subject} has {lack}, {need}")

    def card(self, groups: Sequence[Label], logit_scale: float) -> dict[str, Any]:
        """What an export must say of its output."""
        return {"labels": self.classes(groups), "logit_scale": logit_scale}

    @staticmethod
    def asked(learner: Any, xs: list[Any]) -> tuple[list[Any], list[dict[Label, float]] | None]:
        """A learner's answers and, for classes, their probabilities."""
        return learner.predict_many(xs), None

    @classmethod
    def stream_score(cls, answer: Any, truth: Any) -> float:
        """As `score`, and a number even where there was no answer yet."""
        return float(cls.score(answer, truth))

    @staticmethod
    @abstractmethod
    def score(answer: Any, truth: Any) -> float:
        """From 0 to 1 or, for numbers, the error's size."""
