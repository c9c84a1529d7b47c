"""Parquet files as Hugging Face's `datasets` writes them: an image column and a label column."""

import io
import json
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamcl.core.errors import DataError
from streamcl.core.labels import Label
from streamcl.data.columns import cell_label, find_label_column
from streamcl.data.dataset import Dataset, ImageSource

_BATCH_ROWS = 256
_BUFFER_NBYTES = 2**20


@dataclass(frozen=True)
class _Shard:
    path: Path
    image_column: str
    labels: list[Label]


class _Spool(ImageSource):
    """The encoded images, copied to a temporary file on first use.

    A stream visits rows in any order, and Parquet can only be read a row group at a time.
    """

    def __init__(self, shards: list[_Shard]) -> None:
        self.shards = shards
        self.first_rows = [0, *accumulate(len(shard.labels) for shard in shards)]
        self.offsets = array("q")
        self.file: IO[bytes] | None = None
        self.lock = threading.Lock()

    def open(self, row: int) -> IO[bytes]:
        with self.lock:
            file = self.file or self._copy()
            file.seek(self.offsets[row])
            return io.BytesIO(file.read(self.offsets[row + 1] - self.offsets[row]))

    def describe(self, row: int) -> str:
        index = bisect_right(self.first_rows, row) - 1
        return f"row {row - self.first_rows[index]} of {self.shards[index].path}"

    def _copy(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the data set)
        weakref.finalize(self, file.close)
        self.offsets = array("q", [0])
        for shard in self.shards:
            for encoded in _encoded_images(shard):
                self.offsets.append(self.offsets[-1] + file.write(encoded))
        self.file = file
        return file


def read_parquet(paths: Sequence[Path], label_column: str | None) -> Dataset:
    shards = [_read_shard(path, label_column) for path in paths]
    labels = [label for shard in shards for label in shard.labels]
    if not labels:
        raise DataError(f"{paths[0]} has no rows")
    return Dataset.of(_Spool(shards), labels)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_NBYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from error


def _encoded_images(shard: _Shard) -> Iterator[bytes]:
    with _opened(shard.path) as file:
        for batch in file.iter_batches(
            _BATCH_ROWS, columns=[shard.image_column], use_threads=False
        ):
            for cell in batch.column(0).to_pylist():
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _read_shard(path: Path, label_column: str | None) -> _Shard:
    with _opened(path) as file:
        schema = file.schema_arrow
        images = [field.name for field in schema if _holds_bytes(field.type)]
        if len(images) != 1:
            raise DataError(
                f"{path} must have one column of encoded images, and has {len(images)} among: "
                f"{', '.join(schema.names)}"
            )
        class_names = _class_names(schema)
        column = find_label_column(path, schema.names, label_column, list(class_names))
        values = file.read([column]).column(0).to_pylist()
    names = class_names.get(column)
    labels = [_label(value, names, path, row) for row, value in enumerate(values)]
    return _Shard(path, images[0], labels)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _class_names(schema: Any) -> dict[str, list[str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {column: feature["names"] for column, feature in features.items() if "names" in feature}


def _label(cell: object, names: list[str] | None, path: Path, row: int) -> Label:
    value = cell_label(cell, f"row {row} of {path}")
    if names is None or isinstance(value, str):
        return value
    if not 0 <= value < len(names):
        raise DataError(
            f"row {row} of {path} has label {value}, outside its {len(names)} classes. If it is "
            "an unlabelled test split, use --holdout"
        )
    return names[value]
