"""Where named learners live. A folder is called by its name's digest, so a name is never a path."""

import hashlib
import json
import shutil
from pathlib import Path

from streamcl.core.errors import CheckpointError, InvalidValueError, shown
from streamcl.core.files import replacing, sync_folder
from streamcl.live.records import as_learner_name

FORMAT_VERSION = 1
LEARNERS, CARD = "learners", "learner.json"
#: It is there from when a learner is opened until it is closed with nothing left in its journal.
UNCLOSED = "unclosed"
_OWN, _HALF_MADE = "[0-9a-f]" * 32, ".unfinished"


class NoLearnerError(InvalidValueError):
    def __str__(self) -> str:
        return f"there is no learner {shown(self.args[0])}"


class Homes:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / LEARNERS
        self._names: dict[Path, str] = {}

    def path(self, name: str) -> Path:
        text = as_learner_name(name).encode(errors="surrogatepass")
        return self.folder / hashlib.sha256(text).hexdigest()[:32]

    def paths(self) -> list[Path]:
        return list(self.folder.glob(_OWN))

    def names(self) -> dict[str, Path]:
        """In order. One that is deleted meanwhile is left out."""
        found = {path: self._names.get(path) or self.name_in(path) for path in self.paths()}
        self._names = {path: name for path, name in found.items() if name}
        return dict(sorted((name, path) for path, name in self._names.items()))

    def name_in(self, path: Path) -> str | None:
        try:
            card = json.loads((path / CARD).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if card["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {card['format_version']}; upgrade streamcl"
            )
        return card["name"]

    def make(self, name: str) -> None:
        scratch = (path := self.path(name)).with_suffix(_HALF_MADE)
        with replacing(scratch / CARD) as file:
            file.write_text(json.dumps({"format_version": FORMAT_VERSION, "name": name}), "utf-8")
        scratch.rename(path)
        for folder in (self.folder, self.root):
            sync_folder(folder)

    def erase(self, name: str) -> None:
        """Once it is renamed it is gone, whatever a kill leaves for `tidy`."""
        scratch = (path := self.path(name)).with_suffix(_HALF_MADE)
        path.rename(scratch)
        self._names.pop(path, None)
        sync_folder(self.folder)
        shutil.rmtree(scratch)

    def tidy(self) -> None:
        for scratch in self.folder.glob(_OWN + _HALF_MADE):
            shutil.rmtree(scratch)
