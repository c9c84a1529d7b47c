"""Finding a data set's training and test samples."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset
from streamcl.data.folders import IMAGE_SUFFIXES, is_hidden, read_class_folders, subfolders
from streamcl.data.idx import image_files, is_idx, read_idx
from streamcl.data.jsonl import JSONL_SUFFIXES, read_jsonl
from streamcl.data.parquet import read_parquet

BUNDLED = Path(__file__).with_name("fashion-mnist")
DEFAULT_HOLDOUT = 0.1
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k"),
    "validation": ("val", "valid", "validation"),
}
Readers = dict[str, Callable[[], Dataset]]


@dataclass(frozen=True)
class Splits:
    train: Dataset
    test: Dataset
    #: Where the test samples came from, in words.
    test_origin: str


def open_splits(
    path: Path, holdout: float | None = None, label_column: str | None = None, seed: int = 0
) -> Splits:
    """With `holdout`, or with no test split, test on a seeded share of the training data."""
    readers = _find_splits(path, label_column)
    train = readers["train"]()
    tested = next((split for split in ("test", "validation") if split in readers), None)
    if holdout is not None or tested is None:
        return _hold_out(train, holdout or DEFAULT_HOLDOUT, seed)
    test = readers[tested]()
    if set(train.names).isdisjoint(test.names):
        raise DataError(
            f"the splits of {path} share no class: training has {train.names[:3]}, and "
            f"{tested} has {test.names[:3]}"
        )
    _refuse_near_misses(train, test)
    return Splits(train, test, f"the {tested} split")


def _find_splits(path: Path, label_column: str | None) -> Readers:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    read: Callable[[Sequence[Path], str | None], Dataset]
    if path.is_file():
        read = read_jsonl if path.suffix.lower() in JSONL_SUFFIXES else read_parquet
        return {"train": partial(read_idx if is_idx(path) else read, [path], label_column)}
    files = list(path.rglob("*"))

    def with_suffix(suffixes: Collection[str]) -> Iterator[Path]:
        found = (file for file in files if file.suffix.lower() in suffixes)
        return (file for file in found if not is_hidden(file.relative_to(path)))

    read, shards = read_parquet, sorted(with_suffix([".parquet"]))
    # Folders of images often have a metadata.jsonl beside them, and texts an earlier run's plot.
    no_classes = {path, *(file.parent for file in with_suffix([".safetensors"]))}
    if not shards and all(file.parent in no_classes for file in with_suffix(IMAGE_SUFFIXES)):
        read, shards = read_jsonl, sorted(with_suffix(JSONL_SUFFIXES))
        if not shards:
            visible = (file for file in files if not is_hidden(file.relative_to(path)))
            read, shards = read_idx, image_files(visible)
    if shards:
        groups = _group_shards(path, shards)
        return {split: partial(read, groups[split], label_column) for split in groups}
    # A class may be called "train", so a split is a folder that holds folders.
    folders = {_split_named([f.name]): f for f in subfolders(path) if subfolders(f)}
    if "train" not in folders:
        _refuse_folders_that_are_no_classes(path)
        return {"train": partial(read_class_folders, path)}
    return {split: partial(read_class_folders, folders[split]) for split in folders if split}


def _refuse_folders_that_are_no_classes(path: Path) -> None:
    """Read as classes, these would give a high accuracy that means nothing."""
    folders = subfolders(path)
    if len(folders) == 1:
        raise DataError(f"{path} has one class folder only. Is the data in {folders[0]}?")
    if folders and all(_split_named([folder.name]) for folder in folders):
        raise DataError(f"{folders[0]} must hold one folder of images for each class")


def _group_shards(root: Path, shards: list[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for shard in shards:
        words = re.findall("[tT]10[kK]|[a-zA-Z]+", str(shard.relative_to(root)))
        groups.setdefault(_split_named(words) or "unnamed", []).append(shard)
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
    return groups


def _split_named(words: Sequence[str]) -> str | None:
    """The last word wins, so that `train-data/test.parquet` is a test file."""
    for word in reversed(words):
        for split, spellings in _SPLIT_WORDS.items():
            if word.lower() in spellings:
                return split
    return None


def _refuse_near_misses(train: Dataset, test: Dataset) -> None:
    """A test class spelled differently would silently drop out of the evaluation."""
    spellings = {str(name).strip().casefold(): name for name in train.names}
    for name in sorted(set(test.names) - set(train.names), key=str):
        if (twin := spellings.get(str(name).strip().casefold())) is not None:
            raise DataError(f"test class {name!r} is spelled {twin!r} in the training data")


def _hold_out(data: Dataset, share: float, seed: int) -> Splits:
    """Take the same share of each class, and at least one sample where the class has two."""
    order = np.lexsort((np.random.default_rng([seed, 0]).random(len(data)), data.classes))
    held = np.zeros(len(data), bool)
    for members in np.split(order, np.cumsum(np.bincount(data.classes))[:-1]):
        held[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise DataError("there is no test split, and no class has a second sample to hold out")
    origin = f"{100 * share:g}% of the training data, held out"
    return Splits(data.take(np.flatnonzero(~held)), data.take(np.flatnonzero(held)), origin)
