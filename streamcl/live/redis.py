"""Records from a Redis stream."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.live.records import Record, read_or_refuse
from streamcl.live.source import BATCH_RECORDS, POLL_SECONDS, Positions, Source
from streamcl.live.wire import decode_message

REQUEST_SECONDS = 10
#: A clock may have been set back by so much. No id below the other is from a clock.
CLOCK_SECONDS, _CLOCK_IDS = 3600, 10**12
_CONSUMER = "streamcl"
Fields = dict[bytes, bytes]


def decode_entry(fields: Fields) -> object:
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
        # A retry inside the client would keep the runner from looking for a stop.
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        # Replies are read as bytes and in the older protocol, whatever the URL asks for.
        options = redis.connection.parse_url(url) | {"decode_responses": False, "protocol": 2}
        options = {"socket_timeout": REQUEST_SECONDS} | options | {"retry": once}
        self._client = redis.Redis.from_pool(redis.ConnectionPool(**options))
        self._unreachable = (redis.ConnectionError, redis.TimeoutError)
        #: The stream's count of the entries up to the last that was read, where that is known.
        self._read: int | None = None
        self._checked_at = ""
        self._group_at: str | None = None
        try:
            self._join_group()
        except redis.RedisError as error:
            raise ConnectionError(f"cannot read Redis stream {stream!r}: {error}") from error

    def read(self, after: Positions) -> Iterator[Record | None]:
        last, _, count = str(after.get(self._name, "0-0/0")).partition("/")
        self._read = int(count) if count else None
        while True:
            try:
                for last, fields in self._entries_after(last):  # noqa: B020
                    place = last if self._read is None else f"{last}/{self._read}"
                    yield read_or_refuse(fields, self._decode, (self._name, place))
                self.note_connected()
            except self._unreachable as error:
                self.note_connected(error)
                time.sleep(POLL_SECONDS)
            except self._redis.RedisError as error:
                raise ConnectionError(f"Redis: {error}") from error
            yield None

    def commit(self, positions: Positions) -> None:
        if last := str(positions.get(self._name, "")).partition("/")[0]:
            client, names = self._client, (self._stream, self._group)
            while entries := client.xpending_range(*names, "-", last, 16 * BATCH_RECORDS):
                client.xack(*names, *(entry["message_id"] for entry in entries))

    def close(self) -> None:
        self._client.close()

    def _join_group(self) -> None:
        """Reading needs none."""
        try:
            self._client.xgroup_create(self._stream, self._group, "0", mkstream=True)
        except self._redis.ResponseError as error:
            if not (self._refuses_writes(error) or "BUSYGROUP" in str(error)):
                raise

    def _refuses_writes(self, error: Exception) -> bool:
        """At its memory limit, after a failed save, or as a replica."""
        kinds = self._redis.exceptions.OutOfMemoryError, self._redis.exceptions.ReadOnlyError
        return isinstance(error, kinds) or bool(re.match("MISCONF|NOREPLICAS", str(error)))

    def _fetch(self, last: str) -> list[tuple[bytes, Fields]]:
        """Through the group, which is first put where the learner is, so that others can see."""
        client, limits = self._client, (BATCH_RECORDS, int(1000 * POLL_SECONDS))
        group_at, self._group_at = self._group_at, None
        try:
            if group_at != last:
                self._join_group()
                client.xgroup_setid(self._stream, self._group, last)
            reply = client.xreadgroup(self._group, _CONSUMER, {self._stream: ">"}, *limits)
            self._group_at = reply[0][1][-1][0].decode() if reply else last
        except self._redis.ResponseError as error:
            is_gone = re.search("NOGROUP|UNBLOCKED|key to exist", str(error))
            if not (is_gone or self._refuses_writes(error)):
                raise
            reply = client.xread({self._stream: last}, *limits)
        return reply[0][1] if reply else []

    def _entries_after(self, last: str) -> Iterator[tuple[str, Fields]]:
        """One batch. The stream's own counts tell how many entries were trimmed before it."""
        client, stream = self._client, self._stream
        entries = self._fetch(last)
        try:
            about = client.xinfo_stream(stream)
        except self._redis.ResponseError:  # It was deleted, and may be made again.
            return
        if _order(newest := about["last-generated-id"].decode()) < _order(last) and newest != "0-0":
            self._note_shortened(newest, last)
        first = about["first-entry"][0].decode() if about["first-entry"] else None
        if first and _order(first) > _order(last):  # All that was read has been trimmed.
            if entries and _order(first) > _order(entries[0][0].decode()):
                return  # And more, since this batch was read.
            self._count_trimmed(about, last)
        for raw_id, fields in entries:
            if self._read is not None:
                self._read += 1
            yield raw_id.decode(), fields

    def _note_shortened(self, newest: str, last: str) -> None:
        """A crash lost its last entries. Ids come from the server's clock, so later ones follow."""
        if (
            _order(last)[0] > 1000 * (self._client.time()[0] + CLOCK_SECONDS)
            or _order(newest)[0] < _CLOCK_IDS
        ):
            raise ConnectionError(
                f"Redis stream {self._stream!r} ends at {newest}, before the checkpoint's {last}; "
                "it was made anew with lower ids, so give it another name"
            )
        if self._checked_at != last:
            self.note_gap(None, f"Redis stream {self._stream!r} has lost what came after {newest}")
        self._read, self._checked_at = None, last

    def _count_trimmed(self, about: dict[str, Any], last: str) -> None:
        """Servers before Redis 7 keep no count."""
        gone = about["entries-added"] - about["length"] if "entries-added" in about else None
        cause = f"Redis stream {self._stream!r} no longer holds what came after {last}"
        if gone is None or self._read is None or gone < self._read:
            if last != "0-0" and self._checked_at != last:
                self.note_gap(None, f"{cause}, if anything did")
        elif gone > self._read:
            self.note_gap(gone - self._read, cause)
        self._read, self._checked_at = gone, last


def _order(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]
