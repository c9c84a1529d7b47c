"""The public runner: a learner that is fed by some threads, and asked by others."""

import atexit
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from wsgiref.simple_server import WSGIServer

from prometheus_client import generate_latest, start_http_server

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_integer, check_positive
from streamcl.learner.factory import create, restore_into
from streamcl.learner.neighbours import Neighbour
from streamcl.learner.public import Learner, session_of, several
from streamcl.live.folder import StateFolder
from streamcl.live.inbox import Inbox
from streamcl.live.metrics import registry_of, status_of
from streamcl.live.pending import Pending
from streamcl.live.records import Record, read_or_refuse
from streamcl.live.signals import Stopper, exiting_on_sigterm
from streamcl.live.source import Source
from streamcl.live.writer import Writer
from streamcl.samples.keys import Key
from streamcl.samples.labels import Label


class Runner:
    """Learns in a thread of its own, behind a bounded queue. Every method is thread-safe.

    Args:
        learner: the default is `create()`. Until `close`, use it only through the runner.
        state: a folder for the checkpoint and the dead letters. If it holds a checkpoint, the
            learner becomes that one.
        queue_size: the records that may wait before producers have to.
        checkpoint_seconds: the time between checkpoints.
        seconds_per_sample: a wall-clock budget. While learning has taken longer than this on
            average, samples are stored but bring no FLOPs.
        max_pending: the samples and labels that may wait for each other.
        name: the `learner` label of its metrics.
        horizon: in place of the learner's. Where a sample waits for its label, the runner
            measures the horizon itself.
    """

    def __init__(
        self,
        learner: Learner | None = None,
        state: str | os.PathLike[str] | None = None,
        *,
        queue_size: int = 1024,
        checkpoint_seconds: float = 30,
        seconds_per_sample: float | None = None,
        max_pending: int = 10_000,
        name: str = "default",
        horizon: int | None = None,
    ) -> None:
        if not isinstance(learner, Learner | None):
            raise InvalidTypeError(f"learner must come from create or load, not be {learner!r:.80}")
        check_positive("checkpoint_seconds", checkpoint_seconds)
        if seconds_per_sample is not None:
            check_positive("seconds_per_sample", seconds_per_sample)
        inbox = Inbox(check_integer("queue_size", queue_size, 1))
        pending = Pending(check_integer("max_pending", max_pending, 1))
        self.name = str(name)
        self.learner = learner or create()
        if horizon is not None:
            session_of(self.learner).set_horizon(horizon)
        self._stopper, self._exits = Stopper(), ExitStack()
        folder = None if state is None else StateFolder(Path(state))
        timing = checkpoint_seconds, seconds_per_sample
        self._writer = Writer(self.learner, inbox, pending, folder, *timing, self.name)
        if folder:
            with ExitStack() as undo:
                undo.callback(folder.release)
                self._resume(folder, warn=learner is not None)
                undo.pop_all()
        self._writer.start()
        # Otherwise an exit would lose the queue, and end the writer inside torch, which aborts.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        self._exits.enter_context(exiting_on_sigterm())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self.close()

    def run(self, records: Iterable[Any] | Source) -> None:
        """Learn until `records` ends, `stop` is called, or SIGTERM or Ctrl-C comes; then close.

        A record is an `(x, y)` pair, a dict of `submit`'s arguments, or a correction such as
        `{"forget": {"keys": [7]}}`.
        """
        with self._stopper.listening(), ExitStack() as exits:
            if isinstance(records, Source):
                exits.callback(records.close)
            exits.callback(self.close)
            for record in self._stopper.items(self._read(records)):
                if record:
                    self._writer.put(record)
                elif self._writer.inbox.closed:
                    break

    def submit(
        self,
        x: object = None,
        y: object = None,
        *,
        id: str | int | None = None,
        task: Label | None = None,
        key: Key | None = None,
        timeout: float | None = None,
    ) -> None:
        """Queue a sample and its label or, with an `id`, either one.

        It waits while the queue is full, and raises `queue.Full` after `timeout` seconds.
        """
        self._writer.put(
            read_or_refuse({"x": x, "y": y, "id": id, "task": task, "key": key}), timeout
        )

    def flush(self) -> None:
        """Wait until the queue is empty."""
        self._writer.flush()

    def stop(self) -> None:
        """Have `run` take no more records."""
        self._stopper.requested = True

    def close(self) -> None:
        """Learn what is queued, write a checkpoint, and free the folder. Predicting still works."""
        atexit.unregister(self.close)
        writer = self._writer
        writer.inbox.close()
        writer.join()
        if writer.folder:
            writer.folder.release()
        writer.raise_failure()

    def relabel(self, key: Key, label: Label | Collection[Label]) -> int:
        """As the learner's, after all that was submitted before. It waits for that."""
        return self._correct("relabel", key=key, label=label)

    def forget(self, *, keys: Iterable[Key] | None = None, label: Label | None = None) -> int:
        """As the learner's, after all that was submitted before. It waits for that.

        After the next checkpoint, the samples are in no file of the state folder.
        """
        return self._correct("forget", keys=keys, label=label)

    def rename(self, old: Label, new: Label) -> None:
        """As the learner's, after all that was submitted before. It waits for that."""
        self._correct("rename", old=old, new=new)

    def predict_one(
        self, x: object, *, task: Label | None = None, reject: float | None = None
    ) -> Any:
        """As the learner's. It waits neither for the queue nor for an update that is under way."""
        return self._writer.batcher.ask([x], task, reject)[0].value

    def predict_proba_one(self, x: object, *, task: Label | None = None) -> dict[Label, float]:
        """As the learner's."""
        self._writer.session.require_probabilities()
        return self._writer.batcher.ask([x], task, None)[0].probabilities

    def predict_many(
        self, xs: Iterable[Any], *, task: Label | None = None, reject: float | None = None
    ) -> list[Any]:
        """As the learner's."""
        answers = self._writer.batcher.ask(several(self._writer.session, xs), task, reject)
        return [answer.value for answer in answers]

    def predict_proba_many(
        self, xs: Iterable[Any], *, task: Label | None = None
    ) -> list[dict[Label, float]]:
        """As the learner's."""
        self._writer.session.require_probabilities()
        answers = self._writer.batcher.ask(several(self._writer.session, xs), task, None)
        return [answer.probabilities for answer in answers]

    def wants_label(self, x: object, share: float = 0.1, *, task: Label | None = None) -> bool:
        """As the learner's."""
        with self._writer.lock:
            return self.learner.wants_label(x, share, task=task)

    def neighbours(self, x: object, count: int = 5) -> list[Neighbour]:
        """As the learner's. Learning pauses meanwhile."""
        with self._writer.lock:
            return self.learner.neighbours(x, count)

    def status(self) -> dict[str, Any]:
        """Plain data; docs/guides/live.md lists the keys."""
        return status_of(self._writer)

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return generate_latest(registry_of([self._writer])).decode()

    def _correct(self, action: str, **given: Any) -> int:
        outcome = Future[int]()
        self._writer.put(replace(Record.correcting(action, given), outcome=outcome))
        return self._writer.outcome(outcome)

    def _resume(self, folder: StateFolder, warn: bool) -> None:
        if not (saved := folder.read()):
            return
        if (ignored := restore_into(self._writer.session, saved["learner"])) and warn:
            warnings.warn(
                f"the learner in {folder.path} goes on, though the one given has another "
                f"{' and '.join(ignored)}; use a new folder to start afresh",
                stacklevel=3,
            )
        if "live" in saved:
            self._writer.load_state_dict(saved["live"])

    def _read(self, records: Iterable[Any] | Source) -> Iterator[Record | None]:
        if not isinstance(records, Source):
            return map(read_or_refuse, records)
        if not self._writer.folder:
            raise InvalidValueError(
                "a broker's position is kept in the checkpoint; give state=FOLDER"
            )
        self._writer.commit, self._writer.stats.source = records.commit, records
        return records.read(dict(self._writer.positions))


def writer_of(runner: Runner) -> Writer:
    """The learning thread, which the server drives directly."""
    return runner._writer


def serve_metrics(*runners: Runner, port: int, host: str = "127.0.0.1") -> WSGIServer:
    """Answer scrapes in a daemon thread, with no authentication. The result has `shutdown()`."""
    return start_http_server(port, host, registry_of(list(map(writer_of, runners))))[0]
