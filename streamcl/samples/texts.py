"""Texts, held as a column of token ids and then padding."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.lengths import trace_text_backbone
from streamcl.networks.text import TextReader
from streamcl.networks.tokens import PADDING
from streamcl.networks.trace import Trace
from streamcl.samples.frames import from_frame, from_row
from streamcl.samples.kind import INPUTS, Fields, InputKind, KeptKind

#: Texts are predicted in groups of one length, rounded up to this. A GPU takes about as long for a
#: pass whatever its length, so it gets fewer groups.
LENGTH_STEP, GPU_LENGTH_STEP = 8, 64
Tokens = TypeVar("Tokens", np.ndarray, Tensor)


class Reach(NamedTuple):
    """The most tokens of a text, and of one pass."""

    whole: int
    one_pass: int

    @classmethod
    def of(cls, backbone: Backbone) -> Self:
        assert backbone.native_size
        whole, windows = backbone.native_size[0], getattr(backbone.module, "windows", None)
        return cls(whole, windows.size if windows else whole)

    def example(self) -> Tensor:
        """For an export. A graph that is traced on one window would never make a second."""
        length = 3 * self.one_pass if self.whole > self.one_pass else 6
        return torch.ones(2, min(self.whole, length), dtype=torch.int64)


class Texts(KeptKind):
    name, noun, dtype, fixed_shapes = "texts", "text", torch.int32, False
    has_words = True

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.reader, self.reach = backbone.reader, Reach.of(backbone)
        self.windows = getattr(backbone.module, "windows", None)

    def of_words(self, words: str) -> np.ndarray:
        assert isinstance(self.reader, TextReader)
        return self.reader.read(words)[0]

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, str)

    @staticmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace:
        return trace_text_backbone(backbone.module, size, rows)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        assert isinstance(backbone.reader, TextReader)
        return backbone.reader.read(from_row(x, of_text=True))

    @staticmethod
    def rows(xs: Iterable[Any]) -> Iterable[Any]:
        return from_frame(xs, of_text=True)

    def describe(self, shape: Shape) -> str:
        return f"texts of {self.shape.height} tokens"

    def prediction_rows(self) -> int:
        return self._rows_for(self.reach.one_pass, 2**13, 2**15)

    def prepare(self, batch: Tensor) -> Tensor:
        return batch.flatten(1).long()

    def card(self) -> dict[str, Any]:
        unknown = getattr(self.reader, "unknown", None)
        return {"max_tokens": self.shape.height} | ({} if unknown is None else {"unknown": unknown})

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        ids = self.reach.example()
        return {"input_ids": (ids, 2), "attention_mask": (ids.clone(), 2)}

    def from_onnx(self, *given: Tensor) -> Tensor:
        ids, mask = given
        return ids.where(mask > 0, PADDING)

    def reduced(self, values: np.ndarray) -> np.ndarray:
        step = LENGTH_STEP if self.device.type == "cpu" else GPU_LENGTH_STEP
        return trimmed(values[None], self.reach.one_pass if self.skips_padding else step)[0]

    def is_brief(self, values: np.ndarray) -> bool:
        return int(np.count_nonzero(values != PADDING)) <= self.reach.one_pass

    def collated(self, batch: Fields) -> Fields:
        return {**batch, INPUTS: trimmed(batch[INPUTS])}

    @staticmethod
    def source(x: object) -> bytes:
        return from_row(x, of_text=True).encode(errors="surrogatepass")

    @staticmethod
    def unpacked(packed: bytes) -> str:
        return packed.decode(errors="surrogatepass")

    @staticmethod
    def prose(x: Any, backbone: Backbone) -> str:
        return from_row(x, of_text=True)

    def batch_of(self, packed: Sequence[bytes]) -> np.ndarray:
        return trimmed(np.array([self.of_words(self.unpacked(one)) for one in packed]))

    def excerpts(self, packed: Sequence[bytes], rng: Generator) -> np.ndarray:
        return np.array([self.excerpt(self.of_words(self.unpacked(one)), rng) for one in packed])

    def excerpt(self, ids: np.ndarray, rng: Generator) -> np.ndarray:
        """Of a long text, one window's worth from anywhere in it."""
        size, length = self.reach.one_pass, np.count_nonzero(ids != PADDING)
        if length <= size:
            return ids[:size]
        assert self.windows
        _, lead, tail = self.windows
        body = ids[lead + rng.integers(length - size + 1) :][: self.windows.body]
        return np.concatenate([ids[:lead], body, ids[length - tail : length]])

    def for_adapters(self, backbone: Backbone, shape: Shape) -> tuple[InputKind, KeptKind]:
        return Excerpts(backbone, shape, self.device), self


class Excerpts(Texts):
    """What adapters train on. A batch holds texts of like length, so that little is padding."""

    buckets = 4

    def lengths(self, batch: Fields) -> Tensor:
        return (batch[INPUTS].flatten(1) != PADDING).sum(1)


def trimmed(batch: Tokens, step: int = 1) -> Tokens:
    """Padded only to its longest text, rounded up to `step`. It reads the device."""
    longest = int((batch != PADDING).any(0).sum())
    # Attention over one token takes other operators than those that were priced.
    return batch[:, : -(-max(longest, 2) // step) * step]
