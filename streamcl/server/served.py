"""Whom a request is for: the unnamed learner, or the one that its path names."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote_to_bytes

from starlette.types import ASGIApp, Receive, Scope, Send

from streamcl.learner.public import Learner
from streamcl.learner.session import Session
from streamcl.live.answerer import Answerer
from streamcl.live.folder import samples_in
from streamcl.live.homes import Homes
from streamcl.live.tenants import Tenants
from streamcl.server.intake import Intake
from streamcl.server.opening import ServedRunner
from streamcl.server.replica import POLL_SECONDS, Replica

_PREFIX = b"/learners/"


class ReadOnlyError(Exception):
    """A replica was asked for a change."""

    def __str__(self) -> str:
        return "this is a read-only replica; ask the server that owns its folder"


class Served(NamedTuple):
    answerer: Answerer
    #: None for a replica.
    intake: Intake | None

    @classmethod
    def of(cls, one: Intake | Replica) -> "Served":
        return cls(one.writer, one) if isinstance(one, Intake) else cls(one, None)

    def owner(self) -> Intake:
        if not self.intake:
            raise ReadOnlyError
        return self.intake

    def blank(self) -> "Served":
        """One that has learned nothing, to answer for a name that has no learner."""
        state = replace(self.answerer.session.state, engine=None, compiled=None)
        return Served(Answerer(Learner(Session(state)), ""), None)


class Named(Protocol):
    def using(self, name: str, makes: bool) -> AbstractContextManager[Served | None]: ...

    def peek(self, name: str) -> Served | None: ...

    def listed(self) -> list[dict[str, Any]]: ...

    def totals(self) -> dict[str, int]: ...

    def delete(self, name: str) -> None: ...


class Owned:
    def __init__(self, tenants: Tenants[ServedRunner]) -> None:
        self.tenants = tenants
        self.listed, self.totals, self.delete = tenants.listed, tenants.totals, tenants.delete

    @contextmanager
    def using(self, name: str, makes: bool) -> Iterator[Served | None]:
        with self.tenants.using(name, makes) as runner:
            yield Served.of(runner.intake) if runner else None

    def peek(self, name: str) -> Served | None:
        return Served.of(runner.intake) if (runner := self.tenants.peek(name)) else None


class Followed:
    """A replica's named learners. Each looks for a new checkpoint when it is asked."""

    def __init__(self, root: Path, device: str, max_open: int) -> None:
        self.homes, self.device, self.max_open = Homes(root), device, max_open
        self._open, self._lock = OrderedDict[str, Replica](), Lock()

    @contextmanager
    def using(self, name: str, makes: bool) -> Iterator[Served | None]:
        path, replica = self.homes.path(name), self._open.get(name)
        if replica and time.monotonic() > replica.polled_at + POLL_SECONDS:
            replica.poll()
        if not path.exists() or (replica and replica.is_replaced):
            replica = None
        if not replica and path.exists():
            replica = Replica(path, self.device, name, self.homes.root)
        with self._lock:
            self._open.pop(name, None)
            self._open |= {name: replica} if replica else {}
            if len(self._open) > self.max_open:
                self._open.popitem(last=False)
        yield Served.of(replica) if replica else None

    def peek(self, name: str) -> Served | None:
        return Served.of(replica) if (replica := self._open.get(name)) else None

    def listed(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "samples": samples_in(path), "open": name in self._open}
            for name, path in self.homes.names().items()
        ]

    def totals(self) -> dict[str, int]:
        return {"learners": len(self.homes.paths()), "open": len(self._open)}

    def delete(self, name: str) -> None:
        raise ReadOnlyError


class NameInPath:
    """Takes a learner's name out of the path before that is decoded, so it may hold a slash."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (raw := scope.get("raw_path", b"").partition(b"?")[0]).startswith(_PREFIX):
            name, slash, rest = raw.removeprefix(_PREFIX).partition(b"/")
            path = f"/{rest.decode('latin-1')}" if slash else "/learners/NAME"
            if not rest.startswith(b"learners/"):
                text = unquote_to_bytes(name).decode(errors="surrogateescape")
                scope = {**scope, "path": path, "learner": text}
        await self.app(scope, receive, send)
