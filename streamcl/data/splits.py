"""Finding a data set's training and test samples."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice
from streamcl.data.dataset import Dataset, split_named
from streamcl.data.layouts import Readers, find_splits
from streamcl.data.named import located
from streamcl.data.prompts import PromptChoice
from streamcl.data.schema import Schema

BUNDLED = Path(__file__).with_name("fashion-mnist")
DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class Splits:
    train: Dataset
    test: Dataset
    #: Where the test samples came from, in words.
    test_origin: str
    #: What they were taken from, before any holding out.
    whole: tuple[Dataset, ...] = ()

    def digest(self) -> str:
        return hashlib.sha256(b"".join(data.digest() for data in self.whole)).hexdigest()


def open_splits(
    path: Path,
    holdout: float | None = None,
    label_column: str | None = None,
    seed: int = 0,
    *,
    columns: str | None = None,
    time_column: str | None = None,
    generative: bool = False,
    amounts: bool = False,
    tested: bool = True,
    lists: bool = False,
    text_fields: tuple[str, ...] = (),
    folds: bool = False,
) -> Splits:
    """Without `tested`, there are no test samples."""
    choice = (PromptChoice if generative else Choice)(
        label_column, columns, time_column, amounts, lists, text_fields, Schema(folds)
    )
    splits = read_splits(find_splits(located(path), choice), path, holdout, seed, tested)
    if amounts and splits.train.answers is None:
        raise DataError("--target number needs a table, or an .npz file, with a column of numbers")
    if lists and splits.train.answers is None:
        raise DataError("--target labels needs a table, or an .npz file, with a list for each row")
    if generative and splits.train.answers is None:
        raise DataError(
            "--target text needs JSON Lines, CSV or Parquet, with a prompt and a target"
        )
    return splits


def read_splits(
    readers: Readers, path: Path | str, holdout: float | None, seed: int, tested: bool = True
) -> Splits:
    """With `holdout`, or with no test split, test on a seeded share of the training data."""
    train = readers["train"]()
    if train.splits is not None and len(readers) == 1 and {"train", "training"} & set(train.splits):
        readers = _by_column(train, path)
        train = readers["train"]()
    named = next((split for split in ("test", "validation") if split in readers), None)
    if not tested:
        return Splits(train, train.take(np.zeros(0, np.int64)), "the stream itself", (train,))
    if holdout is not None or named is None:
        return replace(hold_out(train, holdout or DEFAULT_HOLDOUT, seed), whole=(train,))
    test = readers[named]()
    if set(train.names).isdisjoint(test.names):
        raise DataError(
            f"the splits of {path} share no {'class' if train.answers is None else 'task'}: "
            f"training has {train.names[:3]}, and {named} has {test.names[:3]}"
        )
    if test.source.kind != train.source.kind:
        raise DataError(f"the splits of {path} hold {train.source.kind} and {test.source.kind}")
    _refuse_near_misses(train, test)
    return Splits(train, test, f"the {named} split", (train, test))


def _by_column(data: Dataset, path: Path | str) -> Readers:
    splits = {name: split_named([name]) for name in set(() if data.splits is None else data.splits)}
    if None in splits.values():
        raise DataError(
            f"the split column of {path} must say train, test or validation, and has: "
            f"{', '.join(sorted(splits)):.200}"
        )
    named = np.vectorize(splits.get)(data.splits)
    return {str(name): partial(data.take, np.flatnonzero(named == name)) for name in set(named)}


def _refuse_near_misses(train: Dataset, test: Dataset) -> None:
    """A test class spelled differently would silently drop out of the evaluation."""
    spellings = {str(name).strip().casefold(): name for name in train.names}
    for name in sorted(set(test.names) - set(train.names), key=str):
        if (twin := spellings.get(str(name).strip().casefold())) is not None:
            raise DataError(f"test class {name!r} is spelled {twin!r} in the training data")


def hold_out(data: Dataset, share: float, seed: int) -> Splits:
    """Take the same share of each class, and at least one sample where the class has two."""
    order = np.lexsort((np.random.default_rng([seed, 0]).random(len(data)), data.classes))
    held = np.zeros(len(data), bool)
    for members in np.split(order, np.cumsum(np.bincount(data.classes))[:-1]):
        held[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise DataError("there is no test split, and no class has a second sample to hold out")
    origin = f"{100 * share:g}% of the training data, held out"
    return Splits(data.take(np.flatnonzero(~held)), data.take(np.flatnonzero(held)), origin)
