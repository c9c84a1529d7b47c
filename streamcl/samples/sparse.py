"""Feature dicts with any number of keys, categories and words.

The network has a column for each number and for the common categories. Every category
and word, and any number that finds no column, is also a token, which the vocabulary weighs. A slot
holds the columns and then the tokens, each in the bytes of two values.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.jit import compiled
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.networks.catalog import Backbone
from streamcl.networks.text import checked_text
from streamcl.rules.vocabulary import Found, embed
from streamcl.samples.columns import columns_for
from streamcl.samples.features import CATEGORY, ENTRY, NUMBER, WORD, read_features
from streamcl.samples.frames import from_frame, from_row
from streamcl.samples.kind import INPUTS, Encoded, Fields
from streamcl.samples.vectors import Dicts
from streamcl.samples.vocabulary import Vocabulary

#: A key of 0 is padding.
TOKEN = np.dtype(
    [("key", "i8"), ("amount", "f4"), ("field", "i2"), ("kind", "i1"), ("has_column", "?")]
)
#: Slots have room for the tokens of this share of the samples, so one long text costs no others
#: their place. A sample with no more than `ALWAYS_HELD` is cut only by the cap.
HELD_SHARE, ALWAYS_HELD = 0.9, 32
#: Under a tight cap, a slot's tokens take at most this share of what the vocabulary may.
SLOT_SHARE = 1 / 128
#: Categories leave this share of the columns to numbers that come later.
KEPT_FOR_NUMBERS = 1 / 6
#: A category takes a column once it has recurred, and is in this share of the samples.
COMMON_SHARE = 1 / 50
#: While most columns are free, it is enough to have come more often than this.
RARE_COUNT = 3
#: The network is widened once the samples that call for it lead by this many.
MAX_STRAIN = 8
_NO_TOKENS = np.zeros(0, TOKEN)


class _Lengths(Part):
    """How many samples have needed room for each power of two of tokens."""

    arrays = ("counts", "granted", "strain", "strained_at")

    def __init__(self) -> None:
        self.counts, self.granted = np.zeros(32, np.int64), np.zeros((), np.int64)
        #: By how many the samples that call for more columns lead the others, as of the last one.
        self.strain, self.strained_at = np.zeros((), np.int64), np.zeros((), np.int64)

    def room_for(self, tokens: int, max_nbytes: float) -> int:
        room = int(min(_rounded(tokens), max(1, max_nbytes / TOKEN.itemsize)))
        if room > max(int(self.granted), ALWAYS_HELD):
            usual = self.counts.cumsum().searchsorted(HELD_SHARE * self.counts.sum())
            room = min(room, max(ALWAYS_HELD, 2 ** int(usual)))
        return max(room, int(self.granted))

    def observe(self, tokens: int, max_nbytes: float) -> None:
        self.granted[...] = self.room_for(tokens, max_nbytes)
        self.counts[(tokens - 1).bit_length()] += 1


class SparseDicts(Dicts):
    variant, fixed_shapes, pads, word_power = "sparse dicts", False, True, -0.5
    vocabulary: Vocabulary

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.width, self.vocabulary, self.held = shape.height, Vocabulary(), _Lengths()
        self.tables |= {"vocabulary": self.vocabulary, "token_counts": self.held}

    def slot_shape(self, values: np.ndarray) -> Shape:
        if not (tokens := self.count_tokens(values)):
            return self.shape
        room = self.held.room_for(tokens, SLOT_SHARE * self.vocabulary.max_nbytes)
        return Shape(self.width + 2 * room, 1, 1)

    def count_tokens(self, values: np.ndarray) -> int:
        """That it will have, once its numbers have taken the free columns."""
        if (columns := self.columns).is_as_last(values):
            return 0
        entries = columns.decoded(values)
        numbers = entries["key"][entries["kind"] == NUMBER].tolist()
        homeless = sum(key not in columns.places for key in numbers)
        return (
            len(entries) - len(numbers) + max(0, homeless - len(columns.keys) + int(columns.taken))
        )

    def most_tokens(self) -> int:
        return int(self.held.granted)

    def observe(self, sample: Encoded) -> dict[str, np.ndarray]:
        columns, values = self.columns, sample.fields[INPUTS]
        if columns.is_as_last(values):
            return super().observe(sample)
        columns.note_codes(values)
        entries, own = columns.decoded(values), len(columns.keys)
        columns.admit(entries["key"][entries["kind"] == NUMBER], own)
        if len(tokens := self._split(entries)[1]):
            # A word's own largest amount must not undo the share that its text gives it.
            largest = np.where(tokens["kind"] == NUMBER, tokens["amount"], 1)
            seen = self.vocabulary.observe(tokens["key"], largest, tokens["field"])
            for least, most_taken in (
                (max(1, COMMON_SHARE * int(columns.samples)), own - int(KEPT_FOR_NUMBERS * own)),
                (RARE_COUNT, own // 2),
            ):
                recurs = (seen > least) & (tokens["kind"] == CATEGORY)
                columns.admit(tokens["key"][recurs], most_taken)
            self.held.observe(len(tokens), SLOT_SHARE * self.vocabulary.max_nbytes)
        dense, tokens = self._split(entries)
        held = _joined(columns.observe(dense), tokens[: self.most_tokens()])
        return sample.fields | {INPUTS: held}

    def outgrown_by(self, values: np.ndarray) -> int:
        """One odd sample must not widen every slot, so most of the latest have to call for it."""
        columns, held = self.columns, self.held
        if (wanted := columns_for(values)) <= self.width:
            return 0
        tokens = self._split(columns.decoded(values))[1]
        if not len(tokens) or wanted <= most_wanted(self.width, NUMBER not in tokens["kind"]):
            return 0
        samples, last = int(columns.samples), int(held.strained_at)
        strain = max(0, int(held.strain) - (samples - last - 1)) + 1
        held.strain[...], held.strained_at[...] = strain, samples
        return wanted * (strain >= min(MAX_STRAIN, samples / 2))

    def reduced(self, values: np.ndarray) -> np.ndarray:
        if (columns := self.columns).is_as_last(values):
            return columns.placed(values)
        dense, tokens = self._split(columns.decoded(values))
        return _joined(columns.placed(dense), tokens, _rounded(len(tokens)))

    def as_read(self, stored: np.ndarray) -> np.ndarray:
        tokens = stored.ravel()[self.width :].view(TOKEN)
        tokens, dense = tokens[tokens["key"] != 0], super().as_read(stored)
        entries = np.zeros(len(tokens), ENTRY)
        for name in ("key", "kind", "field"):
            entries[name] = tokens[name]
        entries["value"] = np.where(tokens["kind"] == NUMBER, tokens["amount"], 1)
        return np.concatenate([dense[~np.isin(dense["key"], tokens["key"])], entries])

    def withdraw(self, batch: Fields) -> None:
        self.vocabulary.withdraw(self._tokens(download(batch[INPUTS]))[1]["key"])

    def prepare(self, batch: Tensor) -> Tensor:
        return super().prepare(batch[:, : self.width])

    def found(self, batch: Tensor) -> Found | None:
        if batch.shape[1] == self.width:
            return None
        samples, tokens = self._tokens(download(batch))
        return self.vocabulary.find(samples, tokens["key"], tokens["amount"])

    def with_tokens(self, embeddings: np.ndarray, batch: Tensor) -> np.ndarray:
        """Recurring tokens that have no column are hashed into those that the network leaves."""
        if batch.shape[1] == self.width:
            return embeddings
        samples, tokens = self._tokens(download(batch))
        samples, tokens = samples[~tokens["has_column"]], tokens[~tokens["has_column"]]
        found = self.vocabulary.find(samples, tokens["key"], tokens["amount"])
        state, own, flat = self.vocabulary.state(), len(self.columns.keys), embeddings.flatten()
        compiled(embed)(state, found, len(found.rows), flat, own, self.width)
        return flat.reshape(embeddings.shape)

    def card(self) -> dict[str, Any]:
        """A token with no column gets an input after the columns' own, before the unread ones."""
        own, extra = self.columns.keys, self._keys_without_columns()
        if not len(extra):
            return super().card()
        standardisation = np.insert(download(self.standardisation), [len(own)] * len(extra), 0, 1)
        return super().card() | {
            "features": self.width + len(extra),
            "standardisation": standardisation.tolist(),
            "column_hashes": list(map(str, [*own.tolist(), *extra.tolist()])),
            "first_shared_column": len(own) + len(extra),
        }

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        """The network has never seen a value in its last columns, and so ignores any."""
        width = self.width + len(self._keys_without_columns())
        return {"features": (torch.zeros(2, width, dtype=self.dtype), 1)}

    def traced_outputs(self, classes: int, *given: Tensor) -> Tensor | None:
        vocabulary, keys = self.vocabulary, [*self.columns.keys, *self._keys_without_columns()]
        rows = vocabulary.rows_of(np.array(keys))
        if not len(places := np.flatnonzero((rows >= 0) & np.not_equal(keys, 0))):
            return None
        rows = rows[places]
        weights = vocabulary.weights[rows, :classes] / vocabulary.units(rows)[:, None]
        amounts = given[0][:, upload(places, self.device)].float()
        amounts = torch.where(amounts.isnan(), 0, amounts)
        return (amounts.sign() * amounts.abs().log1p()) @ upload(weights, self.device)

    def _keys_without_columns(self) -> np.ndarray:
        return np.setdiff1d(self.vocabulary.keys[self.vocabulary.counts > 0], self.columns.keys)

    def _split(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries that have a column, and the tokens. Words count for less in a long text."""
        has_column = np.array([key in self.columns.places for key in entries["key"].tolist()], bool)
        is_token = ~has_column | (entries["kind"] != NUMBER)
        if not is_token.any():
            return entries, _NO_TOKENS
        tokens = np.zeros(len(entries), TOKEN)
        for name in ("key", "kind", "field"):
            tokens[name] = entries[name]
        tokens["amount"], tokens["has_column"] = entries["value"], has_column
        if words := np.count_nonzero(is_word := entries["kind"] == WORD):
            tokens["amount"][is_word] = words**self.word_power
            entries = entries.copy()
            entries["value"][is_word] = words**self.word_power
        return entries[has_column], tokens[is_token]

    def _tokens(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A batch's tokens without the padding, and the sample of each."""
        tokens = batch.reshape(len(batch), batch.shape[1])[:, self.width :].copy().view(TOKEN)
        samples, places = tokens["key"].nonzero()
        return samples, tokens[samples, places]


class Words(SparseDicts):
    """Texts that are learned from scratch, each as a dict with that one text."""

    name, noun, variant, has_fields = "texts", "text", "words", False

    @staticmethod
    def recognises(x: object) -> bool:
        return isinstance(x, str)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        return read_features({"text": checked_text(from_row(x, of_text=True))}), False

    @staticmethod
    def rows(xs: Iterable[Any]) -> Iterable[Any]:
        return from_frame(xs, of_text=True)

    def example(self) -> Any:
        return None

    @staticmethod
    def bins_for(values: np.ndarray) -> int:
        return 0

    @staticmethod
    def names_in(x: object) -> tuple[Any, ...]:
        return ()


def most_wanted(width: int, has_room: bool) -> int:
    """The columns that a sample may call for with no strain. With room, each number has one."""
    return 2 * width - 1 if has_room else width


def _rounded(tokens: int) -> int:
    return tokens and 2 ** (tokens - 1).bit_length()


def _joined(placed: np.ndarray, tokens: np.ndarray, room: int = 0) -> np.ndarray:
    padding = np.zeros(2 * max(0, room - len(tokens)))
    return np.concatenate([placed.ravel(), tokens.view(np.float64), padding]).reshape(-1, 1, 1)
