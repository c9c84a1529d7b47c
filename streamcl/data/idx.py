"""IDX files, MNIST's format: images in one file and their labels in another, plain or gzipped."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice
from streamcl.data.dataset import Dataset

#: The images are held in memory.
MAX_NBYTES = 2 * 2**30
_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d[-._](?:ubyte|int)(?:\.gz)?", re.IGNORECASE)
_INTEGER_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}


@dataclass(frozen=True)
class _Pixels:
    images: np.ndarray
    kind = "images"

    def read(self, row: int) -> np.ndarray:
        return self.images[row, :, :, :3]


def is_idx(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def image_files(paths: Iterable[Path]) -> list[Path]:
    """One of each, though downloads often hold an archive beside what was unpacked from it."""
    found: dict[tuple[Path, str], Path] = {}
    for path in sorted(filter(is_idx, paths), key=lambda path: (len(str(path)), path)):
        if path.is_file():
            found.setdefault((_home(path), _name(path)[0]), path)
    return sorted(_beside(path, "images") for path in found.values())


def read_idx(paths: Sequence[Path], choice: Choice) -> Dataset:
    if len(paths) > 1:
        names = ", ".join(map(str, paths))
        raise DataError(f"these IDX files are different data sets; give one of: {names}")
    image_path, label_path = (_beside(paths[0], kind) for kind in ("images", "labels"))
    images, labels = _array(image_path), _array(label_path)
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3, 4):
        raise DataError(f"{image_path} must hold bytes, N×H×W or N×H×W×C, not {images.shape}")
    if labels.shape != images.shape[:1]:
        raise DataError(
            f"{label_path} must hold a label for each of {len(images):,} images, and its shape "
            f"is {labels.shape}"
        )
    return Dataset.of(_Pixels(images), labels.tolist())


def _name(path: Path) -> tuple[str, ...]:
    """What it shares with its partner, and "images" or "labels"."""
    match = _NAME.fullmatch(path.name.lower())
    return match.groups() if match else ()


def _home(path: Path) -> Path:
    """Some tools unpack each archive into a folder of its own name."""
    return path.parent.parent if is_idx(path.parent) else path.parent


def _beside(path: Path, kind: str) -> Path:
    """The file of that kind in `path`'s pair. An unpacked one goes before its archive."""
    home, wanted = _home(path), (_name(path)[0], kind)
    named = [entry for entry in home.iterdir() if _name(entry) == wanted]
    inside = [file for entry in named if entry.is_dir() for file in entry.iterdir()]
    if not (files := [file for file in named + inside if file.is_file() and _name(file) == wanted]):
        raise DataError(f"{path} has no file of {kind} beside it")
    return min(files, key=lambda file: (_is_gzipped(file), len(file.parts), file))


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _array(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            zero, code, axes = struct.unpack(">HBB", file.read(4))
            if zero or code not in _INTEGER_TYPES:
                raise DataError(
                    f"{path} is not an IDX file of integers; if it is gzipped, end its name in .gz"
                )
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            dtype = np.dtype(_INTEGER_TYPES[code])
            if not 0 < (nbytes := math.prod(shape) * dtype.itemsize) <= MAX_NBYTES:
                raise DataError(f"{path} has shape {shape}, and must hold from 1 byte to 2 GiB")
            data = file.read(nbytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    except struct.error as error:
        raise DataError(f"{path} ends inside its header") from error
    if len(data) != nbytes:
        problem = "is cut short" if len(data) < nbytes else "has bytes left over"
        raise DataError(f"{path} {problem}: its header gives the shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape)
