"""The HTTP application. Every route of a learner is also one under /learners/NAME."""

from importlib.resources import files

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from streamcl.core.version import VERSION
from streamcl.live.homes import NoLearnerError
from streamcl.server.access import check_origin, check_parameters, token_check
from streamcl.server.changes import add_changes
from streamcl.server.intake import Intake
from streamcl.server.questions import add_questions
from streamcl.server.replica import Replica
from streamcl.server.reports import add_reports
from streamcl.server.requests import as_json, refusal
from streamcl.server.served import Named, NameInPath, Served

#: The page may run its own script, and ask its own server. It may do nothing else.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
_ABOUT = "Each route of the unnamed learner is also one of a named learner, under `/learners/NAME`."


def make_app(own: Intake | Replica, token: str | None, named: Named | None = None) -> FastAPI:
    app = FastAPI(title="streamcl", version=VERSION, description=_ABOUT, redoc_url=None)
    app.add_middleware(NameInPath)
    checks = token_check(token) if token else check_origin, check_parameters
    routes, unnamed = APIRouter(dependencies=list(map(Depends, checks))), Served.of(own)
    for add in (add_questions, add_changes, add_reports):
        add(routes, unnamed, named)

    @routes.get("/learners")
    def learners() -> Response:
        """Each named learner's `name` and `samples`, and whether it is `open`."""
        return as_json(named.listed() if named else [])

    @routes.delete("/learners/NAME")
    async def delete(request: Request) -> Response:
        """Erase all that a named learner has stored."""
        try:
            if not named:
                raise NoLearnerError(request.scope["learner"])
            await run_in_threadpool(named.delete, request.scope["learner"])
        except Exception as error:
            return refusal(error)[0]
        return as_json({})

    @app.get("/healthz")
    async def healthz() -> Response:
        """200 while learning goes on, or a replica follows. It needs no token."""
        stopped = own.writer.inbox.closed if isinstance(own, Intake) else not own.thread.is_alive()
        if stopped and named and named.totals()["learners"]:
            return as_json({"status": "the unnamed learner has stopped"})
        return as_json({"status": "stopped" if stopped else "ok"}, 503 if stopped else 200)

    def add_file(route: str, name: str, kind: str) -> None:
        text = (files(__package__) / name).read_bytes()
        headers = {"Content-Security-Policy": _POLICY}
        app.get(route, include_in_schema=False)(lambda: Response(text, 200, headers, kind))

    # They hold no data, so they need no token. The page asks for one.
    add_file("/", "page.html", "text/html")
    for script in ("page.js", "parts.js", "samples.js"):
        add_file(f"/{script}", script, "text/javascript")
    app.include_router(routes)
    return app
