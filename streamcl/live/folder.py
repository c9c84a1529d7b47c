"""A runner's state folder: its lock, checkpoint, journal, snapshots and dead letters."""

import glob
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from streamcl.core.errors import CheckpointError
from streamcl.core.files import remove_scratch
from streamcl.core.state import State
from streamcl.learner.checkpoint import write_checkpoint
from streamcl.learner.shared_files import FOLDER, read_whole
from streamcl.live.dead_letters import DeadLetters
from streamcl.live.journal import Journal
from streamcl.live.snapshots import Snapshots

CHECKPOINT, DEAD_LETTERS = "checkpoint.safetensors", "dead-letters.jsonl"
JOURNAL, SNAPSHOTS = "journal.sqlite", "snapshots"
#: Its time is the last at which the checkpoint held all that was learned. It counts the samples.
CURRENT, LOCK = "current", "lock"
#: A replica holds the lock for an instant, to see whether the owner does.
LOCK_SECONDS = 0.1


class StateFolder:
    def __init__(
        self, path: Path, snapshot_nbytes: int, skip_damaged: bool, home: Path | None = None
    ) -> None:
        """A pool's folder is the `home` of all its learners' encoders."""
        self.encoders = (home or path) / FOLDER
        self.path, self.dead_letters = path, DeadLetters(path / DEAD_LETTERS)
        self._lock = locked(path)
        with ExitStack() as undo:
            undo.callback(self._lock.release)
            for file in (path / CHECKPOINT, self.dead_letters.path, self.dead_letters.older):
                remove_scratch((real := file.resolve()).parent, glob.escape(real.name))
            self.snapshots = Snapshots(path / SNAPSHOTS, snapshot_nbytes, self.encoders)
            if not home:
                remove_scratch(self.encoders, "*")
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
        return read_whole(self.path / CHECKPOINT) if self.has_checkpoint else None

    def write(self, state: State) -> None:
        """Letters go to disk first, since the checkpoint's position is past their records."""
        self.dead_letters.flush()
        write_checkpoint(self.path / CHECKPOINT, state)

    def note_current(self, samples: int) -> None:
        with suppress(OSError):  # Only replicas and lists of learners read it.
            (path := self.path / CURRENT).touch()
            with path.open("r+b") as file:
                file.write(b"%20d\n" % samples)

    def release(self) -> None:
        self.journal.close()
        self._lock.release()


def locked(folder: Path) -> BaseFileLock:
    """The system releases it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=LOCK_SECONDS, thread_local=False)
    try:
        lock.acquire(poll_interval=LOCK_SECONDS / 10)
    except Timeout as error:
        raise BlockingIOError(f"another runner or server is using {folder}") from error
    return lock


def has_owner(folder: Path) -> bool | None:
    """None where that cannot be told. It writes nothing."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    return False


def samples_in(folder: Path) -> int:
    """As of its checkpoint."""
    with suppress(OSError, ValueError):
        return int((folder / CURRENT).read_bytes())
    return 0
