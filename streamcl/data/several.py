"""Several data sets as one, in which each is a task with labels of its own."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset, Sample
from streamcl.data.opening import unpacked
from streamcl.data.prompts import with_answers
from streamcl.data.splits import Splits


@dataclass(frozen=True)
class _Joined:
    parts: Sequence[Dataset]
    starts: list[int]

    @property
    def kind(self) -> str:
        return self.parts[0].source.kind

    def read(self, row: int) -> Sample:
        part = bisect_right(self.starts, row) - 1
        return self.parts[part].sample(row - self.starts[part])


def as_tasks(paths: Sequence[Path], opened: Sequence[Splits]) -> Splits:
    for path, splits in zip(paths, opened, strict=True):
        if (kind := splits.train.source.kind) != opened[0].train.source.kind:
            raise DataError(
                f"{path} holds {kind}, and {paths[0]} does not; a learner takes one kind"
            )
    names, origins = _names(paths), [splits.test_origin for splits in opened]
    return Splits(
        _joined(names, [splits.train for splits in opened]),
        _joined(names, [splits.test for splits in opened]),
        " or ".join(dict.fromkeys(origins)),
        tuple(data for splits in opened for data in splits.whole),
    )


def _names(paths: Sequence[Path]) -> list[str]:
    """The last part of each path, in lower case like any task's name. Twins get a number."""
    names: list[str] = []
    for path in paths:
        # torchvision keeps every data set's IDX files in a folder called raw.
        named = path.parent if path.name == "raw" else path
        stem = (
            (named.name if path.is_dir() else unpacked(named).stem)
            .casefold()
            .replace(",", " ")
            .strip()
        )
        numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        names.append(next(name for name in numbered if name not in names))
    return names


def _joined(names: list[str], parts: list[Dataset]) -> Dataset:
    sizes = [len(part) for part in parts]
    labels = [
        f"{name}/{part.label(index)}"
        for name, part in zip(names, parts, strict=True)
        for index in range(len(part))
    ]
    data = Dataset.of(_Joined(parts, [0, *accumulate(sizes)]), labels)
    if parts[0].answers is not None:
        answers = [part.target(index) for part in parts for index in range(len(part))]
        return with_answers(data.source, list(map(str, answers)), np.repeat(names, sizes).tolist())
    return replace(data, tasks=np.repeat(np.array(names, object), sizes))
