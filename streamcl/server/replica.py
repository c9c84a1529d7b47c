"""A read-only copy of a runner's learner, which follows the checkpoints in its state folder."""

import threading
import time
from pathlib import Path
from typing import Any

from streamcl.core.errors import InvalidValueError, StreamclError
from streamcl.learner.factory import create
from streamcl.learner.shared_files import read_whole
from streamcl.learner.state import restore
from streamcl.live.answerer import Answerer
from streamcl.live.classes import ClassBook
from streamcl.live.folder import CHECKPOINT, CURRENT, JOURNAL, has_owner
from streamcl.live.homes import CARD, LEARNERS, UNCLOSED
from streamcl.live.source import log

POLL_SECONDS = 0.25


class Replica(Answerer):
    """It writes nothing. A checkpoint is replaced whole, and its checksum is tested."""

    def __init__(self, folder: Path, device: str, name: str, root: Path | None = None) -> None:
        """For a named learner, `root` is its pool's folder."""
        if not any((folder / file).exists() for file in (CHECKPOINT, JOURNAL, LEARNERS, CARD)):
            raise InvalidValueError(
                f"{folder} is no state folder; start the server that owns it first"
            )
        super().__init__(create(device=device), name)
        self.folder, self.stopped = folder, threading.Event()
        self.thread = threading.Thread(target=self._follow, name="streamcl-replica", daemon=True)
        #: Why the newest checkpoint is not the one that answers.
        self.problem: str | None = None
        #: The file that answers, the last that was refused, and when the first was last current.
        self._loaded: object = None
        self._refused: object = None
        self._current_at, self.polled_at = time.time(), time.monotonic()
        self._root, self._card = root or folder, _identity(folder / CARD)
        self.refresh()

    @property
    def is_replaced(self) -> bool:
        """Whether its learner was deleted, and another may have taken the name."""
        return _identity(self.folder / CARD) != self._card

    def refresh(self) -> None:
        # Read first, so that it cannot vouch for a checkpoint that is newer than the one found.
        vouched = _identity(self.folder / CURRENT)
        if (found := _identity(self.folder / CHECKPOINT)) != self._loaded:
            if found and found == self._refused:
                return
            saved = read_whole(self.folder / CHECKPOINT) if found else None
            if not (saved and "learner" in saved):
                raise InvalidValueError(f"{self.folder} holds no learner's checkpoint any more")
            state = restore(saved["learner"], self.session.state.named_device)
            book = ClassBook(state, saved.get("live", {}).get("classes"))
            with self.steady, self.lock:
                self.take_over(state, book)
            self._loaded, self.problem = found, None
        self._current_at = max(
            (one[0] / 1e9 for one in (vouched, found) if one), default=self._current_at
        )

    def status(self) -> dict[str, Any]:
        is_at_rest = self._card and not ((self.folder / UNCLOSED).exists() or self.problem)
        return super().status() | {
            "replica": True,
            "staleness": 0 if is_at_rest else max(0, time.time() - self._current_at),
            "problem": self.problem,
            "owner_running": has_owner(self._root),
        }

    def poll(self) -> None:
        found, self.polled_at = None, time.monotonic()
        try:
            found = _identity(self.folder / CHECKPOINT)
            self.refresh()
        except Exception as error:  # No failed load may end the thread, and with it the server.
            if str(error) != self.problem:
                log.error("the last checkpoint still answers: %s", error)
            self.problem = str(error)
            self._refused = found if isinstance(error, StreamclError) else None

    def _follow(self) -> None:
        while not self.stopped.wait(POLL_SECONDS):
            self.poll()


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_mtime_ns, found.st_ino, found.st_size
