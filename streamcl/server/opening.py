"""Opening a server's state folder, and those of its named learners."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from streamcl.core.errors import UnusedSettingError
from streamcl.experiment.config import RunConfig, check_unchanged
from streamcl.experiment.configured import learner_for
from streamcl.learner.choice import served_side
from streamcl.learner.factory import create, for_a_pool
from streamcl.learner.migrations import migrate_options
from streamcl.learner.public import Learner, session_of
from streamcl.learner.state import LearnerState
from streamcl.live.journal import Journal
from streamcl.live.runner import Lodging, Runner, lodged, writer_of
from streamcl.live.tenants import Tenants
from streamcl.samples.registry import kind_of
from streamcl.server.intake import Intake

#: From the options and the kind of data, to a learner.
Maker = Callable[[RunConfig, str], Learner]


class ServedRunner(Runner):
    intake: Intake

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
        yield runner, _intake(runner, given, device, max_classes, is_named=False)


def tenants_of(
    unnamed: Intake, device: str, running: dict[str, Any], max_open: int, max_learners: int
) -> Tenants[ServedRunner]:
    """A new one takes the unnamed learner's options, and then keeps them."""
    given = migrate_options(unnamed.journal.fact("options") or {})
    running = running | {"skip_damaged": unnamed.journal.skips_damaged}

    def opener(name: str, path: Path, lodging: Lodging) -> ServedRunner:
        runner = lodged(
            ServedRunner, lodging, create(device=device), path, **running | {"name": name}
        )
        with ExitStack() as undo:
            undo.callback(runner.close)
            runner.intake = _intake(runner, given, device, unnamed.max_classes, is_named=True)
            undo.pop_all()
        return runner

    return Tenants(unnamed.keeper.folder.path, opener, max_open, max_learners)


def _intake(
    runner: Runner, given: dict[str, Any], device: str, max_classes: int, is_named: bool
) -> Intake:
    writer = writer_of(runner)
    assert writer.keeper
    journal, session = writer.keeper.folder.journal, writer.session
    has_records = bool(session.samples) or not journal.is_empty()
    given = {} if is_named and has_records else given
    config = _config(journal, given, has_records, None if is_named else device)
    if not has_records:  # Records that lack this mark were learned from scratch, if small.
        journal.set_fact("picks_for_small_images", True)
    from_scratch = not journal.fact("picks_for_small_images")
    make = partial(learner_for, device=device, small_from_scratch=from_scratch)
    first = partial(_first_learner if given and not has_records else _stored_learner, config, make)
    session.choose = (lambda x: for_a_pool(first(x))) if is_named else first
    if config.horizon and session.state.engine and session.state.config.takes_a_horizon:
        with writer.lock:
            session.set_horizon(config.horizon)
    stand_in = {} if config.text_fields else config.defaults.stand_in
    if stand_in is not None and not session.state.engine:
        session.state = session.choose(stand_in)
        session.share(writer.lock)
    if writer.defaults:
        writer.defaults.check(session.state)
    return Intake(writer, max_classes)


def _config(
    journal: Journal, given: dict[str, Any], has_records: bool, device: str | None
) -> RunConfig:
    """The options are kept, so that a restart with none replays into the same learner.

    With a `device`, they are tried.
    """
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
    if device:
        kind = "texts" if config.max_tokens else "features" if if_features else "images"
        learner_for(config, kind, device)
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
