"""What the writer does to its state folder: checkpoints, erasures, snapshots and rollbacks.

A checkpoint lets the journal drop its records. So everything that was forgotten is first erased
from the snapshots and the dead letters; until then, a restart would come to erase it again.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from streamcl.core.errors import InvalidValueError
from streamcl.core.state import State
from streamcl.learner.corrections import Correction
from streamcl.learner.shared_files import store_apart
from streamcl.learner.state import LearnerState
from streamcl.live.answerer import Answerer
from streamcl.live.candidate import Candidate
from streamcl.live.classes import ClassBook
from streamcl.live.folder import StateFolder
from streamcl.live.journal import SOURCE
from streamcl.live.pending import Pending
from streamcl.live.snapshots import BEFORE_PROMOTION, BEFORE_ROLLBACK, SCHEDULED, Erasure, Snapshot
from streamcl.live.source import Positions, log
from streamcl.live.timing import TimeBank

#: Forgetting brings the checkpoint forward, for up to this share of the time and so long at once.
ERASING_SHARE, ERASING_SECONDS = 0.2, 2


@dataclass
class Progress:
    """What a checkpoint holds beside the learner and its classes. A rollback ends the candidate."""

    pending: Pending
    records: int = 0
    positions: dict[str, int | str] = field(default_factory=dict)
    candidate: Candidate | None = None


class Keeper:
    """Its caller holds the lock `steady`. Predictions go on meanwhile."""

    def __init__(
        self,
        owner: Answerer,
        progress: Progress,
        folder: StateFolder,
        checkpoint_seconds: float,
        snapshot_seconds: float | None,
    ) -> None:
        self.owner, self.progress, self.folder = owner, progress, folder
        self.checkpoint_seconds, self.snapshot_seconds = checkpoint_seconds, snapshot_seconds
        #: Told the positions of each checkpoint, once it is durable.
        self.commit: Callable[[Positions], None] = lambda positions: None
        #: That of the default labels, which a restart goes on from.
        self.clock: Callable[[], float] | None = None
        self.due = time.monotonic() + checkpoint_seconds
        self._saved_records, self._snapshot_records = 0, -1
        # By the wall clock, so that frequent restarts cannot put it off for ever.
        times = [datetime.fromisoformat(one["time"]) for one in folder.snapshots.listed()]
        self._snapshot_at = times[-1].timestamp() if times else time.time()
        self._unerased: list[tuple[Correction, Erasure, int]] = []
        self._erasing, self._erased_at = TimeBank(ERASING_SECONDS), -float("inf")

    def load_state_dict(self, live: State) -> None:
        self.progress.records = self._saved_records = live["records"]
        self.progress.positions = dict(live["positions"])
        self.progress.pending.load_state_dict(live["pending"])
        self.folder.journal.undone = live["undone"]

    def seconds_until_due(self) -> float:
        seconds = self.due - time.monotonic()
        if self.snapshot_seconds and self.progress.records not in (0, self._snapshot_records):
            return min(seconds, self._snapshot_at + self.snapshot_seconds - time.time())
        return seconds

    def do_what_is_due(self) -> None:
        """After a failure the last checkpoint stands, and so does its position."""
        try:
            if time.monotonic() >= self.due:
                self.save()
            if self.seconds_until_due() <= 0 < self.due - time.monotonic():
                self._snapshot_at = time.time()
                self.snapshot(SCHEDULED)
        except (OSError, InvalidValueError) as error:
            log.error("a checkpoint or a snapshot failed, and will be tried again: %s", error)
            self.owner.stats.checkpoint_failures += 1

    def note_forgotten(self, correction: Correction, erasure: Erasure) -> None:
        now = time.monotonic()
        self._unerased.append((correction, erasure, self._position))
        self._erasing.add(ERASING_SHARE * (now - self._erased_at))
        self._erased_at, self.due = now, min(self.due, now - self._erasing.seconds / ERASING_SHARE)

    def save(self, even_if_unchanged: bool = False) -> None:
        started, erases = time.monotonic(), bool(self._unerased)
        try:
            if self.clock and len(self.progress.pending):
                self.folder.journal.set_fact("clock", self.clock())
            if erases:
                for correction, one, position in self._unerased:
                    self.folder.dead_letters.erase(correction)
                    self.folder.journal.note_forgotten(one.keys, one.label, position)
                self.folder.snapshots.erase(
                    [one for _, one, _ in self._unerased], self.owner.session.state
                )
                self._unerased.clear()
            if even_if_unchanged or self.progress.records != self._saved_records:
                owner, undone = self.owner, self.folder.journal.undone
                self._write(owner.session.state, owner.book, undone, self.progress.candidate)
            elif self.folder.journal.is_held:
                self.folder.journal.empty_log()
        finally:
            self.due = time.monotonic() + self.checkpoint_seconds
            self._erasing.add(erases * (started - time.monotonic()))
        self.owner.stats.saved_at = time.monotonic()
        self.folder.note_current(self.owner.session.samples)

    def snapshot(self, reason: str) -> str:
        self.folder.snapshots.trim(name := self._take(reason))
        self.owner.stats.history.mark("snapshot", name)
        return name

    def rollback(self, name: str) -> str:
        """Writing the checkpoint is the one step that makes it so. Returns the way back."""
        owner, snapshots = self.owner, self.folder.snapshots
        self.save()
        earlier, before = snapshots.read(name, owner.session.state), self._take(BEFORE_ROLLBACK)
        undone = [*earlier.undone, [earlier.position + 1, self._position]]
        try:
            self._go_over(earlier.state, earlier.book, undone)
            owner.stats.history.mark("rollback", name)
        finally:
            snapshots.trim(before)
        return before

    def promote(self, state: LearnerState, book: ClassBook) -> str:
        """As `rollback`, to the candidate's state."""
        before = self._take(BEFORE_PROMOTION)
        try:
            self._go_over(state, book, self.folder.journal.undone)
        finally:
            self.folder.snapshots.trim(before)
        return before

    def _go_over(self, state: LearnerState, book: ClassBook, undone: list[list[int]]) -> None:
        self._write(state, book, undone, None)
        with self.owner.lock:
            self.owner.go_over_to(state, book)
            self.folder.journal.undone, self.progress.candidate = undone, None
        self.folder.note_current(self.owner.session.samples)

    @property
    def _position(self) -> int:
        return int(self.progress.positions.get(SOURCE, 0))

    def _take(self, reason: str) -> str:
        """A checkpoint goes first, so no replay can apply an earlier `forget` to the snapshot."""
        self.save()
        owner, state = self.owner, self.owner.session.state
        scores = dict.fromkeys(("accuracy", "mean_error")) | {
            state.target.metric: owner.stats.mean_score
        }
        snapshot = Snapshot(state, owner.book, self._position, self.folder.journal.undone)
        name = self.folder.snapshots.take(snapshot, reason, scores | {"scored": owner.stats.scored})
        self._snapshot_at, self._snapshot_records = time.time(), self.progress.records
        return name

    def _write(
        self,
        state: LearnerState,
        book: ClassBook,
        undone: list[list[int]],
        candidate: Candidate | None,
    ) -> None:
        progress = self.progress
        live = {
            "records": progress.records,
            "positions": dict(progress.positions),
            "pending": progress.pending.state_dict(),
            "classes": book.state_dict(),
            "undone": undone,
        }
        with self.owner.lock:
            saved = {"learner": state.snapshot(), "live": live}
        with self.owner.stats.latency["checkpoint"].time():
            store_apart(saved["learner"], state, self.folder.encoders)
            if candidate:
                own = candidate.session.state
                learner = store_apart(own.snapshot(), own, self.folder.encoders)
                saved["candidate"] = candidate.state_dict() | {"learner": learner}
            self.folder.write(saved)
        self._saved_records = progress.records
        for tell in (self.folder.journal.trim, self.commit):
            try:
                tell(dict(progress.positions))
            except Exception as error:  # Each client has its own. The next commit covers this one.
                log.warning("the source was not told of the checkpoint: %s", error)
