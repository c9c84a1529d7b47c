"""The routes that change a learner."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from streamcl.budget.spec import Budget, preset_names
from streamcl.core.errors import check_choice
from streamcl.core.validation import validated
from streamcl.learner.corrections import ACTIONS
from streamcl.live import trying
from streamcl.live.records import Record
from streamcl.live.wire import LearnRequest
from streamcl.server import schema
from streamcl.server.requests import (
    SLOW_AT_ONCE,
    RouteLimiter,
    read_nothing,
    read_object,
    read_records,
)
from streamcl.server.served import Named, Served

_records = partial(read_records, LearnRequest)


def add_changes(routes: APIRouter, unnamed: Served, named: Named | None) -> None:
    learning = RouteLimiter(unnamed, named, writes=True)
    waiting = RouteLimiter(unnamed, named, SLOW_AT_ONCE, writes=True)

    @routes.post("/learn", openapi_extra=schema.LEARN)
    async def learn(request: Request) -> Response:
        """Journal records, and queue them. With an `id`, `x` and `y` may come apart."""
        return await learning.serve(request, _records, _accept, lambda *_: True)

    def add_correction(action: str) -> None:
        @routes.post(f"/{action}", name=action, openapi_extra=schema.CORRECTIONS[action])
        async def correct(request: Request) -> Response:
            """Journalled, and applied after all that was acknowledged before. It waits for that."""
            return await waiting.serve(request, read_object, partial(_correct, action))

    for action in ACTIONS:
        add_correction(action)

    @routes.post("/snapshots", openapi_extra=schema.SNAPSHOT)
    async def snapshot(request: Request) -> Response:
        """Keep the learner as it is after all that was acknowledged before."""
        return await waiting.serve(request, read_object, _take)

    @routes.post("/rollback", openapi_extra=schema.ROLLBACK)
    async def rollback(request: Request) -> Response:
        """Go back to a snapshot. `undo` names a new one, of the learner as it was until now."""
        return await waiting.serve(request, read_object, _restore)

    @routes.post("/candidate", openapi_extra=schema.CANDIDATE)
    async def try_candidate(request: Request) -> Response:
        """Run another learner beside this one. It answers as `GET /candidate` does."""
        return await waiting.serve(request, read_object, _try)

    @routes.post("/candidate/promote", openapi_extra=schema.PROMOTE)
    async def promote(request: Request) -> Response:
        """Let the candidate take over. `undo` names a snapshot of the learner until now."""
        return await waiting.serve(request, read_object, _promote)

    @routes.delete("/candidate")
    async def drop_candidate(request: Request) -> Response:
        """Erase the candidate."""
        return await waiting.serve(request, read_nothing, _drop)


def _accept(served: Served, records: list[Record], _: bool) -> object:
    accepted = served.owner().accept(records)
    return schema.LearnResponse(accepted, len(records) - accepted)


def _correct(action: str, served: Served, given: dict[str, Any]) -> object:
    count = served.owner().correct(Record.correcting(action, given))
    return {} if action == "rename" else schema.CorrectionResponse(count)


def _take(served: Served, given: dict[str, Any]) -> object:
    validated(schema.SnapshotRequest, given, "field")
    return schema.SnapshotResponse(served.owner().snapshot())


def _restore(served: Served, given: dict[str, Any]) -> object:
    name = validated(schema.RollbackRequest, given, "field").snapshot
    return schema.RollbackResponse(name, undo=served.owner().rollback(name))


def _try(served: Served, given: dict[str, Any]) -> object:
    asked, writer = validated(schema.CandidateRequest, given, "field"), served.owner().writer
    trying.begin(writer, asked.backbone, _as_budget(asked.budget), asked.settings)
    return trying.report(writer)


def _as_budget(given: str | dict[str, Any] | None) -> Budget | str | None:
    """A request may name no file of the server's."""
    if isinstance(given, str):
        check_choice("preset", given, preset_names())
    if not isinstance(given, dict):
        return given
    for name in given:
        check_choice("part of a budget", name, ("flops_per_sample", "updates_per_sample", "memory"))
    return Budget(**given)


def _promote(served: Served, given: dict[str, Any]) -> object:
    validated(schema.SnapshotRequest, given, "field")
    return schema.PromotionResponse(served.owner().promote())


def _drop(served: Served) -> object:
    trying.drop(served.owner().writer)
    return {}
