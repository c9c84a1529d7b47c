"""The HTTP routes."""

import asyncio
import json
import queue
import secrets
from collections.abc import AsyncGenerator, Callable
from functools import partial
from itertools import groupby
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from streamcl.core.errors import DivergedError, DownloadError, InvalidTypeError
from streamcl.core.version import VERSION
from streamcl.learner.corrections import ACTIONS
from streamcl.live.records import FIELDS, Record
from streamcl.live.runner import Runner
from streamcl.live.wire import LearnRequest, PredictRequest, TooLargeError, parse_json
from streamcl.live.writer import Writer
from streamcl.server import bodies, schema
from streamcl.server.intake import Intake, StoppedError, json_key

#: Bodies that each route reads at once, which bounds memory. Other requests wait their turn.
BODIES_AT_ONCE, SLOW_AT_ONCE = 16, 2
BODY_SECONDS = 30
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
#: The first that matches gives the status, and the reason that the metrics count.
_REFUSALS: list[tuple[Any, int, str | None]] = [
    (TooLargeError, 413, "invalid"),
    (ValueError | TypeError | MultiPartException, 422, "invalid"),
    (TimeoutError | ClientDisconnect, 408, "invalid"),
    (queue.Full, 429, "queue_full"),
    (DownloadError, 503, None),
    (OSError, 507, "storage"),
    (StoppedError | DivergedError, 503, None),
]


def make_app(runner: Runner, intake: Intake, token: str | None) -> FastAPI:
    app = FastAPI(title="streamcl", version=VERSION, redoc_url=None)
    routes = APIRouter(dependencies=[Depends(_token_check(token) if token else _check_origin)])
    writer = intake.writer
    learning, predicting = RouteLimiter(intake, closes=True), RouteLimiter(intake, closes=False)
    # Limiters of their own, since these wait long, and would hold up the others.
    correcting, searching = (
        RouteLimiter(intake, True, SLOW_AT_ONCE),
        RouteLimiter(intake, False, SLOW_AT_ONCE),
    )
    samples, questions = (partial(_read, intake, model) for model in (LearnRequest, PredictRequest))

    def accept(records: list[Record], _: bool) -> object:
        accepted = intake.accept(records)
        return schema.LearnResponse(accepted, len(records) - accepted)

    def answer(
        reject: float | None, share: float | None, records: list[Record], batch: bool
    ) -> object:
        answers = _answers(writer, records, reject)
        if share is not None:
            known = writer.session.state.engine
            wanted = (
                runner.wants_label(r.x, share, task=r.task) if known else True for r in records
            )
            answers = [schema.WantsResponse(**vars(a), wants_label=next(wanted)) for a in answers]
        if kept := [record for record in records if record.id is not None]:
            intake.accept(kept)
        return answers if batch else answers[0]

    @routes.post("/learn", openapi_extra=schema.LEARN)
    async def learn(request: Request) -> Response:
        """Journal records, and queue them. With an `id`, `x` and `y` may come apart."""
        return await learning.serve(request, samples, accept)

    @routes.post("/predict", openapi_extra=schema.PREDICT)
    async def predict(
        request: Request,
        reject: float | None = None,
        wants_label: Annotated[float | None, Query(gt=0, le=1)] = None,
    ) -> Response:
        """Predict. A sample with an `id` is kept until `/learn` gets its label.

        With `reject=0.05`, a sample stranger than all but 5% of the recent ones gets no label.
        With `wants_label=0.1`, each answer says whether its sample is in the tenth most worth one.
        """
        return await predicting.serve(request, questions, partial(answer, reject, wants_label))

    def find(count: int, records: list[Record], batch: bool) -> object:
        known = writer.session.state.engine
        found = [runner.neighbours(r.x, count) if known else [] for r in records]
        return found if batch else found[0]

    @routes.post("/neighbours", openapi_extra=schema.NEIGHBOURS)
    async def neighbours(
        request: Request, count: Annotated[int, Query(ge=1, le=1000)] = 5
    ) -> Response:
        """The most similar stored samples, the nearest first."""
        return await searching.serve(request, questions, partial(find, count))

    def add_correction(action: str) -> None:
        def apply(given: dict[str, Any]) -> object:
            count = intake.correct(Record.correcting(action, given))
            return {} if action == "rename" else schema.CorrectionResponse(count)

        @routes.post(f"/{action}", name=action, openapi_extra=schema.CORRECTIONS[action])
        async def correct(request: Request) -> Response:
            """Journalled, and applied after all that was acknowledged before. It waits for that."""
            return await correcting.serve(request, _read_object, apply)

    for action in ACTIONS:
        add_correction(action)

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
        stopped = writer.inbox.closed
        return _json({"status": "stopped" if stopped else "ok"}, 503 if stopped else 200)

    app.include_router(routes)
    return app


class RouteLimiter:
    """Reads a route's bodies, and turns refusals into statuses."""

    def __init__(self, intake: Intake, closes: bool, at_once: int = BODIES_AT_ONCE) -> None:
        self.intake = intake
        #: Whether a full queue refuses a request unread, so that overload costs little.
        self.closes = closes
        self._turns = asyncio.Semaphore(at_once)

    async def serve(self, request: Request, read: Any, work: Callable[..., object]) -> Response:
        try:
            async with self._turns:
                if self.closes:
                    self.intake.check_open()
                async with asyncio.timeout(BODY_SECONDS):
                    rows = await read(request)
                return await run_in_threadpool(lambda: _json(work(*rows())))
        except Exception as error:
            for kinds, status, reason in _REFUSALS:
                if isinstance(error, kinds):
                    # Its frames hold the request in a cycle, which is seldom collected.
                    error.__traceback__ = None
                    if reason:
                        self.intake.writer.stats.rejected[reason] += 1
                    return _json({"detail": str(error) or "the body did not arrive"}, status)
            raise


async def _read(
    intake: Intake, model: bodies.Model, request: Request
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
            return lambda: _json_rows(body, model)
        files, pairs = [body], request.query_params.multi_items()
        texts = [pair for pair in pairs if pair[0] not in ("reject", "count", "wants_label")]
    return lambda: (
        list(
            bodies.from_uploads(
                files, texts, intake.labels, model, intake.writer.session.state.target
            )
        ),
        len(files) > 1,
    )


async def _read_object(request: Request) -> Callable[[], list[dict[str, Any]]]:
    body = b"".join([chunk async for chunk in _chunks(request)])
    if not isinstance(given := parse_json(body), dict):
        raise InvalidTypeError("the body must be one JSON object")
    return lambda: [given]


def _json_rows(body: bytes, model: bodies.Model) -> tuple[list[Record], bool]:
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


def _answers(
    writer: Writer, records: list[Record], reject: float | None
) -> list[schema.PredictResponse]:
    if not writer.session.state.engine:  # Any kind of input may yet be the right one.
        return [schema.PredictResponse(writer.session.state.target.blank(), {}) for _ in records]
    return [
        schema.PredictResponse(value, {json_key(label): p for label, p in probabilities.items()})
        for task, group in groupby(records, lambda record: record.task)
        for value, probabilities in writer.batcher.ask([r.x for r in group], task, reject)
    ]


def _json(data: object, status: int = 200) -> Response:
    """In ASCII, since a label may hold half a surrogate pair."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(data, default=vars) + "\n", status, headers, "application/json")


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
