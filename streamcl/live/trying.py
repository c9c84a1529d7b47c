"""Starting, promoting and dropping a writer's candidate. Each is one write of the checkpoint."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from streamcl.budget.spec import BudgetLike
from streamcl.learner.refit import Refit
from streamcl.live.candidate import Candidate, NoCandidateError
from streamcl.live.classes import ClassBook
from streamcl.live.writer import Writer

#: Stored samples go before new records for this long, unless the queue is half full.
HEAD_START_SECONDS = 20


def begin(
    writer: Writer, backbone: Any, budget: BudgetLike, settings: Mapping[str, Any] | None
) -> None:
    state = writer.command(lambda: writer.session.state)  # The first sample may still be queued.
    writer.command(partial(_begin, writer, Candidate.refit_for(state, backbone, budget, settings)))


def report(writer: Writer) -> dict[str, Any]:
    return _require(writer).report()


def drop(writer: Writer) -> None:
    _require(writer)
    writer.command(partial(_keep, writer, None))


def wait_for_stored(writer: Writer) -> None:
    while _require(writer).is_behind and not writer.ended.wait(0.05):
        pass


def promote(writer: Writer) -> str | None:
    """For the writer's thread. Returns the snapshot to go back to."""
    candidate, before = _require(writer), None
    while candidate.is_behind:
        candidate.catch_up(writer.session.state)
    candidate.require_ready()
    book = ClassBook(state := candidate.session.state, writer.book.state_dict())
    book.lineages.lose_marks()
    book.recent.clear()
    if writer.keeper:
        before = writer.keeper.promote(state, book)
    else:
        with writer.lock:
            writer.go_over_to(state, book)
            writer.progress.candidate = None
    writer.stats.history.mark("promotion", before or "")
    return before


def _begin(writer: Writer, refit: Refit) -> None:
    candidate, inbox = Candidate.beside(writer.session, refit), writer.inbox
    end = time.monotonic() + HEAD_START_SECONDS
    while candidate.is_behind and time.monotonic() < end and 2 * len(inbox) <= inbox.capacity + 1:
        candidate.catch_up(writer.session.state)
    _keep(writer, candidate)
    writer.stats.history.mark("candidate")


def _keep(writer: Writer, candidate: Candidate | None) -> None:
    before, writer.progress.candidate = writer.progress.candidate, candidate
    try:
        if writer.keeper:
            writer.keeper.save(even_if_unchanged=True)
    except OSError:
        writer.progress.candidate = before
        raise


def _require(writer: Writer) -> Candidate:
    if not (candidate := writer.progress.candidate):
        raise NoCandidateError
    return candidate
