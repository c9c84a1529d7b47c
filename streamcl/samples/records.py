"""Dicts in which some fields are texts for a text backbone, and the others are features.

A sample is held as each text's token ids, and then the other fields' columns.
"""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.tokens import PADDING
from streamcl.networks.trace import Trace
from streamcl.samples.columns import columns_for
from streamcl.samples.features import ENTRY, names_in, read_features
from streamcl.samples.frames import from_row
from streamcl.samples.key_names import MAX_COMPARED, RenamedKeyError, near_match
from streamcl.samples.kind import INPUTS, Encoded, Fields, InputKind, KeptKind
from streamcl.samples.texts import Texts, trimmed
from streamcl.samples.values import Value, plain_features, restored, stored
from streamcl.samples.vectors import Dicts

#: The kind of an entry whose key is a token's id.
TOKEN = -1
#: A field that none of this many first samples had may well be misspelled.
CHECKED_AFTER = 100


class Records(KeptKind):
    name, noun, variant, observes = "features", "record", "records", True
    dtype, fixed_shapes, has_fields = torch.float64, False, True
    names_in = staticmethod(names_in)

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        assert backbone.native_size
        self.names, self.max_tokens = backbone.text_fields, backbone.native_size[0]
        self.texts = Texts(backbone, Shape(self.max_tokens, 1, 1), device)
        self.reach = self.texts.reach
        #: How many of a sample's values are token ids.
        self.tokens = len(self.names) * self.max_tokens
        self.table = Dicts(backbone, Shape(shape.height - self.tokens, 1, 1), device)
        self.table.columns.reads_words[...] = False  # Prose would take every column.
        self.buffers, self.tables = self.table.buffers, self.table.tables
        self.key_names = self.table.key_names
        self._absent = set(self.names)
        #: Of one text's features. Its owner knows it from the trace.
        self.width = 0

    @staticmethod
    def recognises(x: object) -> bool:
        return Dicts.recognises(x)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        if not isinstance(x := from_row(x), Mapping):
            raise InvalidTypeError(
                f"this learner takes dicts, with texts in {', '.join(backbone.text_fields)}; "
                f"not {type(x).__name__}"
            )
        assert backbone.native_size
        others, cut = plain_features(x), False
        tokens = np.zeros((len(backbone.text_fields), backbone.native_size[0]), ENTRY)
        tokens["key"], tokens["kind"] = PADDING, TOKEN
        for row, name in zip(tokens, backbone.text_fields, strict=True):
            if text := _as_text(others.pop(name, "")):
                ids, is_cut = Texts.read(text, backbone)
                row["key"], cut = ids.ravel(), cut or is_cut
        return np.concatenate([tokens.ravel(), read_features(others)]), cut

    @staticmethod
    def size_for(first: np.ndarray, max_features: int | None) -> Size:
        others = first[first["kind"] != TOKEN]
        return len(first) - len(others) + (max_features or columns_for(others)), 1

    @staticmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace:
        """Its `at` gives the price of one text."""
        assert backbone.native_size
        one, texts = Texts.trace(backbone, backbone.native_size, rows), len(backbone.text_fields)
        return replace(
            one.of_passes([one] * texts),
            input_shape=Shape(*size, 1),
            feature_width=texts * (one.feature_width - one.input_shape.height) + size[0],
        )

    def priced(self, trace: Trace, batch: Fields) -> Trace:
        texts = (trimmed(ids) for ids in self._texts(batch[INPUTS]) if (ids != PADDING).any())
        return trace.of_passes([trace.at(ids.shape[1]) for ids in texts])

    def describe(self, shape: Shape) -> str:
        return f"records of {len(self.names)} texts and {self.table.shape.height} features"

    def prediction_rows(self) -> int:
        return self._rows_for(self.reach.one_pass, 2**11, 2**15)

    @property
    def frozen_values(self) -> int:
        return self.tokens

    def count_columns(self, feature_width: int) -> int:
        self.width = (feature_width - self.table.shape.height) // len(self.names)
        return self.table.shape.height

    def column_features(self, raw: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        return self.table.prepare(raw)

    def traced_parts(self, backbone: nn.Module, *given: Tensor) -> tuple[Tensor, Tensor]:
        return self.traced_features(backbone, *given), self.table.prepare(given[0])

    def prepare(self, batch: Tensor) -> Tensor:
        return self.table.prepare(batch[:, self.tokens :])

    def features(self, backbone: nn.Module, batch: Fields) -> Tensor:
        """Of the texts alone, as samples × texts × width. A missing one's are zeros."""
        found = []
        for ids in self._texts(batch[INPUTS]):
            present = (ids != PADDING).any(1)
            found.append(torch.zeros(len(ids), self.width, device=self.device))
            if present.any():
                found[-1][present] = backbone(trimmed(ids[present])).float()
        return torch.stack(found, 1)

    def card(self) -> dict[str, Any]:
        return self.table.card() | {"text_fields": self.names} | self.texts.card()

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        ids, examples = self.reach.example(), {}
        for place in range(len(self.names)):
            examples[f"input_ids_{place}"] = ids.clone(), 2
            examples[f"attention_mask_{place}"] = ids.clone(), 2
        return self.table.onnx_examples() | examples

    def traced_features(self, backbone: nn.Module, *given: Tensor) -> Tensor:
        """`features`, from an exported graph's inputs."""
        found = []
        for ids, mask in zip(given[1::2], given[2::2], strict=True):
            present = mask.sum(1, keepdim=True) > 0
            found.append(backbone(ids.where((mask > 0) | ~present, PADDING)) * present)
        return torch.stack(found, 1)

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        ids, others = np.split(sample.fields[INPUTS], [self.tokens])
        firsts = ids["key"][:: self.max_tokens]
        self._absent -= {name for name, id in zip(self.names, firsts, strict=True) if id != PADDING}
        placed = self.table.columns.observe(others)
        if self.table.columns.samples == CHECKED_AFTER and self._absent:
            warnings.warn(
                f"none of the last records had a text in {', '.join(sorted(self._absent))}; "
                "check the spelling of text_fields",
                stacklevel=2,
            )
        return sample.fields | {INPUTS: _joined(ids, placed)}

    def reduced(self, values: np.ndarray) -> np.ndarray:
        ids, others = np.split(values, [self.tokens])
        return _joined(ids, self.table.reduced(others))

    def is_brief(self, values: np.ndarray) -> bool:
        return all(
            map(self.texts.is_brief, values["key"][: self.tokens].reshape(-1, self.max_tokens))
        )

    def fields_of(self, x: object, values: np.ndarray) -> list[Any]:
        return list(dict.fromkeys([*self.names, *self.table.fields_of(x, values)]))

    def fields_among(self, inputs: list[np.ndarray]) -> list[Any]:
        others = self.table.fields_among([values[self.tokens :] for values in inputs])
        return list(dict.fromkeys([*self.names, *others]))

    def owners(self, names: Sequence[Any], own: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        of_texts = np.arange(self.tokens) // self.max_tokens
        of_others = self.table.owners(names, own[self.tokens :])
        return lambda values: np.append(of_texts, of_others(values[self.tokens :]))

    def named_numbers(self, columns: np.ndarray) -> dict[str, float]:
        return self.table.named_numbers(columns)

    def example(self) -> Any:
        return self.table.example() | dict.fromkeys(self.names, "")

    def blank(self, values: np.ndarray) -> np.ndarray:
        tokens = np.zeros(self.tokens, ENTRY)
        tokens["key"], tokens["kind"] = PADDING, TOKEN
        return tokens

    def from_columns(self, stored: np.ndarray) -> np.ndarray:
        return np.concatenate([self.blank(stored), self.table.as_read(stored)])

    def columns_of(self, batch: Tensor) -> Tensor:
        return batch[:, self.tokens :].flatten(1)

    def erase(self, kept: np.ndarray) -> bool:
        return self.table.erase(kept)

    def check_question(self, names: tuple[Any, ...]) -> bool:
        """Its other keys do not make up for a text."""
        if absent := [name for name in self.names if name not in names]:
            strange = [n for n in names if n not in self.names and n not in self.table.key_names]
            if pair := near_match(strange[:MAX_COMPARED], absent):
                raise RenamedKeyError(*pair)
        return len(absent) < len(self.names) or self.table.check_question(names)

    def refresh(self) -> None:
        self.table.refresh()

    @staticmethod
    def source(x: object) -> bytes:
        fields = plain_features(from_row(x)).items()
        rows = [[key, stored(value)] for key, value in fields]
        return Texts.source(json.dumps(rows, ensure_ascii=False, separators=(",", ":")))

    @staticmethod
    def unpacked(packed: bytes) -> dict[Any, Any]:
        rows = json.loads(Texts.unpacked(packed))
        return {_as_key(key): restored(value) for key, value in rows}

    @staticmethod
    def prose(x: Any, backbone: Backbone) -> str:
        fields = plain_features(from_row(x))
        return max((_as_text(fields.get(name, "")) for name in backbone.text_fields), key=len)

    def batch_of(self, packed: Sequence[bytes]) -> np.ndarray:
        return np.array([np.concatenate(self._ids(one)) for one in packed])

    def excerpts(self, packed: Sequence[bytes], rng: Generator) -> np.ndarray:
        """Of one of each record's texts, the longer the likelier. One with none gets a blank."""
        rows = []
        for texts in map(self._ids, packed):
            lengths = np.array([np.count_nonzero(ids != PADDING) for ids in texts])
            ids = (
                texts[rng.choice(len(texts), p=lengths / lengths.sum())] if lengths.any() else None
            )
            rows.append(self.texts.excerpt(self.texts.of_words(".") if ids is None else ids, rng))
        return np.array(rows)

    def for_adapters(self, backbone: Backbone, shape: Shape) -> tuple[InputKind, KeptKind]:
        return self.texts.for_adapters(backbone, shape)[0], self

    def _ids(self, packed: bytes) -> list[np.ndarray]:
        fields, blank = self.unpacked(packed), np.full(self.texts.shape, PADDING, np.int32)
        texts = (_as_text(fields.get(name, "")) for name in self.names)
        return [self.texts.of_words(text) if text else blank for text in texts]

    def _texts(self, batch: Tensor) -> tuple[Tensor, ...]:
        return batch[:, : self.tokens].flatten(1).long().split(self.max_tokens, 1)


def as_text_fields(names: object) -> tuple[str, ...]:
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InvalidTypeError(
            f'text_fields must be a list of names, such as ["body"]: {names!r:.80}'
        )
    if len(set(names)) < len(names):
        raise InvalidValueError(f"text_fields names a field twice: {', '.join(names):.200}")
    return tuple(names)


def _as_text(value: Value) -> str:
    """pandas makes a number of a title such as 1984."""
    value = " ".join(value) if isinstance(value, tuple) else value
    return (value if isinstance(value, str) else f"{value:.17g}").strip()


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _joined(ids: np.ndarray, placed: np.ndarray) -> np.ndarray:
    return np.concatenate([ids["key"].reshape(-1, 1, 1), placed], dtype=np.float64)
