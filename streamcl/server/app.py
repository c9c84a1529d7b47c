"""The HTTP routes."""

import asyncio
import json
import queue
import secrets
from collections.abc import AsyncGenerator, Callable
from itertools import groupby
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

import streamcl
from streamcl.learner.public import session_of
from streamcl.live.records import FIELDS, Record
from streamcl.live.runner import Runner
from streamcl.live.wire import TooLargeError, parse_json
from streamcl.server import bodies, schema
from streamcl.server.intake import Intake, StoppedError, json_key

#: Bodies that each route reads at once, which bounds memory. Other requests wait their turn.
BODIES_AT_ONCE = 16
BODY_SECONDS = 30
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
#: The first that matches gives the status, and the reason that the metrics count.
_REFUSALS: list[tuple[Any, int, str | None]] = [
    (TooLargeError, 413, "invalid"),
    (ValueError | TypeError | MultiPartException, 422, "invalid"),
    (TimeoutError | ClientDisconnect, 408, "invalid"),
    (queue.Full, 429, "queue_full"),
    (OSError, 507, "storage"),
    (StoppedError, 503, None),
]
#: From a request's rows, and whether it was a batch, to its answer.
Work = Callable[[list[bodies.Fields], bool], object]


def make_app(runner: Runner, intake: Intake, token: str | None) -> FastAPI:
    app = FastAPI(title="streamcl", version=streamcl.__version__, redoc_url=None)
    routes = APIRouter(dependencies=[Depends(_token_check(token) if token else _check_origin)])
    learning, predicting = _Door(intake, closes=True), _Door(intake, closes=False)

    def accept(rows: list[bodies.Fields], _: bool) -> object:
        accepted = intake.accept(bodies.as_records(rows, Record.checked))
        return {"accepted": accepted, "duplicates": len(rows) - accepted}

    def answer(rows: list[bodies.Fields], batch: bool) -> object:
        records = bodies.as_records(rows, bodies.question)
        answers = _answers(runner, records)
        if kept := [record for record in records if record.id is not None]:
            intake.accept(kept)
        return answers if batch else answers[0]

    @routes.post("/learn", openapi_extra=schema.LEARN)
    async def learn(request: Request) -> Response:
        """Journal records, and queue them. With an `id`, `x` and `y` may come apart."""
        return await learning.serve(request, accept)

    @routes.post("/predict", openapi_extra=schema.PREDICT)
    async def predict(request: Request) -> Response:
        """Predict. A sample with an `id` is kept until `/learn` gets its label."""
        return await predicting.serve(request, answer)

    @routes.get("/status")
    def status() -> Response:
        """`samples` is the number learned, and `queued` the number still to be."""
        return _json(runner.status())

    @routes.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(runner.metrics(), media_type="text/plain; version=0.0.4")

    @app.get("/healthz")
    async def healthz() -> Response:
        """200 while learning goes on. It needs no token."""
        stopped = intake.writer.inbox.closed
        return _json({"status": "stopped" if stopped else "ok"}, 503 if stopped else 200)

    app.include_router(routes)
    return app


class _Door:
    """Reads a route's bodies, and turns refusals into statuses."""

    def __init__(self, intake: Intake, closes: bool) -> None:
        self.intake = intake
        #: Whether a full queue refuses a request unread, so that overload costs little.
        self.closes = closes
        self._turns = asyncio.Semaphore(BODIES_AT_ONCE)

    async def serve(self, request: Request, work: Work) -> Response:
        try:
            async with self._turns:
                if self.closes:
                    self.intake.check_open()
                async with asyncio.timeout(BODY_SECONDS):
                    rows = await self._read(request)
                return await run_in_threadpool(lambda: _json(work(*rows())))
        except Exception as error:
            for kinds, status, reason in _REFUSALS:
                if isinstance(error, kinds):
                    # Its frames hold the request in a cycle, which is seldom collected.
                    error.__traceback__ = None
                    if reason:
                        self.intake.writer.monitor.rejected[reason] += 1
                    return _json({"detail": str(error) or "the body did not arrive"}, status)
            raise

    async def _read(self, request: Request) -> Callable[[], tuple[list[bodies.Fields], bool]]:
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
                return lambda: _json_rows(body)
            files, texts = [body], request.query_params.multi_items()
        return lambda: (list(bodies.from_uploads(files, texts, self.intake.labels)), len(files) > 1)


def _json_rows(body: bytes) -> tuple[list[bodies.Fields], bool]:
    data = parse_json(body)
    return list(bodies.from_json_body(data)), isinstance(data, list)


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = TooLargeError(f"a body holds at most {bodies.MAX_BODY_NBYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > bodies.MAX_BODY_NBYTES:
        raise too_large
    nbytes = 0
    async for chunk in request.stream():
        if (nbytes := nbytes + len(chunk)) > bodies.MAX_BODY_NBYTES:
            raise too_large
        yield chunk


def _answers(runner: Runner, records: list[Record]) -> list[dict[str, Any]]:
    with runner._predicting() as learner:
        session = session_of(learner)
        if session.built.target.writes:
            texts = session.written(record.x for record in records)
            return [{"label": text, "probabilities": {}} for text in texts]
        classes, rows = learner.classes, [[] for _ in records]  # type: ignore[var-annotated]
        if session.built.engine:  # Until then, any kind of input may yet be the right one.
            rows = [
                row
                for task, group in groupby(records, lambda record: record.task)
                for batch in session.probabilities([record.x for record in group], task)
                for row in batch.tolist()
            ]
    keys = [json_key(label) for label in classes]
    return [
        {
            "label": classes[row.index(max(row))] if row else None,
            "probabilities": dict(zip(keys, row, strict=True)),
        }
        for row in rows
    ]


def _json(data: object, status: int = 200) -> Response:
    """In ASCII, since a label may hold half a surrogate pair."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(data) + "\n", status, headers, "application/json")


def _token_check(token: str) -> Callable[..., Any]:
    bearer = Depends(HTTPBearer(auto_error=False))

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, bearer]) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "give the bearer token", {"WWW-Authenticate": "Bearer"})

    return check


async def _check_origin(request: Request) -> None:
    """With no token, any page open in a browser on this machine could otherwise post records."""
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).hostname not in LOOPBACK_NAMES:
        raise HTTPException(403, "requests from other sites need a server with a token")
