"""Telling what format a path holds, and which of its files belong to which split."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.arrays import npz_splits
from streamcl.data.cifar import LAYOUTS, cifar_splits
from streamcl.data.columns import Choice
from streamcl.data.dataset import Dataset, split_named
from streamcl.data.folders import is_image_name, read_class_folders, subfolders, walk, warn_of
from streamcl.data.formats import (
    ARFF,
    CSV,
    JSON,
    JSONL,
    PARQUET,
    SHEETS,
    TABLES,
    Format,
    Read,
    format_of,
    read_files,
    with_their_like,
)
from streamcl.data.idx import image_files, is_idx, read_idx

Readers = dict[str, Callable[[], Dataset]]
_FORMATS = "CSV, spreadsheets, ARFF, JSON, Parquet or .npz"
#: By suffixes: what such a file is, and what to do with it.
_OTHERS = {
    ".numbers": "a spreadsheet of Apple's; export it as CSV",
    ".zip .gz .tar .tgz .bz2 .xz .zst .7z .rar": "an archive; unpack it",
    ".svm .libsvm .svmlight": "in LIBSVM's format; load it with sklearn.datasets."
    "load_svmlight_file, and save it as .npz with dense x and y",
    ".vw": "in Vowpal Wabbit's format; save it as JSON Lines",
    ".npy": "one array; save the inputs and the labels together, by numpy.savez(path, x=x, y=y)",
    ".feather .arrow .ipc .orc .avro": "another columnar format; save it as Parquet",
    ".h5 .hdf5 .hdf .mat .nc": "a container of arrays; save the inputs and the labels as .npz",
    ".pkl .pickle .joblib .pt .pth": "a pickle, which could run code; save its table as Parquet",
    ".db .sqlite .sqlite3 .duckdb": "a database; export the table as CSV or Parquet",
    ".dta .sav .sas7bdat .xpt .rds .rda .rdata": "a statistics program's; export it as CSV",
    ".xml .xrff .html": "markup; save its table as CSV",
}
_REFUSALS = {suffix: text for suffixes, text in _OTHERS.items() for suffix in suffixes.split()}


@dataclass
class _Contents:
    """Images are not listed, since there may be millions."""

    files: list[Path] = field(default_factory=list)
    image_folders: set[Path] = field(default_factory=set)

    def with_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return sorted(file for file in self.files if file.suffix.lower() in suffixes)


def find_splits(path: Path, choice: Choice) -> Readers:
    if path.is_file():
        return _of_file(path, choice)
    contents = _Contents()
    for folder, names in walk(path):
        contents.files += [Path(folder, name) for name in names if not is_image_name(name)]
        if any(map(is_image_name, names)):
            contents.image_folders.add(Path(folder))
    # An earlier run's folder has a plot in it.
    contents.image_folders -= {path, *(f.parent for f in contents.with_suffix([".safetensors"]))}
    if found := _of_tables(path, contents, choice, PARQUET):
        return found
    # Class folders often have a table of metadata beside them.
    if not _has_classes(path, contents) or choice != Choice():
        if found := _of_tables(path, contents, choice, JSONL):
            return found
        idx = image_files(contents.files)
        cifar = sorted({file.parent for file in contents.files if file.parent.name in LAYOUTS})
        if cifar and len(homes := {*cifar, *(file.parent for file in idx)}) > 1:
            listed = ", ".join(sorted(map(str, homes)))
            raise DataError(f"{path} holds several data sets; give one of: {listed}")
        if cifar:
            return cifar_splits(cifar[0], choice.label)
        if idx:
            return _by_split(path, idx, read_idx, choice)
        if npz := contents.with_suffix([".npz"]):
            return npz_splits(npz, choice)
        for one in (CSV, ARFF, SHEETS) + (JSON,) * (not contents.image_folders):
            if found := _of_tables(path, contents, choice, one):
                return found
        if not contents.image_folders and (others := contents.with_suffix(_REFUSALS)):
            return _of_file(others[0], choice)
    return _class_folders(path)


def _of_tables(root: Path, contents: _Contents, choice: Choice, first: Format) -> Readers:
    """Empty unless the folder has a file of the `first` format."""
    if not (tables := sorted(filter(first.has, contents.files))):
        return {}
    # An earlier run's results may lie among the data.
    runs = {
        file.parent for file in contents.files if file.name in ("result.json", "leaderboard.tex")
    }
    files = sorted(file for file in contents.files if file.parent not in runs - {root})
    others = [file for one in TABLES if one is not first for file in filter(one.has, files)]
    taken = with_their_like(tables, others, choice)
    refused = (file for file in files if file.suffix.lower() in {*_REFUSALS, ".npz"})
    left = {*tables, *others, *refused}.difference(taken)
    readers = _by_split(root, taken, read_files, choice)
    warn_of(sorted(left), "that are copies, or have other columns or another format")
    return readers


def _of_file(path: Path, choice: Choice) -> Readers:
    if (suffix := path.suffix.lower()) == ".npz":
        return npz_splits([path], choice)
    if is_idx(path):
        return {"train": partial(read_idx, [path], choice)}
    if not format_of(path):
        if suffix in _REFUSALS:
            raise DataError(f"{path} is {_REFUSALS[suffix]}. The formats read are {_FORMATS}")
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise DataError(f"cannot tell {path}'s format by its suffix; give {_FORMATS}")
    return {"train": partial(read_files, [path], choice)}


def _has_classes(path: Path, contents: _Contents) -> bool:
    """Whether the images lie in several folders that are named for something but a split."""
    names = set()
    for folder in contents.image_folders:
        parts = folder.relative_to(path).parts
        names.update([part for part in parts[:2] if not split_named(_words(part))][:1])
    return len(names) > 1


def _class_folders(path: Path) -> Readers:
    # A class may be called "train", so a split is a folder that holds folders.
    folders = {split_named([f.name]): f for f in subfolders(path) if subfolders(f)}
    if "train" in folders:
        return {split: partial(read_class_folders, folders[split]) for split in folders if split}
    # Read as classes, these would give a high accuracy that means nothing.
    if len(inside := subfolders(path)) == 1:
        raise DataError(f"{path} has one class folder only. Is the data in {inside[0]}?")
    if inside and all(split_named([folder.name]) for folder in inside):
        raise DataError(f"{inside[0]} must hold one folder of images for each class")
    return {"train": partial(read_class_folders, path)}


def _words(text: str) -> list[str]:
    return re.findall("[tT]10[kK]|[a-zA-Z]+", text)


def _by_split(root: Path, shards: list[Path], read: Read, choice: Choice) -> Readers:
    groups: dict[str, list[Path]] = {}
    for shard in shards:
        split = split_named(_words(os.path.relpath(shard, root)))
        groups.setdefault(split or "unnamed", []).append(shard)
    if "train" not in groups and "unnamed" in groups:
        groups["train"] = groups.pop("unnamed")
    if "train" not in groups:
        raise DataError(f"{root} has no training file, such as train{shards[0].suffix}")
    if "unnamed" in groups:
        raise DataError(
            f"cannot tell which split {groups['unnamed'][0]} is in; put train, test or "
            "validation in its name"
        )
    if len(folders := {shard.parent for shard in groups["train"]}) > 1:
        raise DataError(
            f"{root} has training files in several folders; give one of: "
            f"{', '.join(sorted(map(str, folders)))}"
        )
    return {split: partial(read, files, choice) for split, files in groups.items()}
