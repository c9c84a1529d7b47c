"""What the server has acknowledged and no checkpoint holds yet, and the ids that it has seen.

docs/reference/formats.md describes the format.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamcl.core.errors import CheckpointError
from streamcl.live.records import Record
from streamcl.live.writer import Positions

FORMAT_VERSION = 1
#: The journal's name among a checkpoint's positions.
SOURCE = "journal"
#: An id is remembered for this many records.
REMEMBERED_RECORDS = 1_000_000
_SCHEMA = f"""
BEGIN;
CREATE TABLE records (number INTEGER PRIMARY KEY, packed BLOB NOT NULL);
CREATE TABLE ids (half BLOB PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX ids_by_number ON ids (number);
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._last = 0
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise CheckpointError(f"{path} has format version {version}; upgrade streamcl")
            # With FULL, a commit returns only once the log is on the disk.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not version:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise OSError(f"cannot open {path}: {error}") from error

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
        query = "SELECT number, packed FROM records WHERE number > ? ORDER BY number LIMIT 1"
        while True:
            with self._transaction() as db:
                row = db.execute(query, [self._last]).fetchone()
            if not row:
                return
            self._last = row[0]
            yield Record.unpacked(row[1], (SOURCE, self._last))

    def unseen(self, records: Sequence[Record]) -> list[Record]:
        """Without the retries: records whose id has already brought all that they bring."""
        fresh, seen = [], set()
        with self._transaction() as db:
            for record in records:
                halves = _halves(record)
                new = [half for half in halves if half not in seen and not _is_known(db, half)]
                seen.update(new)
                if new or not halves:
                    fresh.append(record)
        return fresh

    def append(self, records: Sequence[Record]) -> list[Record]:
        """All are on the disk when it returns them with their positions, or none is."""
        numbered = list(enumerate(records, self._last + 1))
        with self._transaction() as db:
            db.executemany(
                "INSERT INTO records VALUES (?, ?)", [(n, r.packed()) for n, r in numbered]
            )
            db.executemany(
                "REPLACE INTO ids VALUES (?, ?)", [(h, n) for n, r in numbered for h in _halves(r)]
            )
        self._last += len(records)
        return [replace(record, position=(SOURCE, number)) for number, record in numbered]

    def trim(self, positions: Positions) -> None:
        number = int(positions.get(SOURCE, 0))
        with self._transaction() as db:
            db.execute("DELETE FROM records WHERE number <= ?", [number])
            db.execute("DELETE FROM ids WHERE number <= ?", [number - REMEMBERED_RECORDS])
            _set_fact(db, "trimmed", number)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise OSError(f"the journal failed: {error}") from error


def _set_fact(db: sqlite3.Connection, name: str, value: object) -> None:
    db.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])


def _is_known(db: sqlite3.Connection, half: bytes) -> bool:
    return bool(db.execute("SELECT 1 FROM ids WHERE half = ?", [half]).fetchone())


def _halves(record: Record) -> list[bytes]:
    if record.id is None:
        return []
    name = record.id.encode(errors="surrogatepass")
    return [half + name for half, part in ((b"x", record.x), (b"y", record.y)) if part is not None]
