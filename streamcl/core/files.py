"""Writing a file so that a crash leaves either the old one or the new one."""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it replaces `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors ignores the umask.
        yield scratch
        if scratch.stat().st_mode != mode:
            scratch.chmod(mode)
        with scratch.open("rb+") as written:
            sync(written.fileno())
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then move to this empty or new one, or none does."""
    exists = folder.is_dir()  # It may be a link, a mount point or the working folder, so it stays.
    (home := folder if exists else folder.parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as parent:
        (scratch := Path(parent, "files")).mkdir()
        (probe := Path(parent, "mode")).touch()
        yield scratch
        for file in list(scratch.iterdir()):
            file.chmod(probe.stat().st_mode)  # safetensors ignores the umask.
            if exists:
                file.replace(folder / file.name)
        if not exists:
            scratch.replace(folder)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network file systems lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """A rename survives a power cut only after this. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def save_figure(figure: Any, path: Path) -> None:
    """In the format that the path's suffix names."""
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower() or "png")
