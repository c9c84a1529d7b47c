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
    """Yield a scratch path to write; it replaces `path` once it is safely on disk.

    A link is followed. A file that is there keeps its mode and, where that is allowed, its owner.
    """
    (path := Path(os.path.realpath(path))).parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    old = path.stat() if path.exists() else None
    try:
        scratch.touch(0o600 if old else 0o666)
        wanted = old or scratch.stat()  # safetensors ignores the umask.
        yield scratch
        with scratch.open("rb+") as written:
            sync(written.fileno())
        if old and os.name == "posix":
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError):
                    os.chown(scratch, *owner)
        if scratch.stat().st_mode != wanted.st_mode:
            scratch.chmod(wanted.st_mode)
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path, names: str) -> None:
    """What a kill left of `replacing` a file whose name fits this pattern, and nothing else."""
    for scratch in folder.glob(f".{names}.{'[0-9a-f]' * 8}.tmp"):
        scratch.unlink()
    for scratch in filter(Path.is_file, folder.glob(".tmp??????")):  # safetensors' own
        with scratch.open("rb") as file:
            start = file.read(64)
        if b'{"__metadata__":{"streamcl"' in start or not any(start):
            scratch.unlink()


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
