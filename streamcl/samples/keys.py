"""The keys that users put on samples, and the bytes that the memory holds for each."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.samples.labels import as_label

Key = str | int
MAX_KEY_NBYTES = 256
#: A slot's room for its key is a multiple of this.
KEY_STEP = 8
#: After the text. It tells 7 from "7", and keeps numpy from stripping a final zero byte.
_TEXT, _INTEGER = b"s", b"i"


def as_key(value: object) -> Key:
    try:
        key = as_label(value, "key")
    except InvalidTypeError:
        key = False
    if isinstance(key, bool):
        raise InvalidTypeError(f"a key must be a string or an integer, not {shown(value)}")
    if len(packed_key(key)) > MAX_KEY_NBYTES + 1:
        raise InvalidValueError(f"a key takes at most {MAX_KEY_NBYTES} bytes")
    return key


def packed_key(key: Key) -> bytes:
    return str(key).encode(errors="surrogatepass") + (_TEXT if isinstance(key, str) else _INTEGER)


def unpacked_key(packed: bytes) -> Key | None:
    text = packed[:-1].decode(errors="surrogatepass")
    return int(text) if packed.endswith(_INTEGER) else text if packed else None


def key_width(packed: bytes) -> int:
    return -(-len(packed) // KEY_STEP) * KEY_STEP


def key_hash(key: bytes) -> int:
    """0 for no key."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), signed=True) if key else 0


class PackedKeys(NamedTuple):
    bytes: np.ndarray
    hashes: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, keys: Iterable[Key | None]) -> Self:
        packed = [b"" if key is None else packed_key(key) for key in keys]
        return cls(*map(np.array, (packed, [*map(key_hash, packed)], [*map(len, packed)])))
