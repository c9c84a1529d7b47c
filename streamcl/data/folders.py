"""A folder that holds one folder of images for each class."""

from dataclasses import dataclass
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset, ImageSource

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()
)


@dataclass(frozen=True)
class _Files(ImageSource):
    root: Path
    names: list[str]

    def open(self, row: int) -> Path:
        return self.root / self.names[row]

    def describe(self, row: int) -> str:
        return str(self.open(row))


def is_hidden(path: Path) -> bool:
    """Archive tools and notebooks leave such folders beside the data."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def subfolders(root: Path) -> list[Path]:
    return sorted(p for p in root.iterdir() if p.is_dir() and not is_hidden(Path(p.name)))


def read_class_folders(root: Path) -> Dataset:
    files = [
        name
        for folder in subfolders(root)
        for name in sorted(path.relative_to(root) for path in folder.rglob("*"))
        if name.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(name)
    ]
    if not files:
        raise DataError(
            f"{root} has no Parquet, IDX or JSON Lines files, nor class folders of images, such as "
            f"{root / 'cat' / '1.png'}"
        )
    labels = [name.parts[0] for name in files]
    return Dataset.of(_Files(root, [str(name) for name in files]), labels)
