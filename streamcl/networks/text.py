"""Texts as token ids, and their features from an encoder, an encoder-decoder or a causal model."""

import json
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.networks.int8.encoders import Bert, can_quantise, is_quantising
from streamcl.networks.markup import skip_markup
from streamcl.networks.pooling import Pooling
from streamcl.networks.tokens import (
    DEFAULT_TOKENS,
    MAX_CHARACTERS_PER_TOKEN,
    MAX_TOKENS,
    PADDING,
    WHOLE_TOKENS,
)
from streamcl.networks.windows import Windows

#: How far padding may move a model's outputs, as a share of their length.
MAX_LEAK = 0.05


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidTypeError(f"this learner's backbone takes strings, not {type(text).__name__}")
    if not (text := text.strip()):
        raise InvalidValueError("the text is empty")
    return text


class TextReader:
    def __init__(self, tokenizer_json: str, max_tokens: int, unknown: int | None = None) -> None:
        """With the id of the `unknown` token, what the vocabulary lacks is spelled out."""
        from tokenizers import Tokenizer

        self.max_tokens, self.unknown = max_tokens, unknown
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(max_tokens)
        self.tokenizer.encode_special_tokens = True  # A "</s>" in the text stays text.

    def read(self, text: object) -> tuple[np.ndarray, bool]:
        """The ids as max_tokens × 1 × 1, and whether the text's end was cut off."""
        text = checked_text(text)
        start = text[: MAX_CHARACTERS_PER_TOKEN * self.max_tokens]
        # Half an emoji, as left by a careless cut, is a character that tokenizers refuses.
        encoding = self.tokenizer.encode(start := start.encode(errors="replace").decode())
        if self.unknown in encoding.ids:
            encoding = self.tokenizer.encode(self._spelled(start, encoding))
        if not encoding.ids:
            raise InvalidValueError("the text is empty")
        ids = np.full((self.max_tokens, 1, 1), PADDING, np.int32)
        ids[: len(encoding.ids), 0, 0] = encoding.ids
        return ids, bool(encoding.overflowing) or len(start) < len(text)

    def _spelled(self, text: str, encoding: Any) -> str:
        """An unknown character becomes its Unicode name, and a word that is too long, letters."""
        spans = {
            span
            for id, span in zip(encoding.ids, encoding.offsets, strict=True)
            if id == self.unknown
        }
        signs = {sign for start, end in spans for sign in text[start:end]}
        names = {
            ord(sign): f" {unicodedata.name(sign, hex(ord(sign))).lower()} "
            for sign in signs
            if self.unknown in self.tokenizer.encode(sign).ids
        }
        for start, end in sorted(spans, reverse=True):
            if (word := text[start:end].translate(names)) == text[start:end]:
                word = " ".join(word)
            text = text[:start] + word + text[end:]
        return text

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / "tokenizer.json"))


#: A reader holds no state, and takes more bytes than all else of a small learner.
reader_for = lru_cache(4)(TextReader)


class TextEncoder(nn.Module):
    windows: Windows | None = None

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model.train(), pooling
        model.config.get_text_config().use_cache = False
        if model.config.is_encoder_decoder:
            model.decoder = None  # With no prompt, its state is almost the same for every text.
        self.unadapted = unadapted_layers(model)
        self.can_quantise = can_quantise(model) and pooling.is_mean

    def example(self) -> Tensor:
        return torch.ones(1, 4, dtype=torch.int64)

    @torch.no_grad()
    def reads_padding(self) -> bool:
        """As a model does that mixes tokens with no mask."""
        ids, leaks = torch.arange(12)[None] % 7 + 4, False
        with suppress(Exception):  # The trace reports whatever stops it running.
            alone, padded = map(self.eval(), (ids, nn.functional.pad(ids, (0, 4), value=PADDING)))
            leaks = bool((alone - padded).norm() > MAX_LEAK * alone.norm())
        self.train()
        return leaks

    def block_of(self, weight: str) -> str:
        """A numbered layer, or else the model's own part, such as its embeddings."""
        numbered = re.match(r".*?\.\d+(?=\.)", weight)
        if numbered:
            return numbered[0]
        return ".".join(weight.split(".")[: 3 if self.model.config.is_encoder_decoder else 2])

    def token_flops(self) -> float:
        """Roughly, in a full window, and with a tenth more for the head."""
        tables = {layer.weight for layer in self.modules() if isinstance(layer, nn.Embedding)}
        weights, config = {*self.parameters()} - tables, self.model.config.get_text_config()
        width, layers = (getattr(config, name, 0) for name in ("hidden_size", "num_hidden_layers"))
        return 2.2 * (sum(map(torch.numel, weights)) + 2 * DEFAULT_TOKENS * width * layers)

    def forward(self, ids: Tensor) -> Tensor:
        return self.windows.pooled(self._encode, ids) if self.windows else self._encode(ids)

    def _encode(self, ids: Tensor) -> Tensor:
        if self.can_quantise and is_quantising():
            means = Bert.means(self.model, given := ids.numpy(), given != PADDING)
            return self.pooling.scaled(torch.from_numpy(means))
        config, real = self.model.config, ids != PADDING
        ids = ids.where(real, max(0, getattr(config, "pad_token_id", None) or 0))  # It may be -1.
        encoder = self.model.encoder if config.is_encoder_decoder else self.model
        hidden = encoder(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return self.pooling(hidden.float(), real)


def read_whole(
    description: dict[str, Any], max_tokens: int | None, affordable: float
) -> dict[str, Any]:
    """With no markup, no unknown tokens and, unless one pass reaches `max_tokens`, windows.

    Without a `max_tokens`, there are only as many as the `affordable` tokens fill.
    """
    most = description["most_tokens"]
    tokenizer, unknown, windows = _without_markup(
        description["tokenizer"], min(DEFAULT_TOKENS, most)
    )
    description = description | {"tokenizer": tokenizer, "unknown": unknown}
    tokens = min(WHOLE_TOKENS, windows.tokens_in(int(min(affordable, MAX_TOKENS) // windows.size)))
    if tokens <= windows.size if max_tokens is None else max_tokens <= most:
        return description
    return description | {"windows": list(windows), "tokens": tokens, "most_tokens": MAX_TOKENS}


@lru_cache(4)
def _without_markup(tokenizer_json: str, size: int) -> tuple[str, int | None, Windows]:
    from tokenizers import Tokenizer

    skip_markup(tokenizer := Tokenizer.from_str(tokenizer_json))
    model = json.loads(changed := tokenizer.to_str())["model"]
    unknown = model.get("unk_id") or tokenizer.token_to_id(model.get("unk_token") or "")
    tokenizer.no_padding()
    return changed, unknown, Windows.of(tokenizer, size)


def unadapted_layers(model: Any, *others: nn.Module) -> tuple[str, ...]:
    """Their names in a module that holds the transformers model as `model`."""
    fixed = set(others)
    if hasattr(model.config, "vision_config"):
        text = set(model.get_decoder().modules())
        fixed |= {layer for layer in model.modules() if text.isdisjoint(layer.modules())}
    for name, layer in model.named_modules():
        # A batch may miss an expert, and a mixer's fused kernel never calls its last layer.
        if name.endswith(".experts"):
            fixed.add(layer)
        elif hasattr(layer, "conv1d") and hasattr(layer, "out_proj"):
            fixed.add(layer.out_proj)
    return tuple(f"model.{name}" for name, layer in model.named_modules() if layer in fixed)
