"""A runner's state folder: its lock, checkpoint, journal, snapshots and dead letters."""

import glob
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from streamcl.core.errors import CheckpointError
from streamcl.core.files import remove_scratch
from streamcl.core.state import State
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.live.dead_letters import DeadLetters
from streamcl.live.journal import Journal
from streamcl.live.snapshots import Snapshots

CHECKPOINT, DEAD_LETTERS = "checkpoint.safetensors", "dead-letters.jsonl"
JOURNAL, SNAPSHOTS = "journal.sqlite", "snapshots"
#: Its time is the last at which the checkpoint held all that was learned.
CURRENT = "current"


class StateFolder:
    def __init__(self, path: Path, snapshot_nbytes: int, skip_damaged: bool) -> None:
        self.path, self.dead_letters = path, DeadLetters(path / DEAD_LETTERS)
        path.mkdir(parents=True, exist_ok=True)
        # The system releases it however the process ends.
        self._lock = FileLock(path / "lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise BlockingIOError(f"another runner or server is using {path}") from error
        with ExitStack() as undo:
            undo.callback(self._lock.release)
            for file in (path / CHECKPOINT, self.dead_letters.path, self.dead_letters.older):
                remove_scratch((real := file.resolve()).parent, glob.escape(real.name))
            self.snapshots = Snapshots(path / SNAPSHOTS, snapshot_nbytes)
            self.journal = Journal(path / JOURNAL, skip_damaged)
            undo.callback(self.journal.close)
            if not self.has_checkpoint and self.journal.fact("trimmed") is not None:
                raise CheckpointError(
                    f"{path} has lost its {CHECKPOINT}; restore it, or use a new folder"
                )
            undo.pop_all()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).exists()

    def read(self) -> State | None:
        return read_checkpoint(self.path / CHECKPOINT) if self.has_checkpoint else None

    def write(self, state: State) -> None:
        """Letters go to disk first, since the checkpoint's position is past their records."""
        self.dead_letters.flush()
        write_checkpoint(self.path / CHECKPOINT, state)

    def note_current(self) -> None:
        with suppress(OSError):  # Only replicas read it.
            (self.path / CURRENT).touch()

    def release(self) -> None:
        self.journal.close()
        self._lock.release()
