"""The journal's newest records, in a plain file. One write is far quicker than a transaction."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from streamcl.core.files import sync

#: The record's number, its length, and a checksum of its bytes that starts from its number.
_HEADER = struct.Struct("<QQI")
MAX_RECORDS, MAX_NBYTES = 1024, 16 * 2**20


class Tail:
    """What it has taken outlasts the process, but not a power cut."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("ab", buffering=0)
        self.nbytes, self._count = path.stat().st_size, 0

    @property
    def is_full(self) -> bool:
        return self._count >= MAX_RECORDS or self.nbytes >= MAX_NBYTES

    def append(self, number: int, packed: bytes) -> None:
        data = _HEADER.pack(number, len(packed), _checksum(number, packed)) + packed
        try:
            if self._file.write(data) != len(data):
                raise OSError(f"the disk has no room for {self.path}")
        except BaseException:  # Half a record would hide those after it.
            self._file.truncate(self.nbytes)
            raise
        self.nbytes += len(data)
        self._count += 1

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Up to the first that a crash left unfinished."""
        data, start = self.path.read_bytes(), 0
        while start + _HEADER.size < len(data):
            number, length, checksum = _HEADER.unpack_from(data, start)
            start += _HEADER.size + length
            packed = data[start - length : start]
            if not packed or checksum != _checksum(number, packed):
                return
            yield number, packed

    def clear(self) -> None:
        """For good, since the records may be forgotten later."""
        self._file.truncate(0)
        self.nbytes = self._count = 0
        sync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _checksum(number: int, packed: bytes) -> int:
    return zlib.crc32(packed, number % 2**32)
