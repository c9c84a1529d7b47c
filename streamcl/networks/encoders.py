"""Frozen weights, held once in a process for as long as any learner uses them."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from streamcl.core.copying import deep_copy

#: What a learner may have set on its own copy.
_OWN_ATTRIBUTES = "windows", "stored_adapters"
_lock = threading.Lock()
_by_digest = WeakValueDictionary[str, "Encoder"]()
_by_name = WeakValueDictionary[object, "Encoder"]()


@dataclass(eq=False)
class Encoder:
    digest: str
    weights: dict[str, Tensor]
    #: It is only ever copied.
    template: nn.Module
    #: Tells two models with the same weights apart.
    form: object
    #: As its files gave it, where it was loaded from them.
    description: dict[str, Any] | None = None

    def module(self) -> nn.Module:
        """Its layers and saved buffers are its own, and its parameters view the `weights`."""
        return _viewing(self.template).train()


def named(name: str) -> Encoder | None:
    return _by_name.get(_stamp(name))


def remember(name: str, encoder: Encoder, description: dict[str, Any]) -> None:
    encoder.description, _by_name[_stamp(name)] = description, encoder


def with_digest(digest: object) -> Encoder | None:
    return _by_digest.get(str(digest))


def shared(module: nn.Module, form: object) -> Encoder:
    """Nothing may change these weights again. The module gives them up for any equal ones."""
    own = dict(module.named_parameters())
    digest = digest_of(own)
    with _lock:
        if not (encoder := _by_digest.get(digest)):
            encoder = _by_digest[digest] = _encoder(digest, module, form)
        for name, weight in own.items():
            weight.data = encoder.weights[name]
        return encoder if encoder.form == form else _encoder(digest, module, form)


def digest_of(tensors: Mapping[str, Tensor], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encoder(digest: str, module: nn.Module, form: object) -> Encoder:
    template = _viewing(module)
    for name in _OWN_ATTRIBUTES:
        vars(template).pop(name, None)
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return Encoder(digest, weights, template, form)


def _viewing(module: nn.Module) -> nn.Module:
    views = {id(weight): nn.Parameter(weight.detach()) for weight in module.parameters()}
    # Such tables as the positions are not saved, and so never loaded into.
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    fixed = {id(table): table for table in module.buffers() if id(table) not in saved}
    return deep_copy(module, views | fixed)


def _stamp(name: str) -> object:
    """A folder's contents can change."""
    files = (path.stat() for path in sorted(Path(name).rglob("*"))) if Path(name).is_dir() else ()
    return name, *((found.st_ino, found.st_mtime_ns, found.st_size) for found in files)
