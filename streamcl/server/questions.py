"""The routes that ask a learner."""

import math
from functools import partial
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from streamcl.learner.decisions import require_intervals
from streamcl.learner.neighbours import Neighbour
from streamcl.learner.stored import require_inputs
from streamcl.live.answerer import Answerer
from streamcl.live.records import Record
from streamcl.live.wire import PredictRequest, input_as_json
from streamcl.server import schema
from streamcl.server.intake import json_key
from streamcl.server.requests import SLOW_AT_ONCE, RouteLimiter, read_nothing, read_records
from streamcl.server.served import Named, Served

_questions = partial(read_records, PredictRequest)


class _Asked(NamedTuple):
    reject: float | None
    wants_label: float | None
    explain: bool
    coverage: float | None


def add_questions(routes: APIRouter, unnamed: Served, named: Named | None) -> None:
    # A limiter of its own, since a search waits long, and would hold up the others.
    predicting, searching = RouteLimiter(unnamed, named), RouteLimiter(unnamed, named, SLOW_AT_ONCE)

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
        work = partial(_answer, _Asked(reject, wants_label, explain, coverage))
        limiter = searching if explain else predicting
        is_plain = not request.scope["query_string"] and unnamed.answerer.session.answering_path
        return await limiter.serve(
            request, _questions, work, _makes_a_learner, _is_quick if is_plain else None
        )

    @routes.get("/threshold")
    async def threshold(
        request: Request, label: str, precision: float | None = None, recall: float | None = None
    ) -> Response:
        """The probability of `label` that reaches the precision or the recall; or null."""

        def find(served: Served) -> object:
            known = {json_key(one): one for one in served.answerer.session.classes}
            found = served.answerer.threshold(known.get(label, label), precision, recall)
            return {"threshold": found}

        return await predicting.serve(request, read_nothing, find)

    @routes.get("/importances")
    async def importances(request: Request) -> Response:
        """Each field's or word's share in the answers to the newest samples."""
        return await searching.serve(
            request, read_nothing, lambda served: _named(served.answerer.importances())
        )

    @routes.post("/neighbours", openapi_extra=schema.NEIGHBOURS)
    async def neighbours(
        request: Request,
        count: Annotated[int, Query(ge=1, le=1000)] = 5,
        inputs: bool = False,
        shown: bool = False,
    ) -> Response:
        """The most similar stored samples, the nearest first. With `inputs`, each has its `x`.

        With `shown`, `x` is as much as was kept, such as a dict's numbers, or else null.
        """
        work = partial(_find, count, inputs, shown)
        return await searching.serve(request, _questions, work, lambda *_: False)


def _kept(records: list[Record]) -> list[Record]:
    return [record for record in records if record.id is not None]


def _makes_a_learner(records: list[Record], _: bool) -> bool:
    return bool(_kept(records))


def _is_quick(served: Served, records: list[Record], _: bool) -> bool:
    """It waits neither for the disk nor for the writer."""
    return served.answerer.lock.is_free and not _kept(records)


def _answer(asked: _Asked, served: Served, records: list[Record], batch: bool) -> object:
    intake = served.owner() if (kept := _kept(records)) else None
    answers = zip(_answers(served.answerer, records, asked.reject), records, strict=True)
    full = [vars(answer) | _more(served.answerer, record, asked) for answer, record in answers]
    if intake:
        intake.accept(kept)
    return full if batch else full[0]


def _answers(
    answerer: Answerer, records: list[Record], reject: float | None
) -> list[schema.PredictResponse]:
    if not answerer.session.state.engine:  # Any kind of input may yet be the right one.
        return [schema.PredictResponse(answerer.session.state.target.blank(), {}) for _ in records]
    return [
        schema.PredictResponse(value, _named(probabilities))
        for task, group in groupby(records, lambda record: record.task)
        for value, probabilities in answerer.batcher.ask([r.x for r in group], task, reject)
    ]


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


def _find(
    count: int, inputs: bool, shown: bool, served: Served, records: list[Record], batch: bool
) -> object:
    answerer = served.answerer
    if inputs:
        require_inputs(answerer.session.state)
    known = answerer.session.state.engine
    nearest = (answerer.neighbours(record.x, count) if known else [] for record in records)
    found = [[_as_data(one, inputs or shown) for one in some] for some in nearest]
    return found if batch else found[0]


def _as_data(neighbour: Neighbour, with_input: bool) -> dict[str, Any]:
    fields = dict(vars(neighbour))
    x, numbers = fields.pop("x"), fields.pop("numbers")
    return fields | {"x": numbers if x is None else input_as_json(x)} if with_input else fields
