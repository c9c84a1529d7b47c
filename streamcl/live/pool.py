"""The public pool: runners by name, in one folder."""

import atexit
import inspect
import json
import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Self

from streamcl.core.errors import CheckpointError, InvalidValueError, check_choice
from streamcl.core.files import remove_scratch, replacing
from streamcl.learner.factory import create, for_a_pool
from streamcl.learner.public import Learner, session_of
from streamcl.learner.shared_files import FOLDER
from streamcl.live.dead_letters import DeadLetters
from streamcl.live.folder import CHECKPOINT, DEAD_LETTERS, locked
from streamcl.live.homes import NoLearnerError
from streamcl.live.records import Record, as_learner_name, read_or_refuse
from streamcl.live.runner import Lodging, Runner, lodged, put, sync, writer_of
from streamcl.live.signals import Closing, Stopper
from streamcl.live.source import Source, log
from streamcl.live.tenants import MAX_LEARNERS, MAX_OPEN, Tenants
from streamcl.live.timing import SparseLog

#: It gets the records that name no learner.
UNNAMED = "default"
POSITIONS, POSITIONS_VERSION = "positions.json", 1
_OF_CREATE = inspect.signature(create).parameters.keys()
_OF_RUNNER = inspect.signature(Runner).parameters.keys() - {"learner", "state", "name"}
#: These change a learner, and so cannot be asked of a blank one in an unknown name's place.
_NEED_ONE = {
    "snapshot",
    "snapshots",
    "rollback",
    "try_candidate",
    "promote",
    "drop_candidate",
    "rename",
}


class Pool(Closing):
    """Many runners by name, which share their encoders and a few threads. It is thread-safe.

    `pool[name]` is a `Runner`, whose learner is made by its first record. `del pool[name]` erases
    all that it has stored.

    Args:
        state: the folder for all of them.
        max_open: how many stay in memory. The others are loaded when they are next used.
        max_learners: how many there may be.
        options: those of `create`, for each new learner, and those of `Runner`.
    """

    def __init__(
        self,
        state: str | os.PathLike[str],
        *,
        max_open: int = MAX_OPEN,
        max_learners: int = MAX_LEARNERS,
        **options: Any,
    ) -> None:
        for name in options:
            check_choice("option", name, sorted({*_OF_CREATE, *_OF_RUNNER}))
        self._creating = {name: options[name] for name in options.keys() & _OF_CREATE}
        self._running = {name: options[name] for name in options.keys() & _OF_RUNNER}
        # It refuses bad options now, and answers for the names that have no learner.
        self._blank = Runner(create(**self._creating), **self._running)
        self._blank.close()
        super().__init__()
        self._stopper, self._reading = Stopper(), threading.RLock()
        self._root = Path(state)
        self._source: Source | None = None
        self._refusals = SparseLog(logging.WARNING, "a record was refused")
        self._lock = locked(self._root)
        with ExitStack() as undo:
            undo.callback(self._lock.release)
            remove_scratch(self._root / FOLDER, "*")
            self._positions = _stored_positions(self._root / POSITIONS)
            self._tenants = Tenants(self._root, self._opened, max_open, max_learners)
            undo.pop_all()
        self._process = os.getpid()
        atexit.register(self.close)

    def __getitem__(self, name: str) -> Runner:
        return _Named(self, as_learner_name(name))

    def __delitem__(self, name: str) -> None:
        with self._reading:
            self._keep_positions()  # A broker must not bring its records again.
            self._own_tenants().delete(as_learner_name(name))

    def __contains__(self, name: str) -> bool:
        return self._tenants.homes.path(name).exists()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tenants.homes.names())

    def __len__(self) -> int:
        return self._tenants.count

    def learners(self) -> list[dict[str, Any]]:
        """Each one's `name`, `samples`, `open`, `queued` and `problem`."""
        return self._own_tenants().listed()

    def run(self, records: Iterable[Any] | Source) -> None:
        """As the runner's. A record's `"learner"` is its learner's name, or else "default" is."""
        with self._stopper.listening(), ExitStack() as exits:
            if isinstance(records, Source):
                self._source = exits.enter_context(closing(records))
                read: Iterable[Record | None] = records.read(
                    {name: place for name, (place, _) in self._positions.items()}
                )
            else:
                read = map(read_or_refuse, records)
            exits.callback(self.close)
            seconds, kept_at = self._running.get("checkpoint_seconds", 30), time.monotonic()
            for record in self._stopper.items(read):
                with self._reading:
                    if record:
                        self._route(record)
                    if time.monotonic() > kept_at + seconds:
                        self._keep_positions()
                        kept_at = time.monotonic()

    def stop(self) -> None:
        """Have `run` take no more records."""
        self._stopper.requested = True

    def flush(self) -> None:
        """Wait until every queue is empty."""
        for name in (tenants := self._own_tenants()).open_names():
            with tenants.using(name) as runner:
                if runner and not writer_of(runner).failure:
                    runner.flush()

    def close(self) -> None:
        """Close every runner, and free the folder."""
        atexit.unregister(self.close)
        if os.getpid() != self._process or not self._lock.is_locked:
            return
        self.stop()
        with self._reading, ExitStack() as exits:
            exits.callback(self._lock.release)
            exits.callback(self._tenants.close)
            self._keep_positions()

    def _own_tenants(self) -> Tenants[Runner]:
        writer_of(self._blank)  # It refuses a forked process.
        return self._tenants

    def _opened(self, name: str, path: Path, lodging: Lodging) -> Runner:
        is_own_module = not isinstance(self._creating.get("backbone"), str | None)
        if (path / CHECKPOINT).exists() and not is_own_module:  # The checkpoint replaces it.
            learner = create(device=self._creating.get("device", "auto"))
        else:
            session = session_of(learner := create(**self._creating))
            session.state = for_a_pool(session.state)
        return lodged(Runner, lodging, learner, path, name=name, **self._running)

    def _route(self, record: Record) -> None:
        """A broker's records are numbered, so that a learner knows those that it has had."""
        name, position = record.learner or UNNAMED, record.position
        number = self._positions.get(position[0], (None, 0))[1] + 1 if position else 0
        origin = (f"pool:{position[0]}", number) if position else None
        try:
            with self._own_tenants().using(name, makes=not record.correction) as runner:
                if runner and not (origin and _has_had(runner, *origin)):
                    put(runner, replace(record, learner=None, origin=origin))
        except (RuntimeError, ValueError) as error:  # One learner must not stop the others.
            home = self._tenants.homes.path(name)
            letters = DeadLetters((home if home.exists() else self._root) / DEAD_LETTERS)
            letters.add(record, cause := f"for the learner {name!r}: {error}")
            letters.flush()
            self._refusals.note(cause)
        if position:
            self._positions[position[0]] = position[1], number

    def _keep_positions(self) -> None:
        """Once every record before them is on the disk."""
        if not self._source:
            return
        for name in self._tenants.open_names():
            with self._tenants.using(name) as runner:
                if runner:
                    sync(runner)
        with replacing(self._root / POSITIONS) as scratch:
            data = {"format_version": POSITIONS_VERSION, "positions": self._positions}
            scratch.write_text(json.dumps(data), "utf-8")
        try:
            self._source.commit({name: place for name, (place, _) in self._positions.items()})
        except Exception as error:  # Each client has its own. The next commit covers this one.
            log.warning("the source was not told of the positions: %s", error)


class _Named(Runner):
    """Stands for a pool's runner, which each call opens if need be."""

    def __init__(self, pool: Pool, name: str) -> None:
        self._pool, self.name = pool, name

    @property
    def learner(self) -> Learner:  # type: ignore[override]
        """A copy, since the pool may close its own."""
        with self._pool._own_tenants().using(self.name) as runner:
            with (writer := writer_of(runner or self._pool._blank)).steady, writer.lock:
                pickled = pickle.dumps(writer.learner)
            return pickle.loads(pickled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The pool closes it in its own time."""
        self.flush()

    def stop(self) -> None:
        self._pool.stop()

    def run(self, records: Iterable[Any] | Source) -> None:
        if isinstance(records, Source):
            raise InvalidValueError("give a broker to the pool's own run")
        for record in self._pool._stopper.items(map(read_or_refuse, records)):
            self._pool._route(replace(record, learner=self.name))
        self.flush()


def _passed_on(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: _Named, *arguments: Any, **options: Any) -> Any:
        pool, verb = self._pool, method.__name__
        with pool._own_tenants().using(self.name, makes=verb == "submit") as runner:
            if runner:
                return method(runner, *arguments, **options)
        if verb in _NEED_ONE:
            raise NoLearnerError(self.name)
        return 0 if verb in ("forget", "relabel") else method(pool._blank, *arguments, **options)

    return call


for _name, _method in vars(Runner).items():
    if inspect.isfunction(_method) and not (_name.startswith("_") or _name in vars(_Named)):
        setattr(_Named, _name, _passed_on(_method))


def _has_had(runner: Runner, source: str, number: int) -> bool:
    return number <= int(writer_of(runner).progress.positions.get(source, 0))


def _stored_positions(path: Path) -> dict[str, tuple[int | str, int]]:
    """For each of a broker's partitions: the last record's place, and its number."""
    if not path.exists():
        return {}
    data = json.loads(path.read_bytes())
    if data["format_version"] > POSITIONS_VERSION:
        raise CheckpointError(
            f"{path} has format version {data['format_version']}; upgrade streamcl"
        )
    return data["positions"]
