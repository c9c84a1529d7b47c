"""A runner's state folder: its lock, checkpoint, journal, snapshots and dead letters."""

from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from streamcl.core.state import State
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.live.dead_letters import DeadLetters
from streamcl.live.journal import Journal
from streamcl.live.snapshots import Snapshots

CHECKPOINT, DEAD_LETTERS = "checkpoint.safetensors", "dead-letters.jsonl"
JOURNAL, SNAPSHOTS = "journal.sqlite", "snapshots"
#: Its time is the last at which the checkpoint held all that was learned.
CURRENT = "current"
_SCRATCH = (f".{CHECKPOINT}.*.tmp", ".dead-letters.*.tmp", ".tmp??????")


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
            # A kill during a save leaves these. safetensors writes by way of one of its own.
            for scratch in chain(*map(path.glob, _SCRATCH)):
                scratch.unlink()
            self.snapshots = Snapshots(path / SNAPSHOTS, snapshot_nbytes)
            self.journal = Journal(path / JOURNAL, skip_damaged)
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
