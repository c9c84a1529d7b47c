"""A labelled data set whose samples are read only when they are asked for."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, Self

import numpy as np
from PIL import UnidentifiedImageError

from streamcl.core.errors import DataError, SourceError
from streamcl.core.prompt import Prompt
from streamcl.samples.labels import Label
from streamcl.samples.pixels import DECODE_ERRORS, as_pixels, open_image

Sample = np.ndarray | str | Prompt | dict[str, Any] | list[Any]
_DIGESTED_ROWS = 32
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k"),
    "validation": ("val", "valid", "validation"),
}


class Source(Protocol):
    @property
    def kind(self) -> str:
        """One of "images", "texts", "features" and "prompts"."""

    def read(self, row: int) -> Sample: ...


class ImageSource(ABC):
    kind = "images"

    @abstractmethod
    def open(self, row: int) -> Path | IO[bytes]: ...

    @abstractmethod
    def describe(self, row: int) -> str:
        """Where a user would find this image."""

    def read(self, row: int) -> np.ndarray:
        return read_image(self.open(row), partial(self.describe, row))


def read_image(file: Path | IO[bytes], describe: Callable[[], str]) -> np.ndarray:
    try:
        with open_image(file) as image:
            return as_pixels(image)
    except DECODE_ERRORS as error:
        cause = "not an image file" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"cannot read {describe()}: {cause}") from error


@dataclass(frozen=True)
class Dataset:
    source: Source
    #: For each sample, its row in the source and its index in `names`.
    rows: np.ndarray
    classes: np.ndarray
    names: list[Label]
    #: For each sample, its task's name, where the file gives one.
    tasks: np.ndarray | None = None
    #: Likewise its split's name, and its time.
    splits: np.ndarray | None = None
    times: np.ndarray | None = None
    #: From a table: the inputs' columns, then the label's.
    columns: tuple[str, ...] = ()
    #: For prompts, each one's answer, and its class is its task. Else a number or a list.
    answers: np.ndarray | None = None

    @classmethod
    def of(cls, source: Source, labels: Sequence[Label]) -> Self:
        names = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        indices = {name: index for index, name in enumerate(names)}
        classes = np.array([indices[label] for label in labels], np.int64)
        return cls(source, np.arange(len(labels)), classes, names)

    @classmethod
    def ungrouped(cls, source: Source, targets: Sequence[Any]) -> Self:
        """For numbers, and for lists of labels."""
        answers = np.fromiter(targets, object, len(targets))
        return replace(cls.of(source, [0] * len(targets)), answers=answers)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> Self:
        by_sample: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **by_sample)

    def label(self, index: int) -> Label:
        return self.names[self.classes[index]]

    def target(self, index: int) -> Any:
        return self.label(index) if self.answers is None else self.answers[index]

    def sample(self, index: int) -> Sample:
        return self.source.read(int(self.rows[index]))

    def digest(self) -> bytes:
        """Of its targets, and of a table's cells or else of some of its inputs."""
        answers = None if self.answers is None else self.answers.tolist()
        digest = hashlib.sha256(ascii((self.names, answers)).encode() + self.classes.tobytes())
        digest.update(whole := getattr(self.source, "digest", b""))
        for index in range(0, 0 if whole else len(self), 1 + len(self) // _DIGESTED_ROWS):
            with suppress(DataError, SourceError):
                x: Any = self.sample(index)
                x = x.turns if isinstance(x, Prompt) else x
                digest.update(np.asarray(x).tobytes() if hasattr(x, "shape") else ascii(x).encode())
        return digest.digest()


def sample_nbytes(sample: Sample) -> int:
    return sample.nbytes if isinstance(sample, np.ndarray | Prompt) else len(sample)


def split_named(words: Sequence[str]) -> str | None:
    """The last word wins, so that `train-data/test.parquet` is a test file."""
    for word in reversed(words):
        for split, spellings in _SPLIT_WORDS.items():
            if word.lower() in spellings:
                return split
    return None
