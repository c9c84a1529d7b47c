"""Prompts for a generative model. Images go through its tower once, and are stored as tokens."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.chat import is_chat
from streamcl.core.devices import download, upload
from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.prompt import Prompt
from streamcl.core.shape import Shape
from streamcl.core.state import Counters
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.generation.loading import SEEING_TYPES
from streamcl.networks.generation.model import LanguageModel
from streamcl.networks.generation.prices import (
    at_lengths,
    tower_flops,
    trace_language_model,
    without_padding,
)
from streamcl.networks.prompt_tokens import PromptReader
from streamcl.networks.tokens import PADDING
from streamcl.networks.trace import Trace
from streamcl.samples.frames import from_frame, from_row
from streamcl.samples.kind import INPUTS, Encoded, Fields, InputKind
from streamcl.samples.pixels import as_pixels, conform

#: Stored: the answer's ids, and the tower's output.
ANSWER, SEEN = "answer", "seen"
#: In a collated batch: each projected position, the token due there, and the encoder's columns.
PLACES, NEXT, ENCODED = "places", "next", "encoded"
#: Likewise the encoder's and the decoder's positions that are no padding.
REAL = ("real_encoded", "real_decoded")
_HALF_MAX = 65_504


class Prompts(InputKind):
    name, noun, dtype, fixed_shapes, buckets = "prompts", "prompt", torch.int32, False, 4

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.model, self.reader = parts_of(backbone)
        self.totals = self.tables["lengths"] = Counters(
            "samples", "prompt", "answer", "longest_prompt", "longest_answer"
        )
        self.normalisation, self.image_flops = backbone.normalisation, 0
        #: Whether each length needs a trace of its own, so that batches are padded to a few.
        self.is_stepped = False
        if side := self.model.side:
            self.image_flops = tower_flops(self.model, side)
            tokens = self.reader.max_images * self.model.image_tokens
            width = self.model.model.get_input_embeddings().embedding_dim
            self.fields[SEEN] = torch.float16, Shape(tokens, width, 1)

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, str | Prompt) or is_chat(x)

    @staticmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace:
        model, reader = parts_of(backbone)
        return trace_language_model(model, reader.length, reader.answer_tokens, rows)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        """One record, of its ids and its images."""
        if not Prompts.recognises(given := from_row(x, of_text=True)):
            raise InvalidTypeError(
                "a prompt is a string, a list of messages or a streamcl.Prompt, "
                f"not {type(x).__name__}"
            )
        (model, reader), prompt = parts_of(backbone), Prompt.of(given)
        if len(prompt.images) > reader.max_images:
            raise InvalidValueError(
                f"the prompt has {len(prompt.images)} images, and max_images is {reader.max_images}"
                if model.side
                else f"this {model.model.config.model_type} backbone takes no images; choose a "
                f"vision-language model of the type {' or '.join(SEEING_TYPES)}"
            )
        ids, cut = reader.prompt(prompt.turns, len(prompt.images))
        shape = Shape(model.side, model.side, 3)
        pixels = np.array([conform(as_pixels(image), shape) for image in prompt.images], np.uint8)
        return _record(ids, pixels.reshape(len(pixels), *shape)), cut

    @staticmethod
    def rows(xs: Iterable[Any]) -> Iterable[Any]:
        return from_frame(xs, of_text=True)

    def card(self) -> dict[str, Any]:
        images = {"image_size": self.model.side, "do_image_splitting": False}
        return {"max_tokens": self.reader.max_tokens} | (images if self.model.side else {})

    def adopt(self, trace: Trace) -> None:
        self.is_stepped = bool(trace.exact)

    def as_read(self, stored: np.ndarray) -> np.ndarray:
        return _record(stored, np.zeros((0, 0, 0, 3), np.uint8))

    def describe(self, shape: Shape) -> str:
        return f"prompts of {self.shape.height} tokens"

    def prediction_rows(self) -> int:
        return self._rows_for(self.shape.height, 2**14, 2**15)

    def prepare(self, batch: Tensor) -> Tensor:
        return batch.long()

    def arrival_flops(self, values: np.ndarray) -> int:
        return len(values["pixels"]) * self.image_flops

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        values, totals = sample.fields[INPUTS], self.totals
        totals.samples += 1
        for name, ids in (("prompt", values["ids"]), ("answer", sample.fields[ANSWER])):
            length, longest = np.count_nonzero(ids != PADDING), getattr(totals, f"longest_{name}")
            getattr(totals, name)[...] += length
            longest[...] = max(longest, length, 2)
        seen = {SEEN: download(self._seen(values))[..., None]} if self.fields else {}
        return sample.fields | {INPUTS: values["ids"]} | seen

    def lengths(self, batch: Fields) -> Tensor:
        return (torch.cat([batch[INPUTS], batch[ANSWER]], 1) != PADDING).flatten(1).sum(1)

    def collated(self, batch: Fields) -> Fields:
        """It reads the device once. A decoder gets each answer but its last token."""
        ids = download(torch.cat([batch[INPUTS], batch[ANSWER]], 1).flatten(1))
        prompts, answers = map(_unpadded, np.split(ids, [self.shape.height], 1))
        has_encoder = self.model.has_encoder
        starts = [np.array([self.model.start])] * len(ids) if has_encoder else prompts
        rows = [np.append(*pair)[:-1] for pair in zip(starts, answers, strict=True)]
        widths = self._widths(has_encoder * max(map(len, prompts)), max(map(len, rows)))
        decoded = _padded(rows, widths[1])
        encoded = _padded(prompts, widths[0]) if has_encoder else decoded[:, :0]
        places = [
            row * decoded.shape[1] + len(start) - 1 + np.arange(len(answer))
            for row, (start, answer) in enumerate(zip(starts, answers, strict=True))
        ]
        real = [part != PADDING for part in (encoded, decoded)]
        if encoded.shape == decoded.shape:  # A layer's input is told by its shape alone.
            real = [real[0] | real[1]] * 2
        arrays = {
            **dict(zip(REAL, map(np.flatnonzero, real), strict=True)),
            INPUTS: np.hstack([encoded, decoded]),
            ENCODED: encoded,
            PLACES: np.concatenate(places),
            NEXT: np.concatenate(answers).astype(np.int64),
        }
        return {**batch, **{name: upload(array, self.device) for name, array in arrays.items()}}

    def priced(self, trace: Trace, batch: Fields) -> Trace:
        (rows, length), split = batch[INPUTS].shape, batch[ENCODED].shape[1]
        tokens = len(batch[NEXT]) * trace.rows / rows
        whole = at_lengths(trace, split, length - split, tokens, self.model.token_flops)
        if self.is_stepped:
            return whole
        sides = zip((split, length - split), REAL, strict=True)
        padded = [(rows * side - len(batch[real])) * trace.rows // rows for side, real in sides]
        return without_padding(whole, padded)

    def longest(self, trace: Trace) -> Trace:
        return self._at(trace, int(self.totals.longest_prompt), int(self.totals.longest_answer))

    def typical(self, trace: Trace) -> Trace:
        """A batch of samples of the mean length so far."""
        samples = max(1, int(self.totals.samples))
        return self._at(trace, int(self.totals.prompt) / samples, int(self.totals.answer) / samples)

    def _at(self, trace: Trace, prompt: float, answer: float) -> Trace:
        encoded, decoded = (prompt, answer) if self.model.has_encoder else (0, prompt + answer - 1)
        tokens, token_flops = trace.rows * answer, self.model.token_flops
        return (
            at_lengths(trace, *self._widths(encoded, decoded), tokens, token_flops)
            if prompt
            else trace
        )

    def _widths(self, encoded: float, decoded: float) -> tuple[Any, Any]:
        if not self.is_stepped:
            return encoded, decoded
        prompt, answer = self.shape.height, self.reader.answer_tokens
        limit = answer if self.model.has_encoder else prompt + answer
        return min(_step_above(encoded), prompt), min(_step_above(decoded), limit)

    def features(self, backbone: nn.Module, batch: Fields) -> Tensor:
        seen = batch[SEEN][..., 0] if self.fields else None
        ids, real = (
            self.prepare(batch[INPUTS]),
            [batch[name] for name in REAL if not self.is_stepped],
        )
        return backbone(ids, batch[ENCODED].shape[1], batch[PLACES], seen, real)

    def generate(self, backbone: Any, inputs: list[np.ndarray]) -> list[str]:
        """In groups of like length, so that little of the work is padding."""
        prompts = _unpadded(np.array([values["ids"].ravel() for values in inputs]))
        order, texts = np.argsort(list(map(len, prompts)), kind="stable"), [""] * len(inputs)
        size = 1 if len(order) > 1 and backbone.reads_padding else self._rows_for(1, 32, 256)
        for rows in np.array_split(order, math.ceil(len(order) / size)):
            ids = _padded([prompts[row] for row in rows], first=not self.model.has_encoder)
            # Autocast to bf16 refuses to join float16 tensors.
            seen = [self._seen(inputs[row]).float() for row in rows] if self.fields else None
            answers = backbone.write(
                upload(ids, self.device), seen and torch.stack(seen), self.reader.answer_tokens
            )
            for row, answer in zip(rows, answers, strict=True):
                texts[row] = self.reader.text(answer)
        return texts

    @torch.no_grad()
    def _seen(self, values: np.ndarray) -> Tensor:
        """Tokens × width, with zeros for the images that it lacks."""
        dtype, shape = self.fields[SEEN]
        seen = torch.zeros(shape[:2], dtype=dtype, device=self.device)
        if len(values["pixels"]):
            mean, std = self.normalisation
            pixels = ((values["pixels"] / 255 - mean) / std).astype(np.float32)
            tokens = self.model.look(upload(pixels, self.device).permute(0, 3, 1, 2)).flatten(0, 1)
            seen[: len(tokens)] = tokens.float().clamp(-_HALF_MAX, _HALF_MAX)
        return seen


def parts_of(backbone: Backbone) -> tuple[LanguageModel, PromptReader]:
    assert isinstance(backbone.module, LanguageModel)
    assert isinstance(backbone.reader, PromptReader)
    return backbone.module, backbone.reader


def _record(ids: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    form = [("ids", np.int32, ids.shape), ("pixels", np.uint8, pixels.shape)]
    return np.array((ids, pixels), form)


def _unpadded(rows: np.ndarray) -> list[np.ndarray]:
    return [row[row != PADDING] for row in rows]


def _step_above(length: float) -> int:
    """There are four steps to each doubling."""
    step = 2 ** max(2, math.ceil(length).bit_length() - 3)
    return math.ceil(length / step) * step


def _padded(rows: list[np.ndarray], width: int = 0, first: bool = False) -> np.ndarray:
    # Attention over one token takes other operators than those that were priced.
    padded = np.full((len(rows), max(2, width, *map(len, rows))), PADDING, np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[slice(-len(row), None) if first else slice(len(row))] = row
    return padded
