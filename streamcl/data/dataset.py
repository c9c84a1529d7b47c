"""A labelled data set of texts, or of images that are decoded only when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Protocol, Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from streamcl.core.errors import DataError
from streamcl.core.images import DECODE_ERRORS, as_pixels
from streamcl.core.labels import Label

Sample = np.ndarray | str


class Source(Protocol):
    @property
    def kind(self) -> str:
        """Either "images" or "texts"."""

    def read(self, row: int) -> Sample: ...


class ImageSource(ABC):
    kind = "images"

    @abstractmethod
    def open(self, row: int) -> Path | IO[bytes]: ...

    @abstractmethod
    def describe(self, row: int) -> str:
        """Where a user would find this image."""

    def read(self, row: int) -> np.ndarray:
        try:
            with Image.open(self.open(row)) as image:
                return as_pixels(image)
        except DECODE_ERRORS as error:
            cause = "not an image file" if isinstance(error, UnidentifiedImageError) else error
            raise DataError(f"cannot read {self.describe(row)}: {cause}") from error


@dataclass(frozen=True)
class Dataset:
    source: Source
    #: For each sample, its row in the source and its index in `names`.
    rows: np.ndarray
    classes: np.ndarray
    names: list[Label]
    #: For each sample, its task's name, where the file gives one.
    tasks: np.ndarray | None = None

    @classmethod
    def of(cls, source: Source, labels: Sequence[Label]) -> Self:
        names = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        indices = {name: index for index, name in enumerate(names)}
        classes = np.array([indices[label] for label in labels], np.int64)
        return cls(source, np.arange(len(labels)), classes, names)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> Self:
        tasks = None if self.tasks is None else self.tasks[indices]
        return replace(self, rows=self.rows[indices], classes=self.classes[indices], tasks=tasks)

    def label(self, index: int) -> Label:
        return self.names[self.classes[index]]

    def sample(self, index: int) -> Sample:
        return self.source.read(int(self.rows[index]))


def sample_nbytes(sample: Sample) -> int:
    return len(sample) if isinstance(sample, str) else sample.nbytes
