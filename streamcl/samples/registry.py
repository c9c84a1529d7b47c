"""Every kind of input and of target, and reading an input as one of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamcl.networks.catalog import Backbone
from streamcl.samples.answers import Answers
from streamcl.samples.classes import Classes
from streamcl.samples.features import holds_plain_values, read_features
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind
from streamcl.samples.label_lists import LabelLists
from streamcl.samples.numbers import Numbers
from streamcl.samples.prompts import Prompts
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.texts import Texts
from streamcl.samples.vectors import Dicts, Vectors

INPUT_KINDS: tuple[type[InputKind], ...] = (Images, Texts, Vectors, Dicts, Prompts)
FEATURE_KINDS: tuple[type[InputKind], ...] = (Vectors, Dicts)
TARGET_KINDS: dict[str, type[TargetKind]] = {
    "class": Classes,
    "labels": LabelLists,
    "text": Answers,
    "number": Numbers,
}


def kind_of(x: object, kinds: Sequence[type[InputKind]] = INPUT_KINDS) -> type[InputKind]:
    """What none recognises goes to the first, whose `read` then says what is wrong with it."""
    return next((kind for kind in kinds if kind.recognises(x)), kinds[0])


class InputReader:
    """Among several `kinds`, each input's own form decides."""

    def __init__(self, kinds: Sequence[type[InputKind]], backbone: Backbone) -> None:
        self.kinds, self.backbone, self.takes_features = kinds, backbone, kinds[-1] is Dicts
        self._last: tuple[dict[Any, Any], np.ndarray] | None = None

    def read(self, x: object) -> tuple[type[InputKind], np.ndarray, bool]:
        """Its kind, its values, and whether they were cut. The caller may reuse its buffer."""
        if type(x) is dict and self.takes_features:
            return Dicts, self._read_dict(x), False
        kind = kind_of(x, self.kinds)
        values, cut = kind.read(x, self.backbone)
        return kind, values.copy(), cut

    def _read_dict(self, x: dict[Any, Any]) -> np.ndarray:
        """A dict that was just predicted on is not encoded again, to be learned."""
        last, is_plain = self._last, holds_plain_values(x)
        if last and is_plain and x == last[0]:
            return last[1]
        entries = read_features(x)
        self._last = (dict(x), entries) if is_plain else None
        return entries
