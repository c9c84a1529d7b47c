"""The checkpoint file: safetensors, with the rest of the state as JSON in its header.

docs/reference/formats.md describes the format. A change to what is stored needs a new version,
and a function in migrations.py that the fixtures in tests/fixtures prove.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from streamcl.core.errors import CheckpointError
from streamcl.core.files import replacing
from streamcl.core.host import default_torch_modes
from streamcl.core.state import State
from streamcl.learner.migrations import CHECKPOINT_VERSION, migrate_checkpoint
from streamcl.networks.encoders import digest_of

_HEADER_KEY = "streamcl"
_TENSOR_MARK = "$tensor"
#: The usual backend opens the path again to map it, and may then find another file.
_ONE_OPENING = "pread"


@default_torch_modes()
def write_checkpoint(path: str | os.PathLike[str], state: State) -> None:
    """Save nested dicts of tensors, arrays and plain data. Equal states give equal files."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; a checkpoint needs a file name")
    tensors, metadata = _contents(state)
    with replacing(Path(path)) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@default_torch_modes()
def read_checkpoint(path: str | os.PathLike[str]) -> State:
    """Return the saved state, with every array as a CPU tensor."""
    if Path(path).is_dir():
        raise CheckpointError(f"{path} is a folder, not a checkpoint file")
    try:
        with safe_open(path, "pt", backend=_ONE_OPENING) as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _state(path, header, tensors)
    except CheckpointError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is corrupt, or not a streamcl checkpoint") from error


@default_torch_modes()
def read_part(path: Path, name: str) -> State:
    """One small part of the state, quickly, and so without the checksum or any migration."""
    try:
        with safe_open(path, "pt", backend=_ONE_OPENING) as file:
            tree, names = json.loads(file.metadata()[_HEADER_KEY])["state"][name], file.keys()
            return _join(tree, {n: file.get_tensor(n) for n in names if n.startswith(f"/{name}/")})
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is corrupt, or holds no {name}") from error


@default_torch_modes()
def to_bytes(state: State) -> bytes:
    """What `write_checkpoint` would write."""
    return save(*_contents(state))


@default_torch_modes()
def from_bytes(data: bytes) -> State:
    """A file starts with the length of its JSON, which the library gives only for a path."""
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    return _state("the pickled learner", json.loads(metadata[_HEADER_KEY]), load(data))


def as_loaded(node: Any) -> Any:
    """A state with its arrays as tensors, as it would come from a file. Nothing is copied."""
    if isinstance(node, dict):
        return {key: as_loaded(value) for key, value in node.items()}
    return torch.from_numpy(node) if isinstance(node, np.ndarray) else node


def _contents(state: State) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors: dict[str, Tensor] = {}
    tree = _split(state, "", tensors)
    header = {"version": CHECKPOINT_VERSION, "sha256": _digest(tree, tensors), "state": tree}
    return tensors, {_HEADER_KEY: json.dumps(header)}


def _state(source: object, header: dict[str, Any], tensors: dict[str, Tensor]) -> State:
    if (version := header["version"]) not in range(1, CHECKPOINT_VERSION + 1):
        raise CheckpointError(
            f"{source} has format version {version}, and this release reads versions 1 to "
            f"{CHECKPOINT_VERSION}; upgrade streamcl"
        )
    if header["sha256"] != _digest(header["state"], tensors):
        raise CheckpointError(f"{source} is corrupt: its checksum does not match")
    migrate_checkpoint(state := _join(header["state"], tensors), version)
    return state


def _split(node: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _split(value, f"{path}/{key}", tensors) for key, value in node.items()}
    if not isinstance(node, Tensor | np.ndarray):
        return node
    # A copy, because safetensors refuses tied weights that share storage.
    tensor = torch.from_numpy(node) if isinstance(node, np.ndarray) else node.detach()
    tensors[path] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return {_TENSOR_MARK: path}


def _join(node: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    if _TENSOR_MARK in node:
        return tensors[node[_TENSOR_MARK]]
    return {key: _join(value, tensors) for key, value in node.items()}


def _digest(tree: Any, tensors: dict[str, Tensor]) -> str:
    return digest_of(tensors, json.dumps(tree).encode())
