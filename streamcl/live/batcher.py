"""Answering many threads: whoever gets the learner first answers all that wait, in one batch."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prometheus_client import Histogram

from streamcl.core.errors import StreamclError, check_share
from streamcl.learner.session import Answer, Session
from streamcl.live.column_watch import ColumnWatch
from streamcl.live.timing import FairLock
from streamcl.samples.labels import Label, as_label

#: More samples than this are a batch of their own.
MAX_GATHERED = 256


@dataclass
class _Request:
    xs: Any
    #: The task, and the share to reject.
    options: tuple[Label | None, float | None]
    answers: list[Answer] | None = None


class PredictBatcher:
    def __init__(self, session: Session, lock: FairLock, latency: Histogram) -> None:
        self.session, self.lock, self.latency = session, lock, latency
        self._waiting: deque[_Request] = deque()
        self.asked_at, self.watch = -math.inf, ColumnWatch(session)

    def ask(self, xs: Any, task: object, reject: float | None) -> list[Answer]:
        task = None if task is None else as_label(task, "task")
        if reject is not None:
            check_share("reject", reject)
        request, self.asked_at = _Request(xs, (task, reject)), time.monotonic()
        if isinstance(xs, list) and len(xs) <= MAX_GATHERED:
            self._waiting.append(request)
        with self.latency.time(), self.lock:
            if isinstance(xs, list):
                deque(map(self.watch.note, xs), 0)
            else:
                xs = map(self.watch.note, xs)
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            for options in {other.options for other in waiting} if len(waiting) > 1 else ():
                self._together([other for other in waiting if other.options == options])
            # If a batch failed, each of its threads asks alone, and so meets only its own error.
            return self._answers(xs, task, reject) if request.answers is None else request.answers

    def _together(self, requests: list[_Request]) -> None:
        with suppress(StreamclError):
            xs = [x for request in requests for x in request.xs]
            answers = iter(self._answers(xs, *requests[0].options))
            for request in requests:
                request.answers = list(islice(answers, len(request.xs)))

    def _answers(self, xs: Any, task: Label | None, reject: float | None) -> list[Answer]:
        return self.session.answers(xs, task, reject, in_full=True)
