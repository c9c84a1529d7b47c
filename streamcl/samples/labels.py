"""Labels as users give them, and their class indices."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch

from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown

Label = str | int | bool
#: JSON, and so a checkpoint, cannot hold a much longer one.
MAX_INTEGER_BITS = 8192
TaskIds = tuple[Label | None, ...]


def as_label(value: object, role: str = "label") -> Label:
    """Return `value` as a plain string, integer or bool."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise InvalidValueError(f"a {role} has at most {MAX_INTEGER_BITS:,} bits")
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)  # str() would give an enum member's name
    # pandas turns a column of integers into floats, once it has had a gap.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    hint = ""
    if isinstance(value, float) and value != value:
        hint = ". It is missing"
    elif role == "label" and isinstance(value, float):
        hint = '. For amounts, use target="number"'
    elif role == "label" and isinstance(value, list | set | frozenset | tuple):
        hint = '. For several a sample, use target="labels"'
    raise InvalidTypeError(
        f"a {role} must be a string, an integer or a bool, not {shown(value)}{hint}"
    )


def label_hash(label: object) -> int:
    """For remembering one that must not be spelled out. 1 and True have the same."""
    text = ascii(label + 0 if isinstance(label, bool) else label)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def label_nbytes(label: Label) -> int:
    if isinstance(label, str):
        return len(label.encode(errors="surrogatepass"))
    return max(8, label.bit_length() // 8 + 1)


class LabelMap:
    """Classes in order of first appearance. As in any dict, 1 and True are one key."""

    def __init__(self, labels: Iterable[Label] = ()) -> None:
        self.labels: list[Label] = []
        self.indices: dict[Label, int] = {}
        self.nbytes = 0
        for label in labels:
            self.add(label)

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, label: Label) -> None:
        self.indices[label] = len(self.labels)
        self.labels.append(label)
        self.nbytes += label_nbytes(label)
