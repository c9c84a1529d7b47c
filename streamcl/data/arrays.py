"""numpy's .npz files, with an array of inputs and one of labels for each split."""

import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, cell_amount, cell_label, tidy
from streamcl.data.dataset import Dataset, Sample, split_named
from streamcl.samples.pixels import as_pixels

_INPUTS = {"x", "data", "image", "images", "imgs", "inputs", "features", "text", "texts"}
_LABELS = {"y", "label", "labels", "target", "targets"}
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ArraySource:
    array: np.ndarray
    kind: str
    name: str

    def read(self, row: int) -> Sample:
        x = np.array(self.array[row])
        if self.kind == "texts":
            return str(x)
        if self.kind == "features":
            return [None if cell != cell else cell for cell in x.tolist()]
        if x.ndim == 2 or x.shape[2] in _CHANNELS:
            x = np.atleast_3d(x).transpose(2, 0, 1)
        if x.dtype.kind in "iu" and 0 <= x.min() <= x.max() <= 255:
            x = x.astype(np.uint8)
        try:
            return as_pixels(torch.from_numpy(x))
        except (TypeError, ValueError) as error:
            raise DataError(f"cannot read row {row} of {self.name}: {error}") from error


def npz_splits(paths: Sequence[Path], choice: Choice) -> dict[str, Callable[[], Dataset]]:
    """An array's split is in its name, as in x_train, or else in its file's."""
    readers: dict[str, Callable[[], Dataset]] = {}
    for path in paths:
        groups: dict[str, list[str]] = {}
        for name in _names(path):
            split = split_named(_words(path.stem) + _words(name))
            groups.setdefault(split or "", []).append(name)
        if len(groups) > 1:  # The rest are such as the classes' names.
            groups.pop("", None)
        for split, names in groups.items():
            if (split := split or "train") in readers:
                raise DataError(f"{path} is a second .npz file of {split} data; give one of them")
            readers[split] = partial(_read, path, names, choice)
    if "train" not in readers and len(paths) == len(readers) == 1:
        return {"train": readers.popitem()[1]}
    if "train" not in readers:
        raise DataError(f"{paths[0]} has no training arrays, such as x_train and y_train")
    return readers


def _words(name: str) -> list[str]:
    return re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)


def _names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError) as error:
        raise DataError(f"cannot read {path} as .npz: {error}") from error


def _read(path: Path, names: list[str], choice: Choice) -> Dataset:
    def pick(asked: str | None, usual: set[str], unnamed: str, option: str) -> str:
        wanted = {tidy(asked)} if asked else usual | {unnamed}
        found = [name for name in names if wanted & {tidy(name), *map(tidy, _words(name))}]
        if len(found) != 1:
            raise DataError(f"{path} needs {option}, one of: {', '.join(names)}")
        return found[0]

    x_name = pick(choice.inputs, _INPUTS, "arr_0", "--columns")
    y_name = pick(choice.label, _LABELS, "arr_1", "--label-column")
    x, y = _mapped(path, x_name), _mapped(path, y_name)
    if choice.lists:
        if not (y.ndim == 2 and np.isin(y, (0, 1)).all()):
            raise DataError(
                f"{path}: for --target labels, {y_name} has a column of 0s and 1s for each"
            )
        y = np.fromiter((tuple(np.flatnonzero(row).tolist()) for row in y), object, len(y))
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if not x.ndim or y.shape not in ((len(x),), (len(x), 1)):
        raise DataError(f"{path}: {x_name} is {x.shape}, so {y_name} cannot be {y.shape}")
    kind = "texts" if x.dtype.kind == "U" else "features" if x.ndim == 2 else "images"
    is_image = x.ndim == 3 or (x.ndim == 4 and {x.shape[1], x.shape[3]} & set(_CHANNELS))
    if not {"texts": x.ndim == 1, "features": True, "images": is_image}[kind]:
        raise DataError(f"{path}: {x_name} is {x.shape}, which is no images, vectors or texts")
    cells = (y.astype(str) if y.dtype.kind == "S" else y).ravel().tolist()
    places = [f"row {row} of {y_name} in {path}" for row in range(len(cells))]
    source = ArraySource(x, kind, f"{x_name} in {path}")
    if choice.lists:
        return Dataset.ungrouped(source, cells)
    if choice.amounts:
        return Dataset.ungrouped(source, list(map(cell_amount, cells, places)))
    return Dataset.of(source, list(map(cell_label, cells, places)))


def _mapped(path: Path, name: str) -> np.ndarray:
    """Unpacked into a temporary file, since an archive's member cannot be mapped."""
    copy = tempfile.NamedTemporaryFile(suffix=".npy")  # noqa: SIM115 (it lives as long as the map)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            shutil.copyfileobj(member, copy)
        copy.flush()
        array = np.load(copy.name, "r")
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise DataError(f"cannot read {name} in {path} as numbers or strings: {error}") from error
    weakref.finalize(array, copy.close)
    return array
