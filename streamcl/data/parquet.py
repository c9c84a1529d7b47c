"""Parquet files: encoded images as Hugging Face's `datasets` writes them, or any other table."""

import io
import json
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamcl.core.errors import DataError, SourceError
from streamcl.data.columns import (
    Choice,
    Name,
    asked_column,
    cell_label,
    cell_labels,
    cell_time,
    find_label_column,
    label_columns,
    tidy,
)
from streamcl.data.dataset import Dataset, ImageSource
from streamcl.data.spool import Spool
from streamcl.data.table import Rows, read_table
from streamcl.samples.labels import Label

_BATCH_ROWS = 256
_BUFFER_NBYTES = 2**20


@dataclass(frozen=True)
class _Shard:
    path: Path
    image_column: str
    labels: list[Any]
    times: list[float]


class _Images(ImageSource):
    """Spooled on first use: a stream visits rows in any order, and Parquet has only row groups."""

    def __init__(self, shards: list[_Shard]) -> None:
        self.shards = shards
        self.first_rows = [0, *accumulate(len(shard.labels) for shard in shards)]
        self.spool: Spool | None = None
        self.lock = threading.Lock()

    def open(self, row: int) -> IO[bytes]:
        with self.lock:
            self.spool = self.spool or self._copy()
        return io.BytesIO(self.spool[row])

    def describe(self, row: int) -> str:
        index = bisect_right(self.first_rows, row) - 1
        return f"row {row - self.first_rows[index]} of {self.shards[index].path}"

    def _copy(self) -> Spool:
        spool = Spool()
        try:
            for shard in self.shards:
                for encoded in _encoded_images(shard):
                    spool.append(encoded)
        except (DataError, OSError) as error:
            raise SourceError(str(error)) from error
        return spool


def read_parquet(paths: Sequence[Path], choice: Choice) -> Dataset:
    rows = (row for path in paths for row in _rows(path, None))
    return choice.read(paths, rows, lambda: _read_table(paths, choice))


def parquet_rows(path: Path, choice: Choice) -> Rows:
    with _opened(path) as file:
        (label, *_) = *label_columns(file.schema_arrow.names, choice.label), None
    return _rows(path, None if choice.amounts else label, choice.lists)


def _read_table(paths: Sequence[Path], choice: Choice) -> Dataset:
    with _opened(paths[0]) as file:
        schema = file.schema_arrow
        label = find_label_column(paths[0], schema.names, choice.label, list(_class_names(schema)))
    if not _image_columns(schema, choice):
        rows = (
            row
            for path in paths
            for row in _rows(path, None if choice.amounts else label, choice.lists)
        )
        return read_table(paths, rows, replace(choice, label=label))
    shards = [_read_shard(path, choice) for path in paths]
    labels = [label for shard in shards for label in shard.labels]
    if not labels:
        raise DataError(f"{paths[0]} has no rows")
    times = np.concatenate([shard.times for shard in shards]) if choice.time else None
    made = Dataset.ungrouped if choice.lists else Dataset.of
    return replace(made(_Images(shards), labels), times=times)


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
                if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):
                    with suppress(OSError):  # It is then counted as unreadable.
                        cell = (shard.path.parent / cell["path"]).read_bytes()
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _rows(path: Path, label: str | None, lists: bool = False) -> Rows:
    with _opened(path) as file:
        label = label and asked_column(path, file.schema_arrow.names, label)
        names = _class_names(file.schema_arrow).get(label or "")
        coded, header = _coded_columns(file.schema_arrow), list(map(Name, file.schema_arrow.names))
        if len(set(header)) < len(header):
            raise DataError(f"{path} has two columns whose names differ only in case, if at all")
        rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            row |= {
                name: str(row[name]) for name in coded if row[name] is not None and name != label
            }
            if label:
                row[label] = (_labels if lists else _label)(row[label], names, path, number)
            yield path, f"row {number} of {path}", dict(zip(header, row.values(), strict=True))


def _read_shard(path: Path, choice: Choice) -> _Shard:
    with _opened(path) as file:
        schema = file.schema_arrow
        if len(images := _image_columns(schema, choice)) != 1:
            raise DataError(
                f"{path} must have one column of encoded images, and has {len(images)}; give "
                f"--columns one of: {', '.join(schema.names)}"
            )
        class_names = _class_names(schema)
        column = find_label_column(path, schema.names, choice.label, list(class_names))
        values = file.read([column]).column(0).to_pylist()
        time = choice.time and asked_column(path, schema.names, choice.time)
        cells = file.read([time]).column(0).to_pylist() if time else []
    names = class_names.get(column)
    read = _labels if choice.lists else _label
    labels = [read(value, names, path, row) for row, value in enumerate(values)]
    times = [cell_time(cell, f"row {row} of {path}") for row, cell in enumerate(cells)]
    return _Shard(path, images[0], labels, times)


def _image_columns(schema: Any, choice: Choice) -> list[str]:
    asked = choice.inputs and [tidy(name) for name in choice.inputs.split(",")]
    images = (field.name for field in schema if _holds_bytes(field.type))
    return [name for name in images if not asked or tidy(name) in asked]


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _coded_columns(schema: Any) -> list[str]:
    """Parquet stores a pandas `Categorical` of integers as plain ones, with a note."""
    notes = (schema.pandas_metadata or {}).get("columns", [])
    noted = {note["field_name"] for note in notes if note["pandas_type"] == "categorical"}
    noted |= {*_class_names(schema), *(f.name for f in schema if pa.types.is_dictionary(f.type))}
    kinds = {f.name: getattr(f.type, "value_type", f.type) for f in schema if f.name in noted}
    return [name for name, kind in kinds.items() if pa.types.is_integer(kind)]


def _class_names(schema: Any) -> dict[str, list[str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    features = {column: _innermost(feature) for column, feature in features.items()}
    return {column: feature["names"] for column, feature in features.items() if "names" in feature}


def _innermost(feature: Any) -> Any:
    """Of a column of lists, what describes their items."""
    return feature[0] if isinstance(feature, list) else feature.get("feature", feature)


def _labels(cell: object, names: list[str] | None, path: Path, row: int) -> tuple[Label, ...]:
    return tuple(_label(one, names, path, row) for one in cell_labels(cell, f"row {row} of {path}"))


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
