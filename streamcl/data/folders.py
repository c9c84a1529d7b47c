"""A folder that holds one folder of images for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset, ImageSource

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "avif bmp gif heic heif hif jfif jpeg jpg pbm pgm png ppm tif tiff webp".split()
)
#: What lies beside images, and is none.
_NOTES = (".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini", ".xmp", ".aae")


@dataclass(frozen=True)
class _Files(ImageSource):
    root: Path
    names: list[str]

    def open(self, row: int) -> Path:
        return self.root / self.names[row]

    def describe(self, row: int) -> str:
        return str(self.open(row))


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def subfolders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and _is_visible(e.name))


def walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names, as strings: a `Path` for each would take far longer."""
    above: dict[str, frozenset[str]] = {}
    for folder, inside, names in os.walk(root, followlinks=True, onerror=_refuse):
        # A link to a folder above it would never end.
        real, outer = os.path.realpath(folder), above.pop(folder, frozenset())
        if any(f"{other}{os.sep}".startswith(f"{real}{os.sep}") for other in outer):
            raise DataError(f"{folder} is a link to {real}, a folder that holds it")
        # A link to a folder that is gone is listed as a file, and its images would be left out.
        for path in (os.path.join(folder, name) for name in names if "." not in name):
            if not os.path.exists(path):
                raise DataError(f"{path} is a link to {os.readlink(path)}, which does not exist")
        inside[:] = filter(_is_visible, inside)
        above |= {os.path.join(folder, name): outer | {real} for name in inside}
        yield folder, list(filter(_is_visible, names))


def read_class_folders(root: Path) -> Dataset:
    files: list[str] = []
    labels: list[str] = []
    left: list[Path] = []
    for top in subfolders(root):
        listed = [
            os.path.join(inside, name)
            for folder, names in walk(top)
            for inside in [os.path.relpath(folder, root)]
            for name in names
        ]
        found = list(filter(is_image_name, listed))
        others = (name for name in listed if not is_image_name(name))
        left += (root / name for name in others if not (found and name.lower().endswith(_NOTES)))
        files += sorted(found, key=lambda name: name.split(os.sep))
        labels += [top.name] * len(found)
    if not files:
        raise DataError(
            f"{root} has no Parquet, CSV, JSON Lines, .npz or IDX files, nor class folders of "
            f"images, such as {root / 'cat' / '1.png'}"
        )
    warn_of(left, "that are no images of a format that can be read")
    return Dataset.of(_Files(root, files), labels)


def warn_of(left: Sequence[Path], cause: str) -> None:
    if left:
        named = ", ".join(map(str, left[:5])) + f" and {len(left) - 5:,} more" * (len(left) > 5)
        warnings.warn(f"files {cause} are left out: {named}", stacklevel=2)


def _refuse(error: OSError) -> None:
    """`os.walk` would pass over a folder that it may not read."""
    if os.path.basename(error.filename) != "lost+found":
        raise DataError(f"cannot list {error.filename}: {error.strerror}") from error


def _is_visible(name: str) -> bool:
    """Archive tools, notebooks and spreadsheets leave these beside the data."""
    return not name.startswith((".", "~$")) and name != "__MACOSX"
