"""A broker's side of the bargain: give records after a position, and hear when one is durable."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from streamcl.live.records import Record

Positions = Mapping[str, int | str]
log = logging.getLogger("streamcl")
#: The longest that a source waits before it lets the runner look for a stop.
POLL_SECONDS = 0.2
BATCH_RECORDS = 256


class Source(ABC):
    """The checkpoint alone decides where it goes on. With no position there, that is the start."""

    #: The times that the next record was gone, and how many are known to have been.
    gaps = missed = 0
    is_connected = True

    def note_connected(self, problem: object = None) -> None:
        """With a `problem`, it is not."""
        if problem and self.is_connected:
            log.warning("the broker is unavailable, and will be tried again: %s", problem)
        self.is_connected = not problem

    def note_gap(self, missed: int | None, cause: str) -> None:
        self.gaps, self.missed = self.gaps + 1, self.missed + (missed or 0)
        log.warning("%s; %s records are missed", cause, "some" if missed is None else f"{missed:,}")

    @abstractmethod
    def read(self, after: Positions) -> Iterator[Record | None]:
        """Endless. None stands for a poll that found nothing."""

    @abstractmethod
    def commit(self, positions: Positions) -> None:
        """Called from the writer's thread."""

    @abstractmethod
    def close(self) -> None: ...
