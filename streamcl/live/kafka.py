"""Records from a Kafka topic."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from streamcl.core.extras import import_extra
from streamcl.live.records import Record, read_or_refuse
from streamcl.live.source import BATCH_RECORDS, POLL_SECONDS, Source
from streamcl.live.wire import decode_message
from streamcl.live.writer import Positions, log

REQUEST_SECONDS, PARTITION_CHECK_SECONDS = 10, 60


class KafkaSource(Source):
    """Every partition of a topic, for `Runner.run`.

    Args:
        servers: the bootstrap servers, such as "localhost:9092".
        group: where offsets are committed. A partition that the checkpoint lacks starts there.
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
        self._durable: Positions = {}
        self._committed: Positions = self._durable
        self._consumer = self._kafka.Consumer(
            {"auto.offset.reset": "earliest", **(config or {})}
            | {"bootstrap.servers": servers, "group.id": group, "enable.auto.commit": False}
        )

    def read(self, after: Positions) -> Iterator[Record | None]:
        checked_at = -math.inf
        while True:
            if time.monotonic() - checked_at > PARTITION_CHECK_SECONDS:
                self._assign_new_partitions(after)
                checked_at = time.monotonic()
            for message in self._consumer.consume(BATCH_RECORDS, POLL_SECONDS):
                if not (error := message.error()):
                    position = f"{self._prefix}{message.partition()}", message.offset()
                    yield read_or_refuse(message.value(), self._decode, position)
                elif error.fatal():
                    raise ConnectionError(f"Kafka: {error.str()}")
                else:
                    log.warning("Kafka: %s", error.str())
            self._commit_durable()
            yield None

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
            for name, last in positions.items()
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
            log.warning("%s", problem)
            return
        self._consumer.incremental_assign(new)
        self._assigned |= {start.partition for start in new}

    def _start(self, number: int, after: Positions) -> Any:
        start = self._kafka.TopicPartition(self._topic, number, self._kafka.OFFSET_STORED)
        if (last := after.get(f"{self._prefix}{number}")) is not None:
            start.offset = int(last) + 1
            low, high = self._consumer.get_watermark_offsets(start, REQUEST_SECONDS)
            if not low <= start.offset <= high:
                log.warning(
                    "partition %d now holds offsets %d to %d, and the checkpoint needs %d",
                    *(number, low, high, start.offset),
                )
        return start
