"""Rows of bytes in a temporary file, for formats that cannot be read in random order."""

import hashlib
import tempfile
import threading
import weakref
from array import array


class Spool:
    """Append every row, then read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the data set)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._lock, self.hash = threading.Lock(), hashlib.sha256()

    def append(self, row: bytes, identity: bytes | None = None) -> None:
        """`identity` stands for it in the hash."""
        self._offsets.append(self._offsets[-1] + self._file.write(row))
        self.hash.update(identity or row)

    def __getitem__(self, row: int) -> bytes:
        with self._lock:
            self._file.seek(self._offsets[row])
            return self._file.read(self._offsets[row + 1] - self._offsets[row])
