"""Records from a Kafka topic."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from streamcl.core.errors import shown
from streamcl.core.extras import import_extra
from streamcl.live.partitions import Partitions
from streamcl.live.records import Record, read_or_refuse
from streamcl.live.source import BATCH_RECORDS, POLL_SECONDS, Positions, Source, log
from streamcl.live.wire import decode_message

REQUEST_SECONDS, PARTITION_CHECK_SECONDS, QUIET_SECONDS = 10, 60, 20
#: In place of the next offset, until the lowest is known.
_START = -1


class KafkaSource(Source):
    """Every partition of a topic, for `Runner.run`.

    Args:
        servers: the bootstrap servers, such as "localhost:9092".
        group: where each checkpoint's offsets are committed, for others to see.
        decode: from a message's bytes to an `(x, y)` pair or a dict. The default reads JSON.
        config: more of librdkafka's settings, such as those for TLS.
    """

    def __init__(
        self,
        servers: str,
        topic: str,
        *,
        group: str = "streamcl",
        decode: Callable[[bytes], object] = decode_message,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._kafka = import_extra("confluent_kafka", "kafka")
        self._servers, self._topic, self._decode = servers, topic, decode
        self._prefix = f"kafka:{topic}:"
        self._assigned: set[int] = set()
        #: By partition: the offset to take next, and the last record's checksum until it is seen.
        self._next: dict[int, int] = {}
        self._marks: dict[int, int] = {}
        #: The partitions that were moved since the last poll.
        self._moved: set[int] = set()
        #: Those whose next offset is out of range, and those that wait behind a correction.
        self._stopped: set[int] = set()
        self._paused: set[int] = set()
        self._partitions, self._heard_at = Partitions(), time.monotonic()
        errors = self._kafka.KafkaError
        self._denials = errors.TOPIC_AUTHORIZATION_FAILED, errors.GROUP_AUTHORIZATION_FAILED
        self._durable: Positions = {}
        self._committed: Positions = self._durable
        self._consumer = self._kafka.Consumer(
            {**(config or {}), "bootstrap.servers": servers, "group.id": group}
            | {"enable.auto.commit": False, "auto.offset.reset": "error"}
            | {"enable.partition.eof": True}
        )

    def read(self, after: Positions) -> Iterator[Record | None]:
        checked_at = -math.inf
        while True:
            if time.monotonic() - checked_at > PARTITION_CHECK_SECONDS:
                self._assign_new_partitions(after)
                checked_at = time.monotonic()
            self._moved.clear()
            for message in self._consumer.consume(BATCH_RECORDS, POLL_SECONDS):
                (self._note_event if message.error() else self._take)(message)
            yield from self._partitions.released()
            try:
                self._ask_the_broker()
            except self._kafka.KafkaException as error:
                self.note_connected(error.args[0].str())
            yield from self._partitions.released()
            self._pause(self._partitions.held)
            self._commit_durable()
            yield None

    def _note_event(self, message: Any) -> None:
        error, codes = message.error(), self._kafka.KafkaError
        if error.code() == codes._PARTITION_EOF:  # The last offsets may hold no record.
            if message.partition() not in self._moved:
                self._partitions.reached[message.partition()] = message.offset()
        elif error.code() == codes._AUTO_OFFSET_RESET:
            self._stopped.add(message.partition())
        elif error.fatal() or error.code() in self._denials:
            raise ConnectionError(f"Kafka: {error.str()}")
        else:
            log.warning("Kafka: %s", error.str())

    def _take(self, message: Any) -> None:
        number, offset, self._heard_at = message.partition(), message.offset(), time.monotonic()
        self.note_connected()
        mark = zlib.crc32(repr((message.timestamp(), message.key(), message.value())).encode())
        # Reading starts with the checkpoint's last record, to see that it is still the same one.
        if (expected := self._marks.pop(number, None)) is not None and offset < self._next[number]:
            if mark != expected:
                self._note_anew(number, "holds another record at the checkpoint's offset")
                self._stopped.add(number)
            return
        if number in self._moved | self._stopped or offset < self._next[number]:
            return  # It was fetched before the partition was moved.
        self._next[number], position = offset + 1, (f"{self._prefix}{number}", f"{offset}/{mark}")
        if message.value() is None:
            cause = "the message is a tombstone: it has a key and no value"
            record = Record(shown(message.key()), refusal=cause, position=position)
        else:
            record = read_or_refuse(message.value(), self._decode, position)
        self._partitions.add(number, offset, message.timestamp()[1], record)

    def _ask_the_broker(self) -> None:
        """Whatever it does not answer in time is asked again after the next poll."""
        for number in list(self._stopped):
            self._recover(number)
            self._stopped.remove(number)
        is_quiet = time.monotonic() - self._heard_at > QUIET_SECONDS
        if self._partitions.held or is_quiet:  # A poll looks the same whether or not it is there.
            self._heard_at = time.monotonic()
            self._partitions.note_ends({n: self._range(n)[1] for n in self._assigned})
            self.note_connected()

    def _pause(self, held: set[int]) -> None:
        consumer, paused, self._paused = self._consumer, self._paused, held
        for change, numbers in ((consumer.pause, held - paused), (consumer.resume, paused - held)):
            if numbers:
                change([self._kafka.TopicPartition(self._topic, number) for number in numbers])

    def _recover(self, number: int) -> None:
        """The next offset is out of range, or not to be trusted."""
        low, high = self._range(number)
        self._marks.pop(number, None)
        if self._next[number] > high:
            self._note_anew(number, f"ends at offset {high}, before {self._next[number]}")
        if self._next[number] == _START:
            self._next[number] = low
        self._skip_to(number, low)
        self._move(number, self._next[number])

    def _skip_to(self, number: int, low: int) -> None:
        if (missed := low - self._next[number]) > 0:
            self.note_gap(missed, f"partition {number} now starts at offset {low}")
            self._next[number] = low

    def _note_anew(self, number: int, sign: str) -> None:
        cause = f"partition {number} {sign}, so it was made anew, and is read from its start"
        self.note_gap(None, cause)
        self._next[number] = _START

    def _move(self, number: int, offset: int) -> None:
        place = [self._kafka.TopicPartition(self._topic, number, offset)]
        self._moved.add(number)
        self._partitions.reached[number] = offset
        self._consumer.incremental_unassign(place)
        self._consumer.incremental_assign(place)

    def _range(self, number: int) -> tuple[int, int]:
        partition = self._kafka.TopicPartition(self._topic, number)
        if found := self._consumer.get_watermark_offsets(partition, REQUEST_SECONDS):
            return found
        raise self._kafka.KafkaException(self._kafka.KafkaError(self._kafka.KafkaError._TIMED_OUT))

    def commit(self, positions: Positions) -> None:
        """Left to the reading thread: from another, it would wait for as long as polls go on."""
        self._durable = positions

    def close(self) -> None:
        self._commit_durable()
        self._consumer.close()

    def _commit_durable(self) -> None:
        if (positions := self._durable) is self._committed:
            return
        self._committed = positions
        offsets = [
            self._kafka.TopicPartition(self._topic, int(name.rpartition(":")[2]), int(last) + 1)
            for name, place in positions.items()
            for last in str(place).split("/")[:1]
            if name.startswith(self._prefix)
        ]
        try:
            if offsets:
                self._consumer.commit(offsets=offsets, asynchronous=False)
        except self._kafka.KafkaException as error:
            log.warning("Kafka was not told of the checkpoint: %s", error)

    def _assign_new_partitions(self, after: Positions) -> None:
        """One learner must see them all, so they are assigned, and no group shares them out."""
        try:
            topic = self._consumer.list_topics(self._topic, REQUEST_SECONDS).topics[self._topic]
            if topic.error:
                raise self._kafka.KafkaException(topic.error)
            new = [self._start(number, after) for number in set(topic.partitions) - self._assigned]
        except self._kafka.KafkaException as error:
            problem = f"cannot read topic {self._topic!r} at {self._servers}: {error.args[0].str()}"
            if not self._assigned:
                raise ConnectionError(problem) from error
            self.note_connected(problem)
            return
        self._consumer.incremental_assign(new)
        self._assigned |= {start.partition for start in new}
        self._partitions.reached |= {start.partition: self._next[start.partition] for start in new}

    def _start(self, number: int, after: Positions) -> Any:
        low, high = self._range(number)
        last, _, mark = str(after.get(f"{self._prefix}{number}", -1)).partition("/")
        self._next[number] = start = int(last) + 1
        if start > high:
            self.note_gap(None, f"partition {number} ends at offset {high}, so it was made anew")
            self._next[number] = low
        elif mark and start > low:
            self._marks[number] = int(mark)
            return self._kafka.TopicPartition(self._topic, number, start - 1)
        self._skip_to(number, low)
        return self._kafka.TopicPartition(self._topic, number, self._next[number])
