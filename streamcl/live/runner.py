"""The public runner: a learner that is fed by some threads, and asked by others."""

import atexit
import json
import os
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from wsgiref.simple_server import WSGIServer

from prometheus_client import generate_latest, start_http_server

from streamcl.budget.spec import BudgetLike
from streamcl.budget.units import parse_nbytes
from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_integer, check_positive
from streamcl.learner.factory import create, restore_into
from streamcl.learner.neighbours import Neighbour
from streamcl.learner.public import Learner, session_of, several
from streamcl.live import trying
from streamcl.live.candidate import Candidate
from streamcl.live.classes import ClassBook
from streamcl.live.crew import Crew
from streamcl.live.folder import StateFolder
from streamcl.live.inbox import Inbox
from streamcl.live.journal import Journal
from streamcl.live.keeper import Keeper, Progress
from streamcl.live.metrics import registry_of
from streamcl.live.pending import Pending
from streamcl.live.records import MAX_SHOWN, Record, read_or_refuse
from streamcl.live.signals import Closing, Stopper
from streamcl.live.snapshots import REQUESTED
from streamcl.live.source import Source
from streamcl.live.wire import to_json
from streamcl.live.writer import Writer
from streamcl.samples.keys import Key
from streamcl.samples.labels import Label, as_label


class Lodging(NamedTuple):
    """What the runners of a pool share."""

    crew: Crew
    root: Path


class Runner(Closing):
    """Learns in a thread of its own, behind a bounded queue. Every method is thread-safe.

    Args:
        learner: the default is `create()`. Until `close`, use it only through the runner.
        state: a folder for the checkpoint, the journal, the snapshots and the dead letters. If it
            holds a checkpoint, the learner becomes that one, and learns what the journal holds.
        queue_size: the records that may wait before producers have to.
        checkpoint_seconds: the time between checkpoints.
        seconds_per_sample: a wall-clock budget. While learning has taken longer than this on
            average, samples are stored but bring no FLOPs.
        max_pending: the samples that may wait for their labels, and the labels for their samples.
        name: the `learner` label of its metrics.
        horizon: in place of the learner's. Where a sample waits for its label, the runner
            measures the horizon itself.
        snapshot_seconds: the time between snapshots; None for none but those asked for.
        snapshot_space: the most that all snapshots may take on the disk.
        skip_damaged: go on without records that the journal has lost.
        default_label: the label of a sample that has waited `default_after` seconds for its own.
            If that still comes, it corrects the sample.
        default_after: those seconds. They pass only while a runner is at work.
    """

    _lodging: Lodging | None = None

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
        snapshot_seconds: float | None = 3600,
        snapshot_space: int | str = "2GiB",
        skip_damaged: bool = False,
        default_label: Any = None,
        default_after: float | None = None,
    ) -> None:
        if not isinstance(learner, Learner | None):
            raise InvalidTypeError(f"learner must come from create or load, not be {learner!r:.80}")
        check_positive("checkpoint_seconds", checkpoint_seconds)
        for option, value in (
            ("seconds_per_sample", seconds_per_sample),
            ("snapshot_seconds", snapshot_seconds),
        ):
            if value is not None:
                check_positive(option, value)
        space = parse_nbytes(snapshot_space)
        inbox = Inbox(check_integer("queue_size", queue_size, 1))
        pending = Pending(check_integer("max_pending", max_pending, 1))
        self.name = str(name)
        self.learner = learner or create()
        if horizon is not None:
            session_of(self.learner).set_horizon(horizon)
        super().__init__()
        self._stopper = Stopper()
        self._process, self._order = os.getpid(), threading.Lock()
        self._own_writer = writer = Writer(
            self.learner, inbox, Progress(pending), seconds_per_sample, self.name
        )
        if not (default_label is default_after is None):
            writer.give_defaults(default_label, default_after)
        self._crew, root = self._lodging or (Crew(1), None)
        self._folder = folder = (
            None if state is None else StateFolder(Path(state), space, skip_damaged, root)
        )
        with ExitStack() as undo:
            if folder:
                undo.callback(folder.release)
                writer.keeper = Keeper(
                    writer, writer.progress, folder, checkpoint_seconds, snapshot_seconds
                )
                self._resume(writer.keeper, warn=learner is not None and not root)
                if defaults := writer.defaults:
                    defaults.resume(folder.journal.fact("clock"))
                    writer.keeper.clock = lambda: defaults.now
            self._is_saved = bool(folder and folder.has_checkpoint)
            writer.start(self._crew)
            undo.callback(writer.ended.wait)
            undo.callback(inbox.close)
            self._replay(folder.journal if folder else None)
            undo.pop_all()
        if not root:  # An exit would lose the queue, and end the writer inside torch, which aborts.
            atexit.register(self.close)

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
                if record and isinstance(records, Source):
                    self._writer.put(_unnamed(record))
                elif record:
                    self._put(_unnamed(record))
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
        weight: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Queue a sample and its label or, with an `id`, either one.

        It waits while the queue is full, and raises `queue.Full` after `timeout` seconds. With a
        state folder, the record then survives a kill. Without a `key`, its `id` is its key.
        """
        given = {"x": x, "y": y, "id": id, "task": task, "key": key, "weight": weight}
        self._put(read_or_refuse(given), timeout)

    def flush(self) -> None:
        """Wait until the queue is empty. With a state folder, a power cut then loses nothing."""
        self._writer.flush()
        self._sync()

    def stop(self) -> None:
        """Have `run` take no more records."""
        self._stopper.requested = True

    def close(self) -> None:
        """Learn what is queued, write a checkpoint, and free the folder. Predicting still works."""
        atexit.unregister(self.close)
        if os.getpid() != self._process:  # It is the parent's to close.
            return
        begin_closing(self)
        (writer := self._writer).ended.wait()
        if not self._lodging:
            self._crew.join()
        if self._folder:
            self._folder.release()
        writer.raise_failure()

    def relabel(self, key: Key, label: Label | Collection[Label] | float) -> int:
        """As the learner's, after all that was submitted before. It waits for that."""
        return self._correct("relabel", key=key, label=label)

    def forget(self, *, keys: Iterable[Key] | None = None, label: Label | None = None) -> int:
        """As the learner's, after all that was submitted before. It waits for that.

        It brings the next checkpoint forward. After that, the samples are in no file of the state
        folder, and no rollback brings them back.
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

    def threshold(
        self, label: Label, *, precision: float | None = None, recall: float | None = None
    ) -> float | None:
        """As the learner's."""
        return self._writer.threshold(label, precision, recall)

    def predict_interval_one(
        self, x: object, coverage: float = 0.9, *, task: Label | None = None
    ) -> tuple[float, float] | None:
        """As the learner's."""
        return self._writer.interval(x, coverage, task)

    def explain(
        self, x: object, *, label: Label | None = None, task: Label | None = None
    ) -> dict[Any, float]:
        """As the learner's. Learning pauses meanwhile, and predictions go on."""
        return self._writer.explain(x, label, None if task is None else as_label(task, "task"))

    def importances(self) -> dict[Any, float]:
        """As the learner's. Learning pauses meanwhile, and predictions go on."""
        return self._writer.importances()

    def wants_label(self, x: object, share: float = 0.1, *, task: Label | None = None) -> bool:
        """As the learner's."""
        return self._writer.wants_label(x, share, task)

    def neighbours(self, x: object, count: int = 5) -> list[Neighbour]:
        """As the learner's. Learning pauses meanwhile, and predictions go on."""
        return self._writer.neighbours(x, count)

    def samples(self) -> Iterator[tuple[Any, Any, Key | None]]:
        """As the learner's."""
        return self._writer.samples()

    def classes(self) -> list[dict[str, Any]]:
        """Each label's counts, recent precision and recall, and commonest confusion."""
        return self._writer.classes()

    def snapshot(self) -> str:
        """Keep the learner as it is after all that was submitted before. Returns the name."""
        return self._writer.command(partial(self._keeper().snapshot, REQUESTED))

    def snapshots(self) -> list[dict[str, Any]]:
        """Each one's `name`, `time`, `samples`, recent `accuracy`, `reason` and `nbytes`."""
        return self._keeper().folder.snapshots.listed()

    def rollback(self, snapshot: str) -> str:
        """Go back to a snapshot. Returns the name of a new one, which undoes the rollback.

        What was learned since is undone. What was forgotten stays forgotten, and a broker's
        position and the records that wait for each other stay as they are.
        """
        (keeper := self._keeper()).folder.snapshots.require(snapshot)
        return self._writer.command(partial(keeper.rollback, snapshot))

    def try_candidate(
        self,
        *,
        backbone: str | None = None,
        budget: BudgetLike = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Run another learner beside this one, in place of any earlier candidate.

        It starts from the stored samples, as `refit` does, and then gets every record too.
        """
        trying.begin(self._writer, backbone, budget, settings)

    def candidate(self) -> dict[str, Any] | None:
        """How it compares with the live learner, or None; docs/guides/many.md lists the keys."""
        return candidate.report() if (candidate := self._writer.progress.candidate) else None

    def promote(self) -> str | None:
        """Let the candidate take over. With a state folder, returns the snapshot to go back to."""
        trying.wait_for_stored(self._writer)
        return self._writer.command(partial(trying.promote, self._writer))

    def drop_candidate(self) -> None:
        """Erase it."""
        trying.drop(self._writer)

    def status(self) -> dict[str, Any]:
        """Plain data; docs/guides/live.md lists the keys."""
        return self._writer.status()

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return generate_latest(registry_of([self._writer])).decode()

    @property
    def _writer(self) -> Writer:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"this runner belongs to process {self._process}, and its thread did not survive "
                "the fork; make a runner after the fork, in the one process that uses it"
            )
        return self._own_writer

    def _keeper(self) -> Keeper:
        if not (keeper := self._writer.keeper):
            raise InvalidValueError("snapshots are kept in the state folder; give state=FOLDER")
        return keeper

    def _put(self, record: Record, timeout: float | None = None) -> None:
        """The journal and the queue must have one order."""
        (writer := self._writer).inbox.wait_for_room(timeout)
        with self._order:
            if writer.inbox.closed:
                writer.raise_closed()
            if self._folder:
                self._save_at_first()
                (record,) = writer.journalled([record])
            writer.inbox.put([record])

    def _save_at_first(self) -> None:
        """The journal alone would not say which learner its records are for."""
        if not self._is_saved:
            with self._writer.steady, suppress(OSError):  # The next checkpoint reports it.
                self._keeper().save(even_if_unchanged=True)
            self._is_saved = True

    def _offer(self, records: list[Record]) -> bool:
        """For the writer, which must wait for nobody."""
        if not self._order.acquire(blocking=False):
            return False
        try:
            if (writer := self._writer).inbox.closed:
                return False
            return writer.inbox.put(writer.journalled(records) if self._folder else records)
        finally:
            self._order.release()

    def _replay(self, journal: Journal | None) -> None:
        if defaults := self._writer.defaults:
            defaults.check(self._writer.session.state)
        if journal:
            journal.adopt(dict(self._writer.progress.positions))
            self._writer.catch_up(journal)
        if defaults:
            defaults.offer = self._offer

    def _sync(self) -> None:
        with self._order:
            if self._folder and not self._writer.inbox.closed:
                self._folder.journal.sync()

    def _correct(self, action: str, **given: Any) -> int:
        record, outcome = Record.correcting(action, given), Future[int]()
        self._put(replace(record, outcome=outcome))
        self._sync()
        return self._writer.outcome(outcome)

    def _resume(self, keeper: Keeper, warn: bool) -> None:
        folder, writer = keeper.folder, self._writer
        if not (saved := folder.read()):
            return
        if (ignored := restore_into(self._writer.session, saved["learner"])) and warn:
            warnings.warn(
                f"the learner in {folder.path} goes on, though the one given has another "
                f"{' and '.join(ignored)}; use a new folder to start afresh",
                stacklevel=3,
            )
        writer.book = ClassBook(writer.session.state, saved.get("live", {}).get("classes"))
        if "live" in saved:
            keeper.load_state_dict(saved["live"])
        if "candidate" in saved:
            writer.progress.candidate = Candidate.restored(saved["candidate"], writer.session.state)

    def _read(self, records: Iterable[Any] | Source) -> Iterator[Record | None]:
        if not isinstance(records, Source):
            return map(read_or_refuse, records)
        if not self._folder:
            raise InvalidValueError(
                "a broker's position is kept in the checkpoint; give state=FOLDER"
            )
        self._keeper().commit, self._writer.stats.source = records.commit, records
        return records.read(dict(self._writer.progress.positions))


Own = TypeVar("Own", bound=Runner)


def _unnamed(record: Record) -> Record:
    """It must not teach one learner what was meant for many."""
    if record.learner is None or record.refusal:
        return record
    cause, text = (
        "the record names a learner; give such records to a Pool",
        json.dumps(to_json(record)),
    )
    return Record(text[:MAX_SHOWN], record.y, record.id, None, record.position, cause, record.key)


def lodged(kind: type[Own], lodging: Lodging, *arguments: Any, **options: Any) -> Own:
    """A runner of a pool."""
    runner = kind.__new__(kind)
    runner._lodging = lodging
    kind.__init__(runner, *arguments, **options)
    return runner


def begin_closing(runner: Runner) -> None:
    with runner._order:
        runner._writer.inbox.close()


def release(runner: Runner) -> None:
    """For a pool, once the writer has ended: the folder, and the learner's bytes at once."""
    writer, folder = runner._writer, runner._folder
    candidate = writer.progress.candidate
    for session in (writer.session, *([candidate.session] if candidate else [])):
        if engine := session.state.engine:
            session.state = replace(session.state, engine=None, compiled=None)
            engine.release()
    writer.keeper = writer.defaults = None  # Both hold the writer.
    if folder:
        folder.release()


def put(runner: Runner, record: Record) -> None:
    runner._put(record)


def sync(runner: Runner) -> None:
    runner._sync()


def writer_of(runner: Runner) -> Writer:
    """The learning thread, which the server drives directly."""
    return runner._writer


def serve_metrics(*runners: Runner, port: int, host: str = "127.0.0.1") -> WSGIServer:
    """Answer scrapes in a daemon thread, with no authentication. The result has `shutdown()`."""
    return start_http_server(port, host, registry_of(list(map(writer_of, runners))))[0]
