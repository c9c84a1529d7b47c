"""Records from a Redis stream."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.live.records import Record, read_or_refuse
from streamcl.live.source import BATCH_RECORDS, POLL_SECONDS, Source
from streamcl.live.wire import decode_message
from streamcl.live.writer import Positions, log

REQUEST_SECONDS = 10
_CONSUMER = "streamcl"
Fields = dict[bytes, bytes]


def decode_entry(fields: Fields) -> dict[str, Any]:
    if b"record" not in fields:
        raise InvalidValueError('the entry has no field "record"')
    return decode_message(fields[b"record"])


class RedisSource(Source):
    """A stream, for `Runner.run`.

    Args:
        url: such as "redis://localhost:6379".
        group: the consumer group, which is made if need be. No other consumer may use it.
        decode: from an entry's fields, as bytes, to an `(x, y)` pair or a dict. The default reads
            JSON from the field `record`.
    """

    def __init__(
        self,
        url: str,
        stream: str,
        *,
        group: str = "streamcl",
        decode: Callable[[Fields], object] = decode_entry,
    ) -> None:
        self._redis = redis = import_extra("redis", "redis")
        self._stream, self._group, self._decode = stream, group, decode
        self._name = f"redis:{stream}"
        # A silent retry would skip the entries of the reply that was lost.
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        self._client = redis.Redis.from_url(url, retry=once, socket_timeout=REQUEST_SECONDS)
        self._unreachable = (redis.ConnectionError, redis.TimeoutError)
        try:
            self._join_group()
        except redis.RedisError as error:
            raise ConnectionError(f"cannot read Redis stream {stream!r}: {error}") from error

    def read(self, after: Positions) -> Iterator[Record | None]:
        last, lost = str(after.get(self._name, "0-0")), False
        while True:
            try:
                self._join_group()
                lost = False
                for entries in self._batches(last):
                    for raw_id, fields in entries:
                        # A group that was made anew delivers from the stream's start.
                        if _order(entry_id := raw_id.decode()) > _order(last):
                            last = entry_id
                            yield read_or_refuse(fields, self._read_entry, (self._name, last))
                    yield None
            except self._redis.RedisError as error:
                if not (isinstance(error, self._unreachable) or "NOGROUP" in str(error)):
                    raise ConnectionError(f"Redis: {error}") from error
                if not lost:
                    log.warning("Redis is unavailable, and will be tried again: %s", error)
                lost = True
                time.sleep(POLL_SECONDS)
                yield None

    def commit(self, positions: Positions) -> None:
        client, names = self._client, (self._stream, self._group)
        last = positions.get(self._name)
        while last and (entries := client.xpending_range(*names, "-", last, 16 * BATCH_RECORDS)):
            client.xack(*names, *(entry["message_id"] for entry in entries))

    def close(self) -> None:
        self._client.close()

    def _join_group(self) -> None:
        try:
            self._client.xgroup_create(self._stream, self._group, "0", mkstream=True)
        except self._redis.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    def _batches(self, cursor: str) -> Iterator[list[tuple[bytes, Fields]]]:
        """First the entries that were delivered and never acknowledged, then new ones."""
        while True:
            reply = self._client.xreadgroup(
                self._group,
                _CONSUMER,
                {self._stream: cursor},
                count=BATCH_RECORDS,
                block=int(1000 * POLL_SECONDS),
            )
            entries = reply[0][1] if reply else []
            yield entries
            cursor = entries[-1][0].decode() if entries and cursor != ">" else ">"

    def _read_entry(self, fields: Fields) -> object:
        if not fields:
            raise InvalidValueError(
                "the entry was trimmed from the stream before it was acknowledged"
            )
        return self._decode(fields)


def _order(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]
