"""Starting and stopping the server."""

import ipaddress
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn

from streamcl.core.errors import InvalidValueError
from streamcl.core.interrupts import STOP_SIGNALS, handling
from streamcl.live.source import log
from streamcl.live.tenants import MAX_LEARNERS, MAX_OPEN
from streamcl.server.app import make_app
from streamcl.server.intake import Intake
from streamcl.server.opening import opened, tenants_of
from streamcl.server.replica import Replica
from streamcl.server.served import Followed, Named, Owned, Served

SHUTDOWN_SECONDS = 10


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None
    max_classes: int
    skip_damaged: bool = False
    max_open: int = MAX_OPEN
    max_learners: int = MAX_LEARNERS


def serve(
    state: Path, access: Access, given: dict[str, Any], device: str, running: dict[str, Any]
) -> None:
    """`given` holds the `RunConfig` fields that the user typed, and `running` the runner's."""
    with (
        _listen(access) as listener,
        opened(state, given, device, access.max_classes, running, access.skip_damaged) as parts,
    ):
        runner, intake = parts
        tenants = tenants_of(intake, device, running, access.max_open, access.max_learners)

        def close() -> None:
            with closing(runner):
                tenants.close()

        with closing(tenants):
            _answer(listener, access, intake, Owned(tenants), intake.writer.ended.wait, close)
        log.info("Saved %d samples in %s", runner.status()["samples"], state)


def follow(folder: Path, access: Access, device: str, name: str) -> None:
    with _listen(access) as listener:
        (replica := Replica(folder, device, name)).thread.start()

        def close() -> None:
            replica.stopped.set()
            replica.thread.join()

        named = Followed(folder, device, access.max_open)
        _answer(listener, access, replica, named, replica.thread.join, close)


def _answer(
    listener: socket.socket,
    access: Access,
    served: Intake | Replica,
    named: Named,
    wait_for_end: Callable[[], object],
    close: Callable[[], None],
) -> None:
    """Until a signal comes, or the unnamed learner's work ends and there is no other."""
    app = make_app(served, access.token, named)
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS, ws="none"
        )
    )

    def stop(*_: object) -> None:
        server.should_exit = True

    def stop_with_the_thread() -> None:
        wait_for_end()
        if not named.totals()["learners"]:
            stop()

    threading.Thread(target=stop_with_the_thread, daemon=True).start()
    host = f"[{access.host}]" if ":" in access.host else access.host
    with handling(STOP_SIGNALS, stop):
        learned, port = Served.of(served).answerer.session.samples, listener.getsockname()[1]
        log.info("Serving on http://%s:%d, with %d samples learned", host, port, learned)
        server.run([listener])
        close()


def _listen(access: Access) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(access.host, access.port, type=socket.SOCK_STREAM)[
            0
        ]
        if not (access.token or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidValueError(
                f"{access.host} is not a loopback address, so it needs a bearer token: "
                "set STREAMCL_TOKEN, or give --token"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {access.host} port {access.port}: {error}") from error
    # asyncio leaves Nagle's algorithm on for a socket made this way: 40 ms more for each answer.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
