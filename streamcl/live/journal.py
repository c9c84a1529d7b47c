"""What a runner has acknowledged and no checkpoint holds yet, and the ids that a server has seen.

docs/reference/formats.md describes the format.
"""

import hashlib
import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamcl.core.errors import CheckpointError
from streamcl.learner.migrations import JOURNAL_MIGRATIONS
from streamcl.live.journal_tail import Tail
from streamcl.live.records import Record
from streamcl.live.source import Positions, log
from streamcl.samples.keys import Key
from streamcl.samples.labels import Label

FORMAT_VERSION = 5
#: The journal's name among a checkpoint's positions.
SOURCE = "journal"
#: An id is remembered for this many records.
REMEMBERED_RECORDS = 1_000_000
_ROWS_AT_ONCE = 256
#: How long it waits for another program.
_READER_MILLISECONDS, _WRITER_MILLISECONDS = 50, 5000
_SCHEMA = f"""
BEGIN;
CREATE TABLE records (number INTEGER PRIMARY KEY, packed BLOB NOT NULL, crc INTEGER);
CREATE TABLE ids (half BLOB PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX ids_by_number ON ids (number);
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_WAY_BACK = (
    "If it is damaged, move it away and give --skip-damaged (skip_damaged=True), "
    "to go on from the checkpoint"
)
_WAY_ON = (
    "Restore the folder from a backup, or give --skip-damaged (skip_damaged=True) to go on without"
)


class Journal:
    def __init__(self, path: Path, skips_damaged: bool = False) -> None:
        self.path, self.skips_damaged = path, skips_damaged
        #: The numbers of the acknowledged records that were damaged or lost.
        self.skipped: set[int] = set()
        # SQLite takes a damaged log for one that a crash cut short, and says nothing. So the last
        # number is kept outside it too. A power cut can only leave it too low.
        self._mark_path = path.with_name("acknowledged")
        self._lock = threading.Lock()
        self._last = 0
        #: Whether the last try to empty the log failed.
        self.is_held = False
        #: The first and the last number of each stretch of records that a rollback has undone.
        self.undone: list[list[int]] = []
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.create_function("digest", 1, _digest)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise CheckpointError(f"{path} has format version {version}; upgrade streamcl")
            # With FULL, a commit returns only once the log is on the disk.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            self._db.executescript("PRAGMA secure_delete = ON; PRAGMA fullfsync = ON;")
            steps = map(JOURNAL_MIGRATIONS.__getitem__, range(version, FORMAT_VERSION))
            self._db.executescript("".join(steps) if version else _SCHEMA)
        except sqlite3.Error as error:
            raise OSError(f"cannot open {path}: {error}. {_WAY_BACK}") from error
        self._mark = self._mark_path.open("r+b" if self._mark_path.exists() else "w+b", buffering=0)
        self._tail = Tail(path.with_suffix(".tail"))

    def fact(self, name: str) -> Any:
        with self._transaction() as db:
            row = db.execute("SELECT json FROM facts WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else None

    def set_fact(self, name: str, value: object) -> None:
        with self._transaction() as db:
            _set_fact(db, name, value)

    def is_empty(self) -> bool:
        """Whether it has never held a record."""
        with self._transaction() as db:
            held = db.execute("SELECT 1 FROM records").fetchone()
        return not (held or self.fact("trimmed"))

    def replay(self, positions: Positions) -> Iterator[Record]:
        """The records after a checkpoint's position. New ones are numbered on from the last."""
        self._last = int(positions.get(SOURCE, 0))
        if (trimmed := self.fact("trimmed") or 0) > self._last:
            raise CheckpointError(
                f"{self.path} goes on from record {trimmed}, but the checkpoint ends at record "
                f"{self._last}; restore the folder's own checkpoint, or use a new folder"
            )
        query = "SELECT number, packed, crc FROM records WHERE number > ? ORDER BY number LIMIT 1"
        while True:
            with self._transaction() as db:
                row = db.execute(query, [self._last]).fetchone()
            if (before := row[0] - 1 if row else self._acknowledged()) > self._last:
                self._pass_over(before, "lost")
            elif not row:
                return
            elif record := _unpacked(*row):
                self._last = row[0]
                yield record
                continue
            else:
                self._pass_over(row[0], "a damaged")
            # The checkpoint's position must pass them too.
            yield Record("", refusal="the journal lost it", position=(SOURCE, self._last))

    def unseen(self, records: Sequence[Record]) -> list[Record]:
        """Without the retries: records whose id has already brought all that they bring."""
        fresh, seen = [], set()
        with self._transaction() as db:
            for record in records:
                halves = _halves(record)
                new = [h for h in halves if h not in seen and not self._is_known(db, h, record)]
                seen.update(new)
                if new or not halves:
                    fresh.append(record)
        return fresh

    def append(self, records: Sequence[Record]) -> list[Record]:
        """All are on the disk when it returns them with their positions, or none is."""
        numbered = list(enumerate(records, self._last + 1))
        with self._transaction() as db:
            _put(db, "INSERT", [(number, record.packed()) for number, record in numbered])
            db.executemany(
                "REPLACE INTO ids VALUES (?, ?)", [(h, n) for n, r in numbered for h in _halves(r)]
            )
        self._last += len(records)
        self._note_acknowledged(self._last)
        return [replace(record, position=(SOURCE, number)) for number, record in numbered]

    def append_quickly(self, record: Record) -> Record:
        """It then outlasts this process, but a power cut only after `sync`. Its id is not kept."""
        if self._tail.is_full:
            self.sync()
        packed, number = record.packed(), self._last + 1
        with self._lock:
            self._tail.append(number, packed)
            self._last = number
        return replace(record, position=(SOURCE, number))

    def sync(self) -> None:
        last = self._last
        with self._transaction():
            pass  # Each one starts by taking the tail in.
        if last > self._acknowledged():
            self._note_acknowledged(last)

    def note_forgotten(self, keys: Iterable[Key], label: Label | None, number: int) -> None:
        """So that no rollback lets a retry bring back what the record of this number forgot."""
        with self._transaction() as db:
            if db.execute("SELECT 1 FROM ids").fetchone():
                rows = [(name, number) for name in _names(keys, label)]
                db.executemany("REPLACE INTO ids VALUES (?, ?)", rows)

    def adopt(self, positions: Positions) -> None:
        """A journal with nothing left to learn goes with any checkpoint."""
        with self._transaction() as db:
            held = db.execute("SELECT 1 FROM records").fetchone()
        trimmed, number = self.fact("trimmed") or 0, int(positions.get(SOURCE, 0))
        if not held and self._acknowledged() <= trimmed > number:
            self._note_acknowledged(number)
            self.set_fact("trimmed", number)

    def trim(self, positions: Positions) -> None:
        number = int(positions.get(SOURCE, 0))
        with self._transaction() as db:
            db.execute("DELETE FROM records WHERE number <= ?", [number])
            db.execute("DELETE FROM ids WHERE number <= ?", [number - REMEMBERED_RECORDS])
            _set_fact(db, "trimmed", number)
        self.empty_log()

    def empty_log(self) -> None:
        """It keeps copies of what was deleted. Another program that reads the journal holds it."""
        with self._transaction() as db:
            db.execute(f"PRAGMA busy_timeout = {_READER_MILLISECONDS}")
            (is_held, *_) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            db.execute(f"PRAGMA busy_timeout = {_WRITER_MILLISECONDS}")
        if is_held and not self.is_held:
            log.warning(
                "%s keeps what was forgotten until another program stops reading it", self.path
            )
        self.is_held = bool(is_held)

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._mark.close()
            self._tail.close()

    def _note_acknowledged(self, number: int) -> None:
        with suppress(OSError), self._lock:  # The records are safe without it.
            self._mark.seek(0)
            self._mark.write(b"%20d\n" % number)

    def _is_known(self, db: sqlite3.Connection, half: bytes, record: Record) -> bool:
        def number_of(name: bytes) -> int:
            return (db.execute("SELECT number FROM ids WHERE half = ?", [name]).fetchone() or [0])[
                0
            ]

        number = number_of(half)
        if any(first <= number <= last for first, last in self.undone):
            return any(number_of(name) > number for name in _names([record.own_key], record.y))
        return bool(number)

    def _acknowledged(self) -> int:
        text = self._mark_path.read_bytes().strip()
        return int(text) if text.isdigit() else 0

    def _pass_over(self, last: int, fault: str) -> None:
        """The records after `_last`, up to this one."""
        first, count = self._last + 1, last - self._last
        which = f"record {last}" if count == 1 else f"{count:,} records, {first} to {last}"
        problem = f"{self.path} has {fault} {which}, which was acknowledged"
        if not self.skips_damaged:
            raise CheckpointError(f"{problem}. {_WAY_ON} {'it' if count == 1 else 'them'}")
        if last not in self.skipped:
            log.error("%s; skipped", problem)
        self.skipped.update(range(first, last + 1))
        with self._transaction() as db:  # So that a client may send them again.
            db.execute("DELETE FROM ids WHERE number BETWEEN ? AND ?", [first, last])
        self._last = last

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """The tail's records move to the database first."""
        try:
            with self._lock:
                if self._tail.nbytes:
                    with self._db:  # After a crash, some may be there already.
                        _put(self._db, "REPLACE", list(self._tail.records()))
                    self._tail.clear()
                with self._db:
                    yield self._db
        except sqlite3.Error as error:
            raise OSError(f"the journal {self.path} failed: {error}") from error


def _put(db: sqlite3.Connection, verb: str, records: Sequence[tuple[int, bytes]]) -> None:
    """Many in a statement, since each waits for the GIL."""
    for start in range(0, len(records), _ROWS_AT_ONCE):
        some = records[start : start + _ROWS_AT_ONCE]
        values = [value for n, packed in some for value in (n, packed, zlib.crc32(packed))]
        db.execute(f"{verb} INTO records VALUES {', '.join(['(?, ?, ?)'] * len(some))}", values)


def _unpacked(number: int, packed: bytes, crc: int | None) -> Record | None:
    with suppress(TypeError, ValueError, KeyError, AttributeError):
        if crc in (None, zlib.crc32(packed)):
            return Record.unpacked(packed, (SOURCE, number))
    return None


def _set_fact(db: sqlite3.Connection, name: str, value: object) -> None:
    db.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])


def _digest(half: bytes) -> bytes:
    """An id may be a key that is to be forgotten."""
    return hashlib.blake2b(half, digest_size=16).digest()


def _names(keys: Iterable[object], label: object) -> list[bytes]:
    """Their digests, as they stand among the ids once they have been forgotten."""
    label = int(label) if isinstance(label, bool | float) and label % 1 == 0 else label
    names = [f"k{key}" for key in keys] + [f"c{label!a}"] * (label is not None)
    return [_digest(name.encode(errors="surrogatepass")) for name in names]


def _halves(record: Record) -> list[bytes]:
    if record.id is None or record.is_default:
        return []
    name = str(record.id).encode(errors="surrogatepass")
    return [
        _digest(half + name)
        for half, part in ((b"x", record.x), (b"y", record.y))
        if part is not None
    ]
