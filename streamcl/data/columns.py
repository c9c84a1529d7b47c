"""Finding the label among a table's columns."""

from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.core.labels import Label


def columns_named(columns: list[str], *names: str) -> list[str]:
    return [column for column in columns if column.strip().lower() in names]


def find_label_column(
    path: Path | str, columns: list[str], asked: str | None, typed: list[str]
) -> str:
    """`typed` are the columns that have class names."""
    found = columns_named(columns, *([asked.lower()] if asked else ["label", "labels", "class"]))
    if not asked and not found:
        found = [column for column in typed if column in columns]
    if len(found) != 1:
        problem = f"has no column {asked!r}" if asked else "has no single label column"
        raise DataError(f"{path} {problem}; give --label-column one of: {', '.join(columns)}")
    return found[0]


def cell_label(value: object, place: str, role: str = "label") -> Label:
    if isinstance(value, float) and value.is_integer():  # as pandas often saves integers
        value = int(value)
    if not isinstance(value, str | int):
        raise DataError(f"{place} has {role} {value!r:.40}, not a string or an integer")
    return value
