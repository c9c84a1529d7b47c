"""Opening a table's file, which may be compressed."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from streamcl.core.errors import DataError

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}


def unpacked(path: Path) -> Path:
    """What it would be called."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


@contextmanager
def opened(path: Path, mode: str = "rt") -> Iterator[IO[Any]]:
    options = {"encoding": "utf-8-sig", "newline": ""} if mode == "rt" else {}
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        if compression == "zip":  # Only its first file would be read.
            with zipfile.ZipFile(path) as archive:
                if sum(not name.startswith("__MACOSX") for name in archive.namelist()) != 1:
                    raise DataError(f"{path} must hold one file; unpack it")
        with LocalFileSystem().open(str(path), mode, compression=compression, **options) as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8; save the file as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
