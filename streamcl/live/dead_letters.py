"""Dead letters: the records that were refused, each with its cause, as lines of JSON."""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from streamcl.core.files import replacing, sync
from streamcl.learner.corrections import Correction
from streamcl.live.records import Record, labels_in
from streamcl.live.wire import to_json

FORMAT_VERSION = 1
#: A longer letter keeps only the start of its record. A fuller file becomes the older one.
MAX_LETTER_NBYTES, MAX_FILE_NBYTES = 2**20, 32 * 2**20
TELLING_LENGTH = 8


class DeadLetters:
    def __init__(self, path: Path) -> None:
        self.path, self.older = path, path.with_suffix(".1.jsonl")

    def add(self, record: Record, cause: str) -> None:
        letter: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "cause": cause[:1000],
            "position": record.position,
            **({} if record.own_key is None else {"key": record.own_key}),
            **({} if record.y is None else {"y": record.y}),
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
        """The letters with one of its keys, or with its label."""
        for path in filter(Path.exists, (self.path, self.older)):
            lines = path.read_bytes().splitlines(keepends=True)
            if len(kept := [x for x in lines if not _concerns(x, correction)]) < len(lines):
                with replacing(path) as scratch:
                    scratch.write_bytes(b"".join(kept))

    def newest(self, count: int) -> list[dict[str, Any]]:
        """The newest first, each with only the start of its record."""
        letters = []
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_LETTER_NBYTES))
            for line in file.read().rsplit(b"\n", count + 1)[-count - 1 :]:
                with suppress(
                    ValueError, KeyError, TypeError
                ):  # The first and the last may be parts.
                    letter = json.loads(line)
                    text = letter.get("unread") or json.dumps(letter["record"], ensure_ascii=False)
                    letters.append(
                        {name: letter.get(name) for name in ("time", "cause", "key")}
                        | {"record": text[:200]}
                    )
        return letters[::-1]

    def flush(self) -> None:
        if self.path.exists():
            with self.path.open("ab") as file:
                sync(file.fileno())


def _concerns(line: bytes, correction: Correction) -> bool:
    try:
        letter = json.loads(line)
    except ValueError:  # A crash cut it short.
        letter = {"unread": line.decode(errors="replace")}
    known, text = letter.get("record", letter), letter.get("unread", "")
    key, y = known.get("key", known.get("id")), known.get("y")
    if key in correction.keys if key is not None else _names(text, "key|id", correction.keys):
        return True
    if correction.old is None:
        return False
    if y is None:
        return _names(text, "y", [correction.old])
    return correction.old in labels_in(y)


def _names(text: str, fields: str, values: Collection[Any]) -> bool:
    """Whether a record that cannot be parsed seems to have one of these as such a field."""
    for value in values if text else ():
        spellings = "|".join(re.escape(one) for one in (str(value), json.dumps(value).strip('"')))
        # A key that is long enough to be no accident counts anywhere.
        is_telling = fields != "y" and len(str(value)) >= TELLING_LENGTH
        before = r"(?<![\w.-])" if is_telling else rf"""\b({fields})[\\"']*\s*[:=][\s\\"']*"""
        if re.search(rf"{before}({spellings})(?![\w.-])", text):
            return True
    return False
