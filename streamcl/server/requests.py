"""Reading a request within the limits, and turning a refusal into a status."""

import asyncio
import json
import queue
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from streamcl.core.errors import CheckpointError, DivergedError, DownloadError, InvalidTypeError
from streamcl.live.candidate import NoCandidateError, NotReadyError
from streamcl.live.homes import NoLearnerError
from streamcl.live.records import FIELDS, Record
from streamcl.live.snapshots import NoSnapshotError
from streamcl.live.wire import TooLargeError, parse_json
from streamcl.server import bodies
from streamcl.server.intake import StoppedError
from streamcl.server.served import Named, ReadOnlyError, Served

#: Bodies that each route reads at once, which bounds memory. Other requests wait their turn.
BODIES_AT_ONCE, SLOW_AT_ONCE, NAMED_AT_ONCE = 16, 2, 4
BODY_SECONDS, SHORT_NBYTES = 30, 2048
#: The parameters that are a route's own, and no field of an uploaded image's record.
_OPTIONS = "reject", "count", "wants_label", "inputs", "explain", "coverage", "shown"


#: From the learner, to what a route's work gets.
Rows = Callable[[Served], Sequence[Any]]
#: From that, to whether it makes a learner of an unknown name. A blank one answers otherwise.
IfUnknown = Callable[..., bool] | None
#: The first that matches gives the status, and the reason that the metrics count.
_REFUSALS: list[tuple[Any, int, str | None]] = [
    (ReadOnlyError, 405, None),
    (NoSnapshotError | NoLearnerError | NoCandidateError, 404, None),
    (NotReadyError, 409, None),
    (TooLargeError, 413, "invalid"),
    (ValueError | TypeError | MultiPartException, 422, "invalid"),
    (TimeoutError | ClientDisconnect, 408, "invalid"),
    (queue.Full, 429, "queue_full"),
    (DownloadError, 503, None),
    (OSError, 507, "storage"),
    (StoppedError | DivergedError, 503, None),
]


class RouteLimiter:
    """Reads a route's bodies, finds their learner, and turns refusals into statuses."""

    def __init__(
        self,
        unnamed: Served,
        named: Named | None,
        at_once: int = BODIES_AT_ONCE,
        writes: bool = False,
    ) -> None:
        """With `writes`, a replica and a full queue refuse a request unread, which costs little."""
        self.unnamed, self.named, self.at_once, self.writes = unnamed, named, at_once, writes
        self._turns = asyncio.Semaphore(at_once + BODIES_AT_ONCE)
        #: So that no learner takes all of those.
        self._own_turns = WeakValueDictionary[str | None, asyncio.Semaphore]()

    async def serve(
        self,
        request: Request,
        read: Any,
        work: Callable[..., object],
        if_unknown: IfUnknown = None,
        is_quick: Callable[..., bool] | None = None,
    ) -> Response:
        """`work` gets the learner, and then what was read. So does `is_quick`, for a short body.

        Quick work is done on the event loop, since going to a thread would take longer.
        """
        name = request.scope.get("learner")
        most = self.at_once if name is None else min(self.at_once, NAMED_AT_ONCE)
        own = self._own_turns.setdefault(name, asyncio.Semaphore(most))
        try:
            async with own, self._turns:
                if self.writes and self.unnamed.owner() and (served := self._open(name)):
                    intake = served.owner()  # A named one may be closing, and is then reopened.
                    (intake.check_open if name is None else intake.check_room)()
                async with asyncio.timeout(BODY_SECONDS):
                    rows = await read(request)
                if is_quick and name is None and _is_short(request):
                    given = rows(self.unnamed)
                    if is_quick(self.unnamed, *given):
                        return _as_response(work(self.unnamed, *given))
                return await run_in_threadpool(self._answer, name, rows, work, if_unknown)
        except Exception as error:
            response, reason = refusal(error)
            if reason and (served := self._open(name)):
                served.answerer.stats.rejected[reason] += 1
            return response

    def _open(self, name: str | None) -> Served | None:
        if name is None:
            return self.unnamed
        return self.named.peek(name) if self.named else None

    def _answer(self, name: str | None, rows: Rows, work: Any, if_unknown: IfUnknown) -> Response:
        if name is None:
            return _as_response(work(self.unnamed, *rows(self.unnamed)))
        with self._using(name, False) as served:
            if served:
                return _as_response(work(served, *rows(served)))
        if not if_unknown:
            raise NoLearnerError(name)
        if not (
            if_unknown(*(given := rows(blank := self.unnamed.blank()))) and self.unnamed.intake
        ):
            return _as_response(work(blank, *given))
        with self._using(name, True) as served:
            return _as_response(work(served, *given))

    @contextmanager
    def _using(self, name: str, makes: bool) -> Iterator[Served | None]:
        if not self.named:
            raise NoLearnerError(name)
        with ExitStack() as exits:
            try:
                served = exits.enter_context(self.named.using(name, makes))
            except (CheckpointError, RuntimeError) as error:
                raise StoppedError(f"this learner cannot be opened: {error}") from error
            yield served


def refusal(error: Exception) -> tuple[Response, str | None]:
    """With the reason that the metrics count. It raises an error that is no refusal."""
    for kinds, status, reason in _REFUSALS:
        if isinstance(error, kinds):
            error.__traceback__ = None  # Its frames hold the request in a cycle.
            return as_json({"detail": str(error) or "the body did not arrive"}, status), reason
    raise error


def _is_short(request: Request) -> bool:
    is_json = request.headers.get("content-type") == "application/json"
    return is_json and 0 < int(request.headers.get("content-length", 0)) <= SHORT_NBYTES


def _as_response(found: object) -> Response:
    return found if isinstance(found, Response) else as_json(found)


async def read_records(model: bodies.Model, request: Request) -> Rows:
    """Decoding is left to the function that it returns, which runs off the event loop."""
    kind, texts = request.headers.get("content-type", "").lower(), []
    if kind.startswith("multipart/"):
        fields = len(FIELDS) * bodies.MAX_BATCH
        parser = MultiPartParser(request.headers, _chunks(request), max_fields=fields)
        form, files = await parser.parse(), []
        for name, part in form.multi_items():
            if isinstance(part, str):
                texts.append((name, part))
            else:
                files.append(await part.read())
        await form.close()
    else:
        body = b"".join([chunk async for chunk in _chunks(request)])
        if not kind.startswith("image/"):
            return lambda _: rows_of_json(body, model)
        files, pairs = [body], request.query_params.multi_items()
        texts = [pair for pair in pairs if pair[0] not in _OPTIONS]

    def rows(served: Served) -> tuple[list[Record], bool]:
        labels = served.intake.labels if served.intake else {}
        target = served.answerer.session.state.target
        return list(bodies.from_uploads(files, texts, labels, model, target)), len(files) > 1

    return rows


async def read_object(request: Request) -> Rows:
    body = b"".join([chunk async for chunk in _chunks(request)])
    if not isinstance(given := parse_json(body or b"{}"), dict):
        raise InvalidTypeError("the body must be one JSON object")
    return lambda _: [given]


async def read_nothing(_: Request) -> Rows:
    return lambda _: ()


def rows_of_json(body: bytes, model: bodies.Model) -> tuple[list[Record], bool]:
    data = parse_json(body)
    return list(bodies.from_json_body(data, model)), isinstance(data, list)


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = TooLargeError(f"a body holds at most {bodies.MAX_BODY_NBYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > bodies.MAX_BODY_NBYTES:
        raise too_large
    nbytes = 0
    async for chunk in request.stream():
        if (nbytes := nbytes + len(chunk)) > bodies.MAX_BODY_NBYTES:
            raise too_large
        yield chunk


def as_json(data: object, status: int = 200) -> Response:
    """In ASCII, since a label may hold half a surrogate pair."""
    headers = {429: {"Retry-After": "1"}, 405: {"Allow": "GET"}}.get(status)
    return Response(json.dumps(data, default=vars) + "\n", status, headers, "application/json")
