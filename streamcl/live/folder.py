"""A runner's state folder: its lock, its checkpoint and its dead letters."""

from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from streamcl.core.state import State
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.live.dead_letters import DeadLetters

CHECKPOINT, DEAD_LETTERS = "checkpoint.safetensors", "dead-letters.jsonl"
_SCRATCH = (f".{CHECKPOINT}.*.tmp", ".dead-letters.*.tmp", ".tmp??????")


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.dead_letters = path, DeadLetters(path / DEAD_LETTERS)
        path.mkdir(parents=True, exist_ok=True)
        # The system releases it however the process ends.
        self._lock = FileLock(path / "lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise BlockingIOError(f"another runner or server is using {path}") from error
        # A kill during a save leaves these. safetensors writes by way of one of its own.
        for scratch in chain(*map(path.glob, _SCRATCH)):
            scratch.unlink()

    def read(self) -> State | None:
        path = self.path / CHECKPOINT
        return read_checkpoint(path) if path.exists() else None

    def write(self, state: State) -> None:
        """Letters go to disk first, since the checkpoint's position is past their records."""
        self.dead_letters.flush()
        write_checkpoint(self.path / CHECKPOINT, state)

    def release(self) -> None:
        self._lock.release()
