"""Who may ask, and with which parameters."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from streamcl.core.errors import check_choice
from streamcl.live.records import FIELDS

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def token_check(token: str) -> Callable[..., Any]:
    bearer = Depends(HTTPBearer(auto_error=False))

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, bearer]) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "give the bearer token", {"WWW-Authenticate": "Bearer"})

    return check


async def check_origin(request: Request) -> None:
    """With no token, any page open in a browser on this machine could otherwise post records."""
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).hostname not in LOOPBACK_NAMES:
        raise HTTPException(403, "requests from other sites need a server with a token")
    # A site may point a name of its own at this machine, and its page then sends no origin.
    is_browser = request.headers.get("user-agent", "").startswith("Mozilla")
    if is_browser and request.url.hostname not in LOOPBACK_NAMES:
        raise HTTPException(403, "a browser needs a server with a token, unless it asks localhost")


async def check_parameters(request: Request) -> None:
    """A misspelled one would otherwise be passed over."""
    known = [field.name for field in request.scope["route"].dependant.query_params]
    if request.headers.get("content-type", "").lower().startswith("image/"):
        known += FIELDS[1:]
    for name in request.query_params:
        try:
            check_choice("parameter", name, known or ["none"])
        except ValueError as error:
            raise HTTPException(422, str(error)) from error
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"the parameter {name} is given twice")
