"""CIFAR-10 and CIFAR-100 as their authors, and so torchvision, store them: pickled batches."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.arrays import ArraySource
from streamcl.data.dataset import Dataset

#: By folder: the training files, the test file, and the file of names.
LAYOUTS = {
    "cifar-10-batches-py": ("data_batch_?", "test_batch", "batches.meta"),
    "cifar-100-python": ("train", "test", "meta"),
}
_ARRAY_PARTS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _ArraysOnly(pickle.Unpickler):
    """A pickle can otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.partition(".")[0] == "numpy" and name in _ARRAY_PARTS
        if not (is_array or (module, name) == ("_codecs", "encode")):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is no array")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def cifar_splits(folder: Path, label_column: str | None) -> dict[str, Callable[[], Dataset]]:
    train, test, meta = LAYOUTS[folder.name]
    return {
        split: partial(_read, folder, pattern, meta, label_column)
        for split, pattern in (("train", train), ("test", test))
    }


def _read(folder: Path, pattern: str, meta: str, label_column: str | None) -> Dataset:
    usual = "fine_label" if folder.name == "cifar-100-python" else "label"
    column = (label_column or usual).lower().removesuffix("s")
    try:
        batches = [_load(path) for path in sorted(folder.glob(pattern)) or [folder / pattern]]
        names = _load(folder / meta)[f"{column}_names"]
        labels = [names[code] for batch in batches for code in batch[f"{column}s"]]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    except (OSError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise DataError(f"cannot read {folder} as CIFAR: {error!r}") from error
    return Dataset.of(ArraySource(images, "images", str(folder)), labels)


def _load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        found = _ArraysOnly(file, encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: cell for key, cell in found.items()}
