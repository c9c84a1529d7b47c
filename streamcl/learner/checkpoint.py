"""The checkpoint file: safetensors, with the rest of the state as JSON in its header.

docs/reference/formats.md describes the format. A change to what is stored needs a new version,
and a migration that the fixtures in tests/fixtures prove.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from streamcl.core.errors import CheckpointError
from streamcl.core.files import replacing
from streamcl.core.host import own_modes
from streamcl.core.state import State

FORMAT_VERSION = 5
_HEADER_KEY = "streamcl"
_TENSOR_MARK = "$tensor"


@own_modes()
def write_checkpoint(path: str | os.PathLike[str], state: State) -> None:
    """Save nested dicts of tensors, arrays and plain data. Equal states give equal files."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; a checkpoint needs a file name")
    tensors: dict[str, Tensor] = {}
    tree = _split(state, "", tensors)
    header = {"version": FORMAT_VERSION, "sha256": _digest(tree, tensors), "state": tree}
    with replacing(Path(path)) as scratch:
        try:
            save_file(tensors, scratch, {_HEADER_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@own_modes()
def read_checkpoint(path: str | os.PathLike[str]) -> State:
    """Return the saved state, with every array as a CPU tensor."""
    if Path(path).is_dir():
        raise CheckpointError(f"{path} is a folder, not a checkpoint file")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = header["version"]
        readable = version in range(1, FORMAT_VERSION + 1)
        intact = readable and header["sha256"] == _digest(header["state"], tensors)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is corrupt, or not a streamcl checkpoint") from error
    if not readable:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads versions 1 to "
            f"{FORMAT_VERSION}; upgrade streamcl"
        )
    if not intact:
        raise CheckpointError(f"{path} is corrupt: its checksum does not match")
    state = _join(header["state"], tensors)
    if version < 2:
        _add_similarity_groups(state["learner"])
    return state


def as_tensors(state: State) -> State:
    """What writing and reading it would give."""
    tensors: dict[str, Tensor] = {}
    return _join(_split(state, "", tensors), tensors)


def _add_similarity_groups(learner: State) -> None:
    """In version 1 every class had its own mean gradient, however many there were."""
    if learner["blueprint"]["recipe"] in ("sar", "al-sar"):
        learner["blueprint"]["settings"]["similarity_groups"] = 0
        if "state" in learner:
            learner["state"]["tables"]["retriever"]["joined"] = torch.zeros(0, dtype=torch.int32)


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
    digest = hashlib.sha256(json.dumps(tree).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
