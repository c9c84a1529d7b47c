"""Backbones by name, or the user's own module."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import nn

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, check_integer
from streamcl.core.rng import seeded
from streamcl.networks import encoders, huggingface
from streamcl.networks.builtin import BUILT_IN, Size, compact, mlp
from streamcl.networks.prompt_tokens import PromptReader
from streamcl.networks.text import TextReader, read_whole, reader_for
from streamcl.networks.tokens import DEFAULT_TOKENS, MAX_TOKENS, MIN_TOKENS
from streamcl.networks.windows import Windows

MAX_COMPACT_WIDTH, MAX_MLP_WIDTH = 256, 4096
#: The backbone that leaves features as they are, so that the head alone learns.
LINEAR = "linear"


@dataclass(frozen=True)
class Backbone:
    module: nn.Module
    #: The image size it was designed for, where that is known.
    native_size: Size | None
    #: Off for users' modules, where a `.view()` would fail on channels-last activations.
    channels_last: bool
    #: Set where the weights depend on the image size, as a ViT's do.
    rebuild: Callable[[Size], "Backbone"] | None = None
    #: What a checkpoint must hold, beside the weights, to build it again with no download.
    description: dict[str, Any] | None = None
    #: Set where it takes text. Its size is then the most tokens × 1.
    reader: TextReader | PromptReader | None = None
    #: Set where it takes only vectors and dicts. Its size is then their width × 1.
    takes_features: bool = False
    #: Set where its prompts may hold images.
    has_vision_tower: bool = False
    #: Set where it takes dicts: the fields that hold texts for the `reader`.
    text_fields: tuple[str, ...] = ()
    #: Of a stored learner's trained weights. Another transformers may call them in another one.
    stored_order: tuple[str, ...] = ()
    #: Set where its weights are shared with other learners, and so must never change.
    encoder: encoders.Encoder | None = None

    def shared(self) -> "Backbone":
        return replace(self, encoder=encoders.shared(self.module, _form(self.description)))

    def for_size(self, size: Size) -> "Backbone":
        return self.rebuild(size) if self.rebuild and size != self.native_size else self

    def nbytes_by_item(self) -> dict[str, int]:
        return {
            "weights": sum(t.nbytes for t in (*self.module.parameters(), *self.module.buffers()))
        }

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of pixels in [0, 1]."""
        config = getattr(self.module, "pretrained_cfg", {})
        return tuple(config.get("mean", (0.5,))), tuple(config.get("std", (0.25,)))


def is_pretrained(source: object) -> bool:
    """A name that brings weights, or a module whose weights are all fixed."""
    if isinstance(source, nn.Module):
        weights = list(source.parameters())
        return bool(weights) and not any(weight.requires_grad for weight in weights)
    kind, _, name = str(source).partition(":")
    return kind == "hf" or (kind == "timm" and "." in name)


def make_backbone(
    source: str | nn.Module,
    size: Size | None,
    seed: int,
    download: bool = True,
    description: dict[str, Any] | None = None,
    max_tokens: int | None = None,
    text_flops: float | None = None,
    bins: int = 0,
    is_frozen: bool = False,
    encoder: encoders.Encoder | None = None,
) -> Backbone:
    """`download=False` skips pretrained weights that a checkpoint is about to replace.

    With `text_flops`, a text is read whole, as far as they pay. One that `is_frozen` shares its
    weights, and an `encoder` holds those of the checkpoint.
    """
    if isinstance(source, nn.Module):
        if any(nn.parameter.is_lazy(parameter) for parameter in source.parameters()):
            raise InvalidValueError("the backbone has lazy layers; run one batch through it first")
        return Backbone(_training_copy(source), None, channels_last=False)
    if not isinstance(source, str):
        raise InvalidTypeError(f"backbone must be a name or a torch.nn.Module, not {source!r:.80}")
    if source.startswith("timm:"):
        return _from_timm(source.removeprefix("timm:"), seed, size, download)
    if source.startswith("hf:"):
        name = source.removeprefix("hf:")
        if is_frozen and download:
            encoder, description = _frozen_from_files(name)
        description = description or huggingface.describe(name)
        encoder = encoder if encoder and encoder.form == _form(description) else None
        with nullcontext() if encoder else seeded(seed):
            module: Any = (
                encoder.module() if encoder else huggingface.build(name, description, download)
            )
        if "tokenizer" not in description:
            return Backbone(module, None, False, description=description, encoder=encoder)
        if text_flops:
            if max_tokens is not None:
                check_integer("max_tokens", max_tokens, MIN_TOKENS, MAX_TOKENS)
            description = read_whole(description, max_tokens, text_flops / module.token_flops())
        if "windows" in description:
            module.windows = Windows(*description["windows"])
        maximum = min(description["most_tokens"], MAX_TOKENS)
        usual = min(description.get("tokens", DEFAULT_TOKENS), maximum)
        tokens = usual if max_tokens is None else max_tokens
        tokens = check_integer("max_tokens", tokens, MIN_TOKENS, maximum)
        reader = reader_for(description["tokenizer"], tokens, description.get("unknown"))
        return Backbone(
            module, (tokens, 1), False, description=description, reader=reader, encoder=encoder
        )
    if source.startswith("compact:"):
        return _compact(_width(source, MAX_COMPACT_WIDTH), seed, size or (32, 32))
    if source.startswith("mlp:"):
        return _mlp(_width(source, MAX_MLP_WIDTH), seed, bins, size or (1, 1))
    if source == LINEAR:
        return Backbone(nn.Identity(), None, channels_last=False, takes_features=True)
    forms = ["compact:WIDTH", "mlp:WIDTH", LINEAR, "timm:NAME", "hf:NAME"]
    check_choice("backbone", source, [*BUILT_IN, *forms])
    with seeded(seed):
        return Backbone(BUILT_IN[source](), (32, 32), channels_last=True)


def _frozen_from_files(name: str) -> tuple[encoders.Encoder, dict[str, Any]]:
    if (encoder := encoders.named(name)) and encoder.description:
        return encoder, encoder.description
    description = huggingface.describe(name)
    with seeded(0):  # It draws only weights that are never used.
        module = huggingface.build(name, description, True)
    encoders.remember(name, encoder := encoders.shared(module, _form(description)), description)
    return encoder, description


def _form(description: dict[str, Any] | None) -> object:
    """All that decides how its module is built."""
    return [
        (description or {}).get(key) for key in ("config", "pooling", "pools", "mean", "std", "bgr")
    ]


def _width(source: str, maximum: int) -> int:
    width = source.partition(":")[2]
    if not (width.isdecimal() and 1 <= int(width) <= maximum):
        raise InvalidValueError(f"{source!r} needs a width from 1 to {maximum}")
    return int(width)


def _mlp(width: int, seed: int, bins: int, size: Size) -> Backbone:
    with seeded(seed):
        module = mlp(width, size[0], bins)
    return Backbone(module, None, False, partial(_mlp, width, seed, bins), takes_features=True)


def _compact(width: int, seed: int, size: Size) -> Backbone:
    with seeded(seed):
        return Backbone(compact(width, size), size, True, partial(_compact, width, seed))


def _training_copy(original: nn.Module) -> nn.Module:
    """Layers that the user froze stay in eval mode, so that their statistics stay put."""
    module = copy.deepcopy(original).cpu().float()
    if not module.training:
        module.train()
    for layer in module.modules():
        weights = list(layer.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            layer.eval()
    return module


def _from_timm(name: str, seed: int, size: Size | None, download: bool = True) -> Backbone:
    import timm

    architecture, _, tag = name.partition(".")
    known = timm.list_pretrained() if tag else timm.list_models()
    if name not in known:
        close = get_close_matches(name, known, n=3)
        hint = f" Close names: {', '.join(close)}" if close else ""
        raise InvalidValueError(f"timm has no model {name!r}.{hint}")
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {}
    sized = bool(config and config.fixed_input_size)
    if size and sized:
        options["img_size"] = size[0] if size[0] == size[1] else size
    try:
        with seeded(seed):
            module = timm.create_model(name, download and bool(tag), num_classes=0, **options)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, OSError, RuntimeError, TypeError) as error:
        at_size = f" for {size[0]}×{size[1]} images" if size else ""
        raise InvalidValueError(f"timm could not build {architecture}{at_size}: {error}") from error
    native = size or (config.input_size[1:] if config else (224, 224))
    rebuild = partial(_from_timm, name, seed) if sized else None
    return Backbone(module, native, channels_last=True, rebuild=rebuild)
