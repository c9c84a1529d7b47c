"""A state folder's checkpoints name their encoder's weights and tokenizer, which it holds once."""

import hashlib
import os
from functools import lru_cache
from itertools import islice
from pathlib import Path

from streamcl.core.errors import CheckpointError
from streamcl.core.files import replacing
from streamcl.core.state import State
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.learner.state import LearnerState
from streamcl.networks import encoders

FOLDER = "encoders"
#: A named learner's snapshot lies this many folders below the one that holds them.
_DEPTH = 4
_IN_NETWORK = "backbone."


def store_apart(learner: State, state: LearnerState, folder: Path) -> State:
    """Gives this snapshot back, with names in place of what the folder now holds."""
    if encoder := state.backbone.encoder:
        _store_apart(learner, encoder, folder)
    return learner


def read_whole(path: str | os.PathLike[str]) -> State:
    """As `read_checkpoint`, with the files that it names."""
    saved = read_checkpoint(path)
    for part in (saved, saved.get("candidate", {})):
        if "apart" in part.get("learner", ()):
            _put_together(part["learner"], Path(path))
    return saved


def _table_in(learner: State) -> tuple[State, str]:
    """The table that holds the backbone's weights, and the start of their names."""
    return (
        (learner["state"]["network"], _IN_NETWORK)
        if "state" in learner
        else (learner["backbone"], "")
    )


def _store_apart(learner: State, encoder: encoders.Encoder, folder: Path) -> None:
    names = {"weights": f"{encoder.digest}.safetensors"}
    if not (path := folder / names["weights"]).exists():
        write_checkpoint(path, {"weights": encoder.weights})
    table, start = _table_in(learner)
    for name in encoder.weights:
        del table[start + name]
    if tokenizer := learner.get("description", {}).get("tokenizer"):
        names["tokenizer"] = f"{_text_digest(tokenizer)}.json"
        if not (path := folder / names["tokenizer"]).exists():
            with replacing(path) as scratch:
                scratch.write_text(tokenizer, "utf-8")
        learner["description"] = learner["description"] | {"tokenizer": None}
    learner["apart"] = names


def _put_together(learner: State, checkpoint: Path) -> None:
    """In place. Weights that the process holds are not read again."""
    paths = {part: _found(checkpoint, name) for part, name in learner.pop("apart").items()}
    encoder = encoders.with_digest(paths["weights"].stem)
    weights = encoder.weights if encoder else read_checkpoint(paths["weights"])["weights"]
    table, start = _table_in(learner)
    table |= {start + name: weight for name, weight in weights.items()}
    if path := paths.get("tokenizer"):
        learner["description"]["tokenizer"] = _text_in(path)
    if encoder:
        learner["encoder"] = encoder


def _found(checkpoint: Path, name: str) -> Path:
    homes = [
        *islice(checkpoint.absolute().parents, _DEPTH),
        *islice(checkpoint.resolve().parents, _DEPTH),
    ]
    for home in homes:
        if (path := home / FOLDER / Path(name).name).is_file():
            return path
    raise CheckpointError(
        f"{checkpoint} needs {FOLDER}/{name} from its state folder. Copy that folder's {FOLDER} "
        "beside it; or load it where it was, and save it as one file"
    )


@lru_cache(4)
def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(4)
def _text_in(path: Path) -> str:
    if _text_digest(text := path.read_text("utf-8")) != path.stem:
        raise CheckpointError(f"{path} is corrupt: its checksum does not match")
    return text
