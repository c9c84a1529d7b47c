"""A broker's side of the bargain: give records after a position, and hear when one is durable."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from streamcl.live.records import Record
from streamcl.live.writer import Positions

#: The longest that a source waits before it lets the runner look for a stop.
POLL_SECONDS = 0.2
BATCH_RECORDS = 256


class Source(ABC):
    @abstractmethod
    def read(self, after: Positions) -> Iterator[Record | None]:
        """Endless. None stands for a poll that found nothing."""

    @abstractmethod
    def commit(self, positions: Positions) -> None:
        """Called from the writer's thread."""

    @abstractmethod
    def close(self) -> None: ...
