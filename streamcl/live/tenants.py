"""Many named runners, of which only those used last are in memory."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic

from streamcl.core.errors import check_integer
from streamcl.live.crew import Crew
from streamcl.live.folder import samples_in
from streamcl.live.homes import UNCLOSED, Homes, NoLearnerError
from streamcl.live.runner import Lodging, Own, begin_closing, release, writer_of
from streamcl.live.source import log
from streamcl.live.wire import TooLargeError

MAX_OPEN, MAX_LEARNERS = 64, 10_000
#: So many more may be on their way out, before the next one has to wait.
MAX_CLOSING = 4
MIN_THREADS, MAX_THREADS = 2, 8


@dataclass(eq=False)
class _Tenant(Generic[Own]):
    name: str
    is_new: bool
    #: None while it opens.
    runner: Own | None = None
    users: int = 1
    #: Set once it is being closed or deleted. Whoever wants it then waits.
    is_leaving: bool = False
    is_erased: bool = False


class Tenants(Generic[Own]):
    """Its owner holds the lock of the root folder."""

    def __init__(
        self,
        root: Path,
        opener: Callable[[str, Path, Lodging], Own],
        max_open: int,
        max_learners: int,
    ) -> None:
        self.max_open = check_integer("max_open", max_open, 1)
        self.max_learners = check_integer("max_learners", max_learners, 1)
        self.homes, self._opener = Homes(root), opener
        self._lodging = Lodging(Crew(min(max(MIN_THREADS, os.cpu_count() or 0), MAX_THREADS)), root)
        self._open = OrderedDict[str, _Tenant[Own]]()
        self._changed, self._is_closed = threading.Condition(), False
        #: Default labels count the time that a learner spends closed.
        self._started, self._closed_at = time.monotonic(), dict[str, float]()
        #: They stay loaded, whichever learners are open.
        self._encoders: set[object] = set()
        self.homes.tidy()
        self.count = len(paths := self.homes.paths())
        unclosed = [path for path in paths if (path / UNCLOSED).exists()]
        self._recovery = threading.Thread(target=self._recover, args=[unclosed], daemon=True)
        self._recovery.start()

    @contextmanager
    def using(self, name: str, makes: bool = False) -> Iterator[Own | None]:
        """It stays open for the block. One that is made and given no record is erased again."""
        if not (tenant := self._taken(name, makes)):
            yield None
            return
        try:
            yield tenant.runner
        finally:
            self._give_back(tenant)

    def peek(self, name: str) -> Own | None:
        """If it is open now. It may be closed at any moment."""
        tenant = self._open.get(name)
        return tenant.runner if tenant and not tenant.is_leaving else None

    def open_names(self) -> list[str]:
        with self._changed:
            return list(self._open)

    def listed(self) -> list[dict[str, Any]]:
        return [self._row(name, path) for name, path in self.homes.names().items()]

    def totals(self) -> dict[str, int]:
        writers = [writer_of(r) for r in map(self.peek, self.open_names()) if r]
        return {
            "learners": self.count,
            "open": len(writers),
            "failed": sum(bool(writer.failure) for writer in writers),
            "queued": sum(len(writer.inbox) for writer in writers),
        }

    def delete(self, name: str) -> None:
        """It need not be able to open."""
        with self._changed:
            self._changed.wait_for(lambda: name not in self._open or self.peek(name))
            self._require_open()
            if not self.homes.path(name).exists():
                raise NoLearnerError(name)
            tenant = self._open.setdefault(name, _Tenant(name, False, users=0))
            tenant.is_leaving = tenant.is_erased = True
            self._changed.wait_for(lambda: not tenant.users)
        self._erase(tenant)

    def close(self) -> None:
        """Each learns what it has queued."""
        with self._changed:
            self._is_closed = True
            while self._open:
                self._make_room(0)
                self._changed.wait(0.05)
            self._encoders.clear()
        self._recovery.join()
        self._lodging.crew.join()

    def _taken(self, name: str, makes: bool) -> _Tenant[Own] | None:
        path = self.homes.path(name)
        with self._changed:
            while True:
                self._require_open()
                if self.peek(name):
                    self._open.move_to_end(name)
                    self._open[name].users += 1
                    return self._open[name]
                if name not in self._open:
                    if (is_new := not path.exists()) and not makes:
                        return None
                    if is_new and self.count >= self.max_learners:
                        raise TooLargeError(f"there may be at most {self.max_learners:,} learners")
                    self._make_room(self.max_open - 1)
                    if len(self._open) < self.max_open + MAX_CLOSING:
                        break
                self._changed.wait(0.05)
            tenant = self._open[name] = _Tenant(name, is_new)
            self.count += is_new
        try:
            runner = self._opened(tenant, path)
        except BaseException:
            (self._erase if is_new else self._forget)(tenant)
            raise
        with self._changed:
            tenant.runner = runner
            self._changed.notify_all()
        return tenant

    def _opened(self, tenant: _Tenant[Own], path: Path) -> Own:
        if tenant.is_new:
            self.homes.make(tenant.name)
        (path / UNCLOSED).touch()
        writer = writer_of(runner := self._opener(tenant.name, path, self._lodging))
        writer.on_end = partial(self._finish, tenant)
        if writer.defaults:
            writer.defaults.advance(
                time.monotonic() - self._closed_at.pop(tenant.name, self._started)
            )
            writer.inbox.wake()
        return runner

    def _give_back(self, tenant: _Tenant[Own]) -> None:
        assert tenant.runner
        writer = writer_of(tenant.runner)
        with self._changed:
            tenant.users -= 1
            tenant.is_new = tenant.is_new and not (len(writer.inbox) or writer.progress.records)
            if is_void := tenant.is_new and not (tenant.users or tenant.is_leaving):
                tenant.is_leaving = tenant.is_erased = True
            if tenant.is_leaving:
                self._changed.notify_all()
            elif len(self._open) > self.max_open:
                self._make_room(self.max_open)
        if is_void:
            self._erase(tenant)

    def _make_room(self, most: int) -> None:
        """Those used longest ago go first, and those with work to do last."""
        staying = [tenant for tenant in self._open.values() if not tenant.is_leaving]
        free = [(tenant, tenant.runner) for tenant in staying if tenant.runner and not tenant.users]
        free.sort(key=lambda pair: bool(len(writer_of(pair[1]).inbox)))
        for tenant, runner in free[: max(0, len(staying) - most)]:
            tenant.is_leaving = True
            begin_closing(runner)
            if writer_of(runner).ended.is_set():
                self._finish(tenant)

    def _finish(self, tenant: _Tenant[Own]) -> None:
        """Its writer has ended. One that has failed stays, and answers, until it is closed."""
        with self._changed:
            if tenant.is_erased or not (tenant.is_leaving and (runner := tenant.runner)):
                return
            tenant.runner, writer = None, writer_of(runner)
            self._encoders.add(writer.session.state.backbone.encoder)
            if writer.defaults:
                self._closed_at[tenant.name] = time.monotonic()
        try:
            release(runner)
            if not writer.failure:
                (self.homes.path(tenant.name) / UNCLOSED).unlink()
        except OSError as error:
            log.error("a learner was not closed cleanly: %s", error)
        finally:
            self._forget(tenant)

    def _erase(self, tenant: _Tenant[Own]) -> None:
        path = self.homes.path(tenant.name)
        try:
            if runner := tenant.runner:
                (writer := writer_of(runner)).is_abandoned = True
                begin_closing(runner)
                writer.ended.wait()
                release(runner)
            if path.exists():
                self.homes.erase(tenant.name)
        finally:
            with self._changed:
                self.count -= not path.exists()
                self._closed_at.pop(tenant.name, None)
                self._forget(tenant)

    def _forget(self, tenant: _Tenant[Own]) -> None:
        with self._changed:
            del self._open[tenant.name]
            self._changed.notify_all()

    def _row(self, name: str, path: Path) -> dict[str, Any]:
        row = {"name": name, "samples": 0, "open": False, "queued": 0, "problem": None}
        try:
            with self.using(name) if (path / UNCLOSED).exists() else nullcontext() as runner:
                if runner:
                    writer = writer_of(runner)
                    row |= {"open": True, "queued": len(writer.inbox)}
                    row |= {"samples": writer.session.samples, "problem": writer.problem()}
                    return row
        except Exception as error:  # The others must still be listed.
            row["problem"] = str(error)
        return row | {"samples": samples_in(path)}

    def _recover(self, paths: list[Path]) -> None:
        """After a kill, so that their checkpoints catch up, and what was forgotten is erased."""
        for name in filter(None, map(self.homes.name_in, paths)):
            try:
                with self.using(name):
                    pass
            except Exception as error:  # It is met again by whoever asks that learner.
                if self._is_closed:
                    return
                log.error("the learner %r cannot be opened: %s", name, error)

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the pool is closed")
