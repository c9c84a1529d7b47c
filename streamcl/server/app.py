"""The HTTP routes."""

import math
from functools import partial
from importlib.resources import files
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from prometheus_client import generate_latest

from streamcl.core.validation import validated
from streamcl.core.version import VERSION
from streamcl.learner.corrections import ACTIONS
from streamcl.learner.decisions import require_intervals
from streamcl.learner.neighbours import Neighbour
from streamcl.learner.stored import require_inputs
from streamcl.live.answerer import Answerer
from streamcl.live.metrics import registry_of
from streamcl.live.records import Record
from streamcl.live.wire import LearnRequest, PredictRequest, input_as_json
from streamcl.server import schema
from streamcl.server.access import check_origin, check_parameters, token_check
from streamcl.server.intake import Intake, json_key
from streamcl.server.replica import Replica
from streamcl.server.requests import (
    SLOW_AT_ONCE,
    ReadOnlyError,
    RouteLimiter,
    as_json,
    read_nothing,
    read_object,
    read_records,
)

SHOWN_LETTERS = 20
#: The page may run its own script, and ask its own server. It may do nothing else.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)


class _Asked(NamedTuple):
    reject: float | None
    wants_label: float | None
    explain: bool
    coverage: float | None


def make_app(served: Intake | Replica, token: str | None) -> FastAPI:
    app = FastAPI(title="streamcl", version=VERSION, redoc_url=None)
    checks = token_check(token) if token else check_origin, check_parameters
    routes = APIRouter(dependencies=list(map(Depends, checks)))
    intake = served if isinstance(served, Intake) else None
    answerer = served.writer if isinstance(served, Intake) else served
    _add_questions(routes, answerer, intake)
    _add_changes(routes, answerer, intake)
    _add_reports(routes, answerer, intake)

    @app.get("/healthz")
    async def healthz() -> Response:
        """200 while learning goes on, or a replica follows. It needs no token."""
        stopped = (
            served.writer.inbox.closed
            if isinstance(served, Intake)
            else not served.thread.is_alive()
        )
        return as_json({"status": "stopped" if stopped else "ok"}, 503 if stopped else 200)

    def add_file(route: str, name: str, kind: str) -> None:
        text, headers = (
            (files(__package__) / name).read_bytes(),
            {"Content-Security-Policy": _POLICY},
        )
        app.get(route, include_in_schema=False)(lambda: Response(text, 200, headers, kind))

    # They hold no data, so they need no token. The page asks for one.
    add_file("/", "page.html", "text/html")
    add_file("/page.js", "page.js", "text/javascript")
    app.include_router(routes)
    return app


def _add_questions(routes: APIRouter, answerer: Answerer, intake: Intake | None) -> None:
    # A limiter of its own, since a search waits long, and would hold up the others.
    predicting, searching = RouteLimiter(answerer), RouteLimiter(answerer, at_once=SLOW_AT_ONCE)
    questions = partial(read_records, answerer, intake, PredictRequest)

    def answer(asked: _Asked, records: list[Record], batch: bool) -> object:
        if (kept := [record for record in records if record.id is not None]) and not intake:
            raise ReadOnlyError("a replica cannot keep a sample for its label; leave out the id")
        answers = _answers(answerer, records, asked.reject)
        full = [vars(a) | _more(answerer, r, asked) for a, r in zip(answers, records, strict=True)]
        if kept and intake:
            intake.accept(kept)
        return full if batch else full[0]

    @routes.post("/predict", openapi_extra=schema.PREDICT)
    async def predict(
        request: Request,
        reject: float | None = None,
        wants_label: Annotated[float | None, Query(gt=0, le=1)] = None,
        explain: bool = False,
        coverage: Annotated[float | None, Query(gt=0, lt=1)] = None,
    ) -> Response:
        """Predict. A sample with an `id` is kept until `/learn` gets its label.

        With `reject=0.05`, a sample stranger than all but 5% of the recent ones gets no label.
        With `wants_label=0.1`, each answer says whether its sample is in the tenth most worth one.
        With `explain=true` it has an `explanation` and, with `coverage=0.9`, a number's `interval`.
        """
        asked = _Asked(reject, wants_label, explain, coverage)
        limiter = searching if explain else predicting
        return await limiter.serve(request, questions, partial(answer, asked))

    @routes.get("/threshold")
    async def threshold(
        request: Request, label: str, precision: float | None = None, recall: float | None = None
    ) -> Response:
        """The probability of `label` that reaches the precision or the recall; or null."""

        def find() -> object:
            known = {json_key(one): one for one in answerer.session.classes}
            return {"threshold": answerer.threshold(known.get(label, label), precision, recall)}

        return await predicting.serve(request, read_nothing, find)

    @routes.get("/importances")
    async def importances(request: Request) -> Response:
        """Each field's or word's share in the answers to the newest samples."""
        return await searching.serve(request, read_nothing, lambda: _named(answerer.importances()))

    def find(count: int, inputs: bool, records: list[Record], batch: bool) -> object:
        if inputs:
            require_inputs(answerer.session.state)
        known = answerer.session.state.engine
        nearest = (answerer.neighbours(r.x, count) if known else [] for r in records)
        found = [[_shown(one, inputs) for one in some] for some in nearest]
        return found if batch else found[0]

    @routes.post("/neighbours", openapi_extra=schema.NEIGHBOURS)
    async def neighbours(
        request: Request, count: Annotated[int, Query(ge=1, le=1000)] = 5, inputs: bool = False
    ) -> Response:
        """The most similar stored samples, the nearest first. With `inputs`, each has its `x`."""
        return await searching.serve(request, questions, partial(find, count, inputs))


def _add_changes(routes: APIRouter, answerer: Answerer, intake: Intake | None) -> None:
    def owner() -> Intake:
        """A replica and a full queue refuse a request unread, so that overload costs little."""
        if not intake:
            raise ReadOnlyError("this is a read-only replica; ask the server that owns its folder")
        intake.check_open()
        return intake

    learning, waiting = RouteLimiter(answerer, owner), RouteLimiter(answerer, owner, SLOW_AT_ONCE)

    def accept(records: list[Record], _: bool) -> object:
        assert intake
        accepted = intake.accept(records)
        return schema.LearnResponse(accepted, len(records) - accepted)

    @routes.post("/learn", openapi_extra=schema.LEARN)
    async def learn(request: Request) -> Response:
        """Journal records, and queue them. With an `id`, `x` and `y` may come apart."""
        return await learning.serve(
            request, partial(read_records, answerer, intake, LearnRequest), accept
        )

    def add_correction(action: str) -> None:
        def apply(given: dict[str, Any]) -> object:
            count = owner().correct(Record.correcting(action, given))
            return {} if action == "rename" else schema.CorrectionResponse(count)

        @routes.post(f"/{action}", name=action, openapi_extra=schema.CORRECTIONS[action])
        async def correct(request: Request) -> Response:
            """Journalled, and applied after all that was acknowledged before. It waits for that."""
            return await waiting.serve(request, read_object, apply)

    for action in ACTIONS:
        add_correction(action)

    def take(given: dict[str, Any]) -> object:
        validated(schema.SnapshotRequest, given, "field")
        return schema.SnapshotResponse(owner().snapshot())

    @routes.post("/snapshots", openapi_extra=schema.SNAPSHOT)
    async def snapshot(request: Request) -> Response:
        """Keep the learner as it is after all that was acknowledged before."""
        return await waiting.serve(request, read_object, take)

    def restore(given: dict[str, Any]) -> object:
        name = validated(schema.RollbackRequest, given, "field").snapshot
        return schema.RollbackResponse(name, undo=owner().rollback(name))

    @routes.post("/rollback", openapi_extra=schema.ROLLBACK)
    async def rollback(request: Request) -> Response:
        """Go back to a snapshot. `undo` names a new one, of the learner as it was until now."""
        return await waiting.serve(request, read_object, restore)


def _add_reports(routes: APIRouter, answerer: Answerer, intake: Intake | None) -> None:
    folder = intake.keeper.folder if intake else None

    @routes.get("/status")
    def status() -> Response:
        """`samples` is the number learned, and `queued` the number still to be."""
        return as_json(answerer.status())

    @routes.get("/classes")
    def classes() -> Response:
        """Each label's counts, recent precision and recall, and commonest confusion."""
        return as_json(answerer.classes())

    @routes.get("/snapshots")
    def snapshots() -> Response:
        """The oldest first. A replica has none."""
        return as_json(folder.snapshots.listed() if folder else [])

    @routes.get("/history")
    def history() -> Response:
        """The scores and the events since the server started, and the newest dead letters."""
        letters = folder.dead_letters.newest(SHOWN_LETTERS) if folder else []
        found = {"target": answerer.session.state.config.target, "dead_letters": letters}
        return as_json(answerer.stats.history.as_data() | found)

    @routes.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """In Prometheus's text format."""
        text = generate_latest(registry_of([answerer]))
        return Response(text, media_type="text/plain; version=0.0.4")


def _more(answerer: Answerer, record: Record, asked: _Asked) -> dict[str, Any]:
    """What was asked for beside the answer."""
    found, known, x, task = dict[str, Any](), answerer.session.state.engine, record.x, record.task
    if asked.wants_label is not None:
        found["wants_label"] = answerer.wants_label(x, asked.wants_label, task) if known else True
    if asked.explain:
        found["explanation"] = _named(answerer.explain(x, None, task)) if known else {}
    if asked.coverage is not None:
        require_intervals(answerer.session.state, asked.coverage)
        ends = answerer.interval(x, asked.coverage, task) if known else None
        found["interval"] = ends and [end if math.isfinite(end) else None for end in ends]
    return found


def _named(amounts: dict[Any, float]) -> dict[str, float]:
    return {json_key(name): amount for name, amount in amounts.items()}


def _shown(neighbour: Neighbour, with_input: bool) -> dict[str, Any]:
    x = (fields := dict(vars(neighbour))).pop("x")
    return fields | {"x": input_as_json(x)} if with_input else fields


def _answers(
    answerer: Answerer, records: list[Record], reject: float | None
) -> list[schema.PredictResponse]:
    if not answerer.session.state.engine:  # Any kind of input may yet be the right one.
        return [schema.PredictResponse(answerer.session.state.target.blank(), {}) for _ in records]
    return [
        schema.PredictResponse(value, {json_key(label): p for label, p in probabilities.items()})
        for task, group in groupby(records, lambda record: record.task)
        for value, probabilities in answerer.batcher.ask([r.x for r in group], task, reject)
    ]
