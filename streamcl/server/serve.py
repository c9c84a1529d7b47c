"""Starting and stopping the server."""

import ipaddress
import logging
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

from streamcl.core.errors import InvalidValueError
from streamcl.core.interrupts import STOP_SIGNALS, handling
from streamcl.experiment.config import RunConfig, check_unchanged
from streamcl.experiment.configured import learner_for
from streamcl.learner.built import Built
from streamcl.learner.factory import create
from streamcl.learner.public import session_of
from streamcl.live.runner import Runner
from streamcl.live.writer import log
from streamcl.samples.registry import kind_of
from streamcl.server.app import make_app
from streamcl.server.intake import Intake
from streamcl.server.journal import Journal

JOURNAL = "journal.sqlite"
#: With no image size given, a first image with a longer side than the first gets the second.
PHOTO_SIDE, PHOTO_INPUT = 256, 224
SHUTDOWN_SECONDS = 10


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None
    max_classes: int
    skip_damaged: bool = False


def serve(
    state: Path, access: Access, given: dict[str, Any], device: str, running: dict[str, Any]
) -> None:
    """`given` holds the `RunConfig` fields that the user typed, and `running` the runner's."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with (
        _listen(access) as listener,
        opened(state, given, device, access.max_classes, running, access.skip_damaged) as parts,
    ):
        runner, intake = parts
        app = make_app(runner, intake, access.token)
        server = uvicorn.Server(
            uvicorn.Config(
                app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS, ws="none"
            )
        )

        def stop(*_: object) -> None:
            server.should_exit = True

        def stop_with_the_writer() -> None:
            runner._writer.join()
            stop()

        threading.Thread(target=stop_with_the_writer, daemon=True).start()
        host = f"[{access.host}]" if ":" in access.host else access.host
        with handling(STOP_SIGNALS, stop):
            learned, port = runner.status()["samples"], listener.getsockname()[1]
            log.info("Serving on http://%s:%d, with %d samples learned", host, port, learned)
            server.run([listener])
            runner.close()
        log.info("Saved %d samples in %s", runner.status()["samples"], state)


@contextmanager
def opened(
    state: Path,
    given: dict[str, Any],
    device: str,
    max_classes: int,
    running: dict[str, Any],
    skip_damaged: bool = False,
) -> Iterator[tuple[Runner, Intake]]:
    """A state folder, with its journal replayed."""
    with warnings.catch_warnings():
        # This learner only stands in, until a checkpoint or the first input replaces it.
        warnings.filterwarnings("ignore", "the learner in")
        runner = Runner(create(device=device), state, **running)
    # The runner closes first, since its last checkpoint trims the journal.
    with ExitStack() as afterwards, closing(runner):
        journal = afterwards.enter_context(closing(Journal(state / JOURNAL, skip_damaged)))
        config, session = _config(journal, given, runner, device), runner._writer.session
        session.choose = partial(_first_learner, config, device)
        if config.target != "class" and not session.built.engine:
            # A writer answers before it learns, and any target may come before its input.
            session.built = session.choose("" if config.target == "text" else [0])
            session.share(runner._writer.turn)
        yield runner, Intake(runner, journal, max_classes)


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


def _config(journal: Journal, given: dict[str, Any], runner: Runner, device: str) -> RunConfig:
    """The options are kept, so that a restart with none replays into the same learner."""
    before = journal.fact("options")
    if runner.status()["samples"] or not journal.is_empty():
        check_unchanged(RunConfig(**before or {}), given, f"the learner in {journal.path.parent}")
        return RunConfig(**before or {})
    options = given or before or {}
    config = RunConfig(**options)
    # A wrong option is refused now, and not at the first request.
    learner_for(config, "texts" if config.max_tokens else "images", device)
    journal.set_fact("options", options)
    return config


def _first_learner(config: RunConfig, device: str, x: object) -> Built:
    if isinstance(x, np.ndarray) and x.ndim == 3 and max(x.shape) > PHOTO_SIDE:
        config = replace(config, image_size=config.image_size or PHOTO_INPUT)
    return session_of(learner_for(config, kind_of(x).name, device)).built
