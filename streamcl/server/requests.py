"""Reading a request within the limits, and turning a refusal into a status."""

import asyncio
import json
import queue
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from streamcl.core.errors import DivergedError, DownloadError, InvalidTypeError
from streamcl.live.answerer import Answerer
from streamcl.live.records import FIELDS, Record
from streamcl.live.snapshots import NoSnapshotError
from streamcl.live.wire import TooLargeError, parse_json
from streamcl.server import bodies
from streamcl.server.intake import Intake, StoppedError

#: Bodies that each route reads at once, which bounds memory. Other requests wait their turn.
BODIES_AT_ONCE, SLOW_AT_ONCE = 16, 2
BODY_SECONDS = 30
#: The parameters that are a route's own, and no field of an uploaded image's record.
_OPTIONS = "reject", "count", "wants_label", "inputs", "explain", "coverage"


class ReadOnlyError(Exception):
    """A replica was asked for a change."""


#: The first that matches gives the status, and the reason that the metrics count.
_REFUSALS: list[tuple[Any, int, str | None]] = [
    (ReadOnlyError, 405, None),
    (NoSnapshotError, 404, None),
    (TooLargeError, 413, "invalid"),
    (ValueError | TypeError | MultiPartException, 422, "invalid"),
    (TimeoutError | ClientDisconnect, 408, "invalid"),
    (queue.Full, 429, "queue_full"),
    (DownloadError, 503, None),
    (OSError, 507, "storage"),
    (StoppedError | DivergedError, 503, None),
]


class RouteLimiter:
    """Reads a route's bodies, and turns refusals into statuses."""

    def __init__(
        self,
        answerer: Answerer,
        check: Callable[[], object] = object,
        at_once: int = BODIES_AT_ONCE,
    ) -> None:
        """`check` may refuse a request before it is read."""
        self.stats, self.check = answerer.stats, check
        self._turns = asyncio.Semaphore(at_once)

    async def serve(self, request: Request, read: Any, work: Callable[..., object]) -> Response:
        try:
            async with self._turns:
                self.check()
                async with asyncio.timeout(BODY_SECONDS):
                    rows = await read(request)
                return await run_in_threadpool(lambda: as_json(work(*rows())))
        except Exception as error:
            for kinds, status, reason in _REFUSALS:
                if isinstance(error, kinds):
                    # Its frames hold the request in a cycle, which is seldom collected.
                    error.__traceback__ = None
                    if reason:
                        self.stats.rejected[reason] += 1
                    return as_json({"detail": str(error) or "the body did not arrive"}, status)
            raise


async def read_records(
    answerer: Answerer, intake: Intake | None, model: bodies.Model, request: Request
) -> Callable[[], tuple[list[Record], bool]]:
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
            return lambda: rows_of_json(body, model)
        files, pairs = [body], request.query_params.multi_items()
        texts = [pair for pair in pairs if pair[0] not in _OPTIONS]
    return lambda: (
        list(
            bodies.from_uploads(
                files, texts, intake.labels if intake else {}, model, answerer.session.state.target
            )
        ),
        len(files) > 1,
    )


async def read_object(request: Request) -> Callable[[], list[dict[str, Any]]]:
    body = b"".join([chunk async for chunk in _chunks(request)])
    if not isinstance(given := parse_json(body or b"{}"), dict):
        raise InvalidTypeError("the body must be one JSON object")
    return lambda: [given]


async def read_nothing(_: Request) -> Callable[[], list[Any]]:
    return list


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
