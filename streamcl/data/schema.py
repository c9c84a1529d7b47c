"""What the training split has settled about a table. Every other split is read in the same way."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamcl.core.errors import DataError


@dataclass
class Schema:
    #: Whether names and a CSV file's categories are in lower case, as a stored run may need them.
    folds: bool = False
    #: The kind of sample, and its columns. None until the training split has been read.
    inputs: tuple[str, list[str]] | None = None
    #: The columns that every training row has.
    required: list[Any] = field(default_factory=list)
    #: By tidied name: the user's spelling, and the convention of its numbers or else None.
    names: dict[Any, Any] = field(default_factory=dict)
    conventions: dict[Any, str | None] = field(default_factory=dict)
    #: By tidied name and cell: the commonest spelling of a category.
    spellings: dict[Any, dict[str, str]] = field(default_factory=dict)
    #: Whether all labels are integers.
    has_integers: bool | None = None

    def compare(self, files: Mapping[Path, Counter[Any]], rows: Counter[Path]) -> None:
        """`files` have the rows of each column. A renamed one would be taken for two."""
        (first, usual), *others = files.items()
        always = [name for name, count in usual.items() if count == rows[first]]
        for path, own in others:
            if new := [name for name in own if name not in usual and own[name] == rows[path]]:
                self._require(always, own, path, str(first), new)
        for path, own in files.items():
            new = [name for name in own if name not in self.conventions]
            self._require(self.required, own, path, "the training data", new)
        if self.inputs is None:
            self.required = [name for name in always if all(name in own for _, own in others)]

    def _require(
        self, names: list[Any], own: Collection[Any], path: Path, other: str, new: list[Any]
    ) -> None:
        if lacking := [self.names[name] for name in names if name not in own]:
            instead = f"; it has {self.names[new[0]]!r}" if new else ""
            raise DataError(f"{path} has no column {lacking[0]!r}, which {other} has{instead}")
