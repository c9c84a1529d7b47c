"""Starting and stopping the server."""

import ipaddress
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from streamcl.core.errors import InvalidValueError, UnusedSettingError
from streamcl.core.interrupts import STOP_SIGNALS, handling
from streamcl.experiment.config import RunConfig, check_unchanged
from streamcl.experiment.configured import learner_for
from streamcl.learner.choice import served_side
from streamcl.learner.factory import create
from streamcl.learner.migrations import migrate_options
from streamcl.learner.public import Learner, session_of
from streamcl.learner.state import LearnerState
from streamcl.live.journal import Journal
from streamcl.live.runner import Runner, writer_of
from streamcl.live.source import log
from streamcl.live.writer import Writer
from streamcl.samples.registry import kind_of
from streamcl.server.app import make_app
from streamcl.server.intake import Intake
from streamcl.server.replica import Replica

SHUTDOWN_SECONDS = 10
#: From the options and the kind of data, to a learner.
Maker = Callable[[RunConfig, str], Learner]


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
    with (
        _listen(access) as listener,
        opened(state, given, device, access.max_classes, running, access.skip_damaged) as parts,
    ):
        runner, intake = parts
        _answer(listener, access, intake, intake.writer, runner.close)
        log.info("Saved %d samples in %s", runner.status()["samples"], state)


def follow(folder: Path, access: Access, device: str, name: str) -> None:
    with _listen(access) as listener:
        (replica := Replica(folder, device, name)).thread.start()

        def close() -> None:
            replica.stopped.set()
            replica.thread.join()

        _answer(listener, access, replica, replica, close)


def _answer(
    listener: socket.socket,
    access: Access,
    served: Intake | Replica,
    answerer: Writer | Replica,
    close: Callable[[], None],
) -> None:
    """Until a signal comes, or the answerer's thread ends."""
    app = make_app(served, access.token)
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS, ws="none"
        )
    )

    def stop(*_: object) -> None:
        server.should_exit = True

    def stop_with_the_thread() -> None:
        answerer.thread.join()
        stop()

    threading.Thread(target=stop_with_the_thread, daemon=True).start()
    host = f"[{access.host}]" if ":" in access.host else access.host
    with handling(STOP_SIGNALS, stop):
        learned, port = answerer.status()["samples"], listener.getsockname()[1]
        log.info("Serving on http://%s:%d, with %d samples learned", host, port, learned)
        server.run([listener])
        close()


class ServedRunner(Runner):
    def _replay(self, journal: Journal | None) -> None:
        """The intake does, once the folder's options have been read."""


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
        runner = ServedRunner(create(device=device), state, skip_damaged=skip_damaged, **running)
    with closing(runner):
        writer = writer_of(runner)
        assert writer.keeper
        journal = writer.keeper.folder.journal
        has_records = runner.status()["samples"] or not journal.is_empty()
        config, session = _config(journal, given, has_records, device), writer.session
        if not has_records:  # Records that lack this mark were learned from scratch, if small.
            journal.set_fact("picks_for_small_images", True)
        session.choose = partial(
            _first_learner if given and not has_records else _stored_learner,
            config,
            partial(
                learner_for,
                device=device,
                small_from_scratch=not journal.fact("picks_for_small_images"),
            ),
        )
        if config.horizon and session.state.engine and session.state.config.takes_a_horizon:
            with writer.lock:
                session.set_horizon(config.horizon)
        stand_in = {} if config.text_fields else config.defaults.stand_in
        if stand_in is not None and not session.state.engine:
            session.state = session.choose(stand_in)
            session.share(writer.lock)
        if writer.defaults:
            writer.defaults.check(session.state)
        yield runner, Intake(writer, max_classes)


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


def _config(journal: Journal, given: dict[str, Any], has_records: bool, device: str) -> RunConfig:
    """The options are kept, so that a restart with none replays into the same learner."""
    before = migrate_options(journal.fact("options") or {})
    if has_records:
        # How late labels come is the caller's affair, and may change.
        before |= {"horizon": given["horizon"]} if "horizon" in given else {}
        check_unchanged(RunConfig(**before), given, f"the learner in {journal.path.parent}")
        if "horizon" in given:
            journal.set_fact("options", before)
        return RunConfig(**before)
    if not given:
        return RunConfig(**before)
    config = RunConfig(**given)
    # A wrong option is refused now, and not at the first request.
    if_features = (
        config.max_features or config.text_fields or "standardise" in config.method_settings
    )
    learner_for(
        config, "texts" if config.max_tokens else "features" if if_features else "images", device
    )
    journal.set_fact("options", given)
    return config


def _first_learner(config: RunConfig, make: Maker, x: object) -> LearnerState:
    config = replace(config, image_size=config.image_size or served_side(x))
    return session_of(make(config, kind_of(x).name)).state


def _stored_learner(config: RunConfig, make: Maker, x: object) -> LearnerState:
    """A folder's own options always open, so a setting with no effect is passed over."""
    try:
        return replace(_first_learner(config, make, x), given=())
    except UnusedSettingError as error:
        _, unused = error.args
        kept = {name: v for name, v in config.method_settings.items() if name not in unused}
        arguments: dict[str, Any] = dict.fromkeys(unused.keys() & vars(config).keys())
        return _stored_learner(replace(config, method_settings=kept, **arguments), make, x)
