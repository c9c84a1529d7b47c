"""Dead letters: the records that were refused, each with its cause, as lines of JSON."""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from streamcl.core.files import replacing
from streamcl.learner.corrections import Correction
from streamcl.live.records import Record
from streamcl.live.wire import to_json

FORMAT_VERSION = 1
#: A longer letter keeps only the start of its record. A fuller file becomes the older one.
MAX_LETTER_NBYTES, MAX_FILE_NBYTES = 2**20, 32 * 2**20


class DeadLetters:
    def __init__(self, path: Path) -> None:
        self.path, self.older = path, path.with_suffix(".1.jsonl")

    def add(self, record: Record, cause: str) -> None:
        letter: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "cause": cause[:1000],
            "position": record.position,
            **({} if record.key is None else {"key": record.key}),
        }
        body = {"unread": record.x} if record.refusal else {"record": to_json(record)}
        if len(line := json.dumps(letter | body)) > MAX_LETTER_NBYTES:
            start = json.dumps({"y": record.y, "id": record.id} | body)[: MAX_LETTER_NBYTES // 4]
            line = json.dumps(letter | {"unread": start})
        if self.path.exists() and self.path.stat().st_size + len(line) >= MAX_FILE_NBYTES:
            self.path.replace(self.older)
        # Opened each time, so that the file can be rotated.
        with self.path.open("ab", buffering=0) as file:
            end = file.tell()
            try:
                if file.write(data := f"{line}\n".encode()) != len(data):
                    raise OSError(f"{self.path} took only a part of a letter")
            except OSError:
                file.truncate(end)
                raise

    def erase(self, correction: Correction) -> None:
        """An unreadable record goes if a key or the label stands anywhere in its text."""
        names = [*correction.keys, *([] if correction.old is None else [correction.old])]
        for path in filter(Path.exists, (self.path, self.older)):
            lines = path.read_bytes().splitlines(keepends=True)
            if len(kept := [x for x in lines if not _concerns(x, correction, names)]) < len(lines):
                with replacing(path) as scratch:
                    scratch.write_bytes(b"".join(kept))

    def flush(self) -> None:
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())


def _concerns(line: bytes, correction: Correction, names: list[Any]) -> bool:
    try:
        letter = json.loads(line)
    except ValueError:  # A crash cut it short.
        letter = {"unread": line.decode(errors="replace")}
    if "record" in letter:
        record = Record(y=letter["record"].get("y"), key=letter["record"].get("key"))
        return record.is_erased_by(correction)
    if "key" in letter and letter["key"] in correction.keys:
        return True
    spellings = {text for name in names for text in (str(name), json.dumps(name).strip('"'))}
    pattern = rf"(?<![\w.-])({'|'.join(map(re.escape, spellings))})(?![\w.-])"
    return bool(names and re.search(pattern, letter["unread"]))
