"""A torch `Dataset` of (x, y) pairs. A third item that is a string names the task."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from streamcl.core.errors import DataError, InvalidTypeError
from streamcl.data.columns import cell_amount, cell_labels
from streamcl.data.dataset import Dataset, Sample
from streamcl.data.prompts import with_answers
from streamcl.samples.labels import as_label
from streamcl.samples.pixels import DECODE_ERRORS, as_pixels
from streamcl.samples.registry import kind_of


@dataclass(frozen=True)
class _Items:
    items: Any
    kind: str

    def read(self, row: int) -> Sample:
        try:
            x = self.items[row][0]
            return as_pixels(x).copy() if self.kind == "images" else x
        except DECODE_ERRORS as error:
            raise DataError(f"cannot read item {row}: {error}") from error


def from_torch(
    items: Any, generative: bool = False, amounts: bool = False, lists: bool = False
) -> Dataset:
    if isinstance(items, IterableDataset):  # It has no order to rearrange, so all of it is held.
        items = list(items)
    if not (hasattr(items, "__getitem__") and hasattr(items, "__len__")):
        raise InvalidTypeError(f"data must be a path or a Dataset, not {type(items).__name__}")
    if not (len(items) and isinstance(first := items[0], tuple | list) and len(first) > 1):
        raise DataError("the data set must hold (x, y) pairs")
    if generative:  # A third item is the task.
        rows = [items[row][1:] for row in range(len(items))]
        if not all(len(row) == len(rows[0]) and isinstance(row[0], str) for row in rows):
            raise DataError(
                "each item must be a prompt and a string, and all or none must add a task"
            )
        tasks = [str(row[1]).casefold() for row in rows if len(row) > 1]
        return with_answers(_Items(items, "prompts"), [row[0] for row in rows], tasks)
    if lists:
        given = [cell_labels(items[row][1], f"item {row}") for row in range(len(items))]
        return Dataset.ungrouped(_Items(items, kind_of(first[0]).name), given)
    if amounts:
        values = [cell_amount(items[row][1], f"item {row}") for row in range(len(items))]
        return Dataset.ungrouped(_Items(items, kind_of(first[0]).name), values)
    labels = _targets(items)
    if labels is None or as_label(labels[0]) != as_label(first[1]):
        labels = [items[row][1] for row in range(len(items))]
    data = Dataset.of(_Items(items, kind_of(first[0]).name), [as_label(label) for label in labels])
    if len(first) == 3 and isinstance(first[2], str):
        names = [str(items[row][2]).casefold() for row in range(len(items))]
        return replace(data, tasks=np.array(names, object))
    return data


def _targets(items: Any) -> Any:
    """torchvision's data sets list their labels, which saves loading every image for them."""
    if isinstance(items, Subset):
        whole = _targets(items.dataset)
        return None if whole is None else [whole[row] for row in items.indices]
    targets = getattr(items, "targets", None)
    usable = targets is not None and len(targets) == len(items)
    return targets if usable and not getattr(items, "target_transform", None) else None
