"""A runner's state folder: its lock, its checkpoint and its dead letters."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from streamcl.core.state import State
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.live.records import Record
from streamcl.live.wire import to_json

CHECKPOINT, DEAD_LETTERS = "checkpoint.safetensors", "dead-letters.jsonl"
LETTER_FORMAT_VERSION = 1


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        # The system releases it however the process ends.
        self._lock = FileLock(path / "lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise BlockingIOError(f"another runner or server is using {path}") from error
        for scratch in path.glob(f".{CHECKPOINT}.*.tmp"):  # left by a kill during a save
            scratch.unlink()

    def read(self) -> State | None:
        path = self.path / CHECKPOINT
        return read_checkpoint(path) if path.exists() else None

    def write(self, state: State) -> None:
        """Letters go to disk first, since the checkpoint's position is past their records."""
        if (letters := self.path / DEAD_LETTERS).exists():
            with letters.open("ab") as file:
                os.fsync(file.fileno())
        write_checkpoint(self.path / CHECKPOINT, state)

    def add_letter(self, record: Record, cause: str) -> None:
        letter = {
            "format_version": LETTER_FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "cause": cause,
            "position": record.position,
            **({"unread": record.x} if record.refusal else {"record": to_json(record)}),
        }
        # Opened each time, so that the file can be rotated.
        with (self.path / DEAD_LETTERS).open("a") as file:
            file.write(json.dumps(letter) + "\n")

    def release(self) -> None:
        self._lock.release()
