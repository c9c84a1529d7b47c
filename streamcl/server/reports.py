"""The routes that tell how a learner is doing."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from streamcl.live import trying
from streamcl.live.candidate import NoCandidateError
from streamcl.live.metrics import registry_of
from streamcl.server.requests import RouteLimiter, read_nothing
from streamcl.server.served import Named, Served

SHOWN_LETTERS = 20


def add_reports(routes: APIRouter, unnamed: Served, named: Named | None) -> None:
    limiter = RouteLimiter(unnamed, named)

    def metrics(served: Served) -> Response:
        """In Prometheus's text format. The unnamed learner's also count the named ones."""
        totals = named.totals() if named and served is unnamed else {}
        text = generate_latest(registry_of([served.answerer], totals))
        return Response(text, media_type="text/plain; version=0.0.4")

    def add(report: Callable[[Served], object]) -> None:
        @routes.get(f"/{report.__name__}", name=report.__name__, description=report.__doc__)
        async def route(request: Request) -> Response:
            return await limiter.serve(request, read_nothing, report)

    for report in (status, classes, snapshots, history, candidate, metrics):
        add(report)


def status(served: Served) -> object:
    """`samples` is the number learned, and `queued` the number still to be."""
    return served.answerer.status()


def classes(served: Served) -> object:
    """Each label's counts, recent precision and recall, and commonest confusion."""
    return served.answerer.classes()


def snapshots(served: Served) -> object:
    """The oldest first. A replica has none."""
    return served.intake.keeper.folder.snapshots.listed() if served.intake else []


def history(served: Served) -> object:
    """The scores and events since it was opened, the newest dead letters, and an example."""
    answerer, intake = served
    return answerer.stats.history.as_data() | {
        "target": answerer.session.state.config.target,
        "dead_letters": intake.keeper.folder.dead_letters.newest(SHOWN_LETTERS) if intake else [],
        "example": answerer.example(),
    }


def candidate(served: Served) -> object:
    """The `samples` compared; and its accuracy less the live one's, from `low` to `high`."""
    if not served.intake:
        raise NoCandidateError
    return trying.report(served.intake.writer)
