"""Earlier states of a learner, each a checkpoint in the state folder. They forget what it does."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.budget.units import format_nbytes
from streamcl.core.errors import CheckpointError, InvalidValueError, shown
from streamcl.core.files import remove_scratch, sync_folder
from streamcl.core.state import State
from streamcl.learner.checkpoint import read_part, write_checkpoint
from streamcl.learner.corrections import Correction
from streamcl.learner.shared_files import read_whole, store_apart
from streamcl.learner.state import LearnerState, restore
from streamcl.live.classes import ClassBook
from streamcl.live.source import log
from streamcl.samples.keys import Key, key_hash, packed_key
from streamcl.samples.labels import Label

FORMAT_VERSION = 1
#: Each one makes forgetting take longer.
MAX_SNAPSHOTS = 48
SCHEDULED, REQUESTED, BEFORE_ROLLBACK = "scheduled", "requested", "before a rollback"
BEFORE_PROMOTION = "before a promotion"
#: Scheduled snapshots make way first, down to this many.
KEPT_SCHEDULED = 2
_OWN_FILES = f"{'[0-9]' * 8}-{'[0-9]' * 6}-{'[0-9a-f]' * 4}.safetensors"
#: A key's words are weighed by its powers. Stored snapshots depend on it.
_ODD = 0x5851F42D4C957F2D


class NoSnapshotError(InvalidValueError):
    pass


@dataclass(frozen=True)
class Erasure:
    """What was forgotten, in terms that hold for an earlier state."""

    keys: tuple[Key, ...]
    label: Label | None = None
    #: That of the class, and those of all that are left, as `ClassBook` gives them.
    lineage: frozenset[int] = frozenset()
    living: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Snapshot:
    state: LearnerState
    book: ClassBook
    #: The journal's last record, and the stretches of records that rollbacks had undone.
    position: int
    undone: list[list[int]]


class Snapshots:
    def __init__(self, folder: Path, max_nbytes: int, encoders: Path) -> None:
        self.folder, self.max_nbytes, self.encoders = folder, max_nbytes, encoders
        #: By name, the oldest first. It is replaced whole, since other threads read it.
        self._known: dict[str, dict[str, Any]] = {}
        remove_scratch(folder, _OWN_FILES)
        for path in filter(Path.is_file, folder.glob("*.safetensors")):
            try:
                self._note(path.stem, self._about(path.stem)["facts"])
            except CheckpointError as error:
                if path.match(_OWN_FILES):  # Any other is the user's.
                    log.error("%s; it is deleted, since nothing could be forgotten in it", error)
                    path.unlink()

    def listed(self) -> list[dict[str, Any]]:
        return [{"name": name, **facts} for name, facts in self._known.items()]

    def take(self, snapshot: Snapshot, reason: str, scores: dict[str, float | None]) -> str:
        """It makes no room: `trim` does, once nothing needs the older ones."""
        now, engine = datetime.now(UTC), snapshot.state.engine
        name = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        facts = {"time": now.isoformat(), "samples": engine.ledger.samples if engine else 0}
        self._write(name, snapshot, facts | scores | {"reason": reason})
        if (nbytes := self._known[name]["nbytes"]) > self.max_nbytes:
            self._delete(name)
            raise InvalidValueError(
                f"a snapshot takes {format_nbytes(nbytes)}, and all may take "
                f"{format_nbytes(self.max_nbytes)}; raise snapshot_space"
            )
        return name

    def trim(self, keeping: str) -> None:
        while len(known := self._known) > MAX_SNAPSHOTS or (
            sum(facts["nbytes"] for facts in known.values()) > self.max_nbytes
        ):
            scheduled = [name for name, facts in known.items() if facts["reason"] == SCHEDULED]
            self._delete(next(n for n in (*scheduled[:-KEPT_SCHEDULED], *known) if n != keeping))

    def require(self, name: object) -> None:
        if not (isinstance(name, str) and name in self._known):
            raise NoSnapshotError(f"there is no snapshot {shown(name)}")

    def read(self, name: str, like: LearnerState) -> Snapshot:
        """On the device of the learner `like`, and with any module of the user's that it has."""
        self.require(name)
        saved = read_whole(self._path(name))
        own = None if saved["learner"]["config"]["backbone"] else like.backbone.module
        state, about = restore(saved["learner"], like.named_device, own), saved["snapshot"]
        return Snapshot(
            state, ClassBook(state, about["classes"]), about["position"], about["undone"]
        )

    def erase(self, erasures: Sequence[Erasure], like: LearnerState) -> None:
        keys = tuple(dict.fromkeys(key for erasure in erasures for key in erasure.keys))
        packed = list(map(packed_key, keys))
        hashes = np.array(
            [*map(key_hash, packed), *_digests(np.array(packed, np.bytes_))], np.int64
        )
        abouts, lineage = {}, {one for erasure in erasures for one in erasure.lineage}
        for name in self._known:
            with self._or_deleted(name):
                abouts[name] = self._about(name)
        # A class that a rollback has undone is known only by its name.
        for label, own in (pair for about in abouts.values() for pair in about["lineages"]):
            if any(one.label == label and one.living.isdisjoint(own) for one in erasures):
                lineage.update(own)
        for name, about in abouts.items():
            labels = [label for label, own in about["lineages"] if lineage.intersection(own)]
            if labels or np.isin(hashes, about["keys"].numpy()).any():
                with self._or_deleted(name):
                    snapshot = self.read(name, like)
                    snapshot.book.apply(Correction("forget", keys), snapshot.state)
                    for label in labels:
                        snapshot.book.erase(label, lineage, snapshot.state)
                    self._write(name, snapshot, self._known[name])

    @contextmanager
    def _or_deleted(self, name: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, FileNotFoundError) as error:
            log.error("%s; it is deleted, since nothing can be forgotten in it", error)
            self._delete(name)

    def _about(self, name: str) -> State:
        about = read_part(path := self._path(name), "snapshot")
        if about["format_version"] > FORMAT_VERSION:
            raise OSError(f"{path} has format version {about['format_version']}; upgrade streamcl")
        return about

    def _write(self, name: str, snapshot: Snapshot, facts: dict[str, Any]) -> None:
        engine, book, hashes = snapshot.state.engine, snapshot.book, [np.zeros(0, np.int64)]
        labels = engine.target.classes(engine.labels) if engine else []
        if engine:
            hashes += map(_digests, engine.memory.key_columns())
            hashes += [engine.schedule.mixture.window.keys] if engine.schedule.mixture else []
        about = {
            "format_version": FORMAT_VERSION,
            "facts": facts,
            "classes": book.state_dict(),
            "position": snapshot.position,
            "undone": snapshot.undone,
            # By these two, `erase` passes over a snapshot without loading it.
            "keys": np.concatenate(hashes),
            "lineages": [[label, sorted(book.lineages.of(label))] for label in labels],
        }
        learner = store_apart(snapshot.state.snapshot(), snapshot.state, self.encoders)
        write_checkpoint(self._path(name), {"learner": learner, "snapshot": about})
        self._note(name, facts)

    def _note(self, name: str, facts: dict[str, Any]) -> None:
        known = self._known | {name: facts | {"nbytes": self._path(name).stat().st_size}}
        self._known = dict(sorted(known.items(), key=lambda item: item[1]["time"]))

    def _delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
        sync_folder(self.folder)
        self._known = {other: facts for other, facts in self._known.items() if other != name}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _digests(keys: np.ndarray) -> np.ndarray:
    """Whatever their padding. Hashing each in Python would hold up the threads that predict."""
    count = -(-keys.itemsize // 8)
    words = keys[keys != b""].astype(f"S{8 * count}").view("<i8").reshape(-1, count)
    return words @ np.full(count, _ODD).cumprod()
