"""A linear model on any number of keys, at a cost that follows the keys that are present.

Its outputs are added to the head's, and both learn from the same replayed batches: the wide part of
a wide and deep model (Cheng et al., 2016).
"""

import math
from typing import NamedTuple

import numpy as np

from streamcl.core.state import Part, State, drop_row
from streamcl.samples.features import FIELDS

#: A key may lie in any row of one bucket.
BUCKET_ROWS = 32
#: The table doubles once a bucket holds this many, so that it seldom has to turn a key out.
CROWDED = 26
#: A key, its count, its largest amount, its squared gradients and its field.
ROW_NBYTES = 21
#: AdaGrad's, and the variance of the Gaussian prior on a weight.
LEARNING_RATE, PRIOR_VARIANCE = 1.0, 8.0
#: A field's gain starts at the first, lies between the others, and moves by about this share.
GAINS, GAIN_RATE = (0.7, 0.03, 3.0), 0.06
#: For a key and a class: its products forward and backward, the prior, and the step.
FLOPS_PER_WEIGHT = 10
_PLAIN = ("wanted_buckets", "is_crowded", "has_numbers")
_BY_ROW = ("keys", "counts", "largest", "squares", "fields", "weights")


class Found(NamedTuple):
    """The known keys of some samples."""

    samples: np.ndarray
    rows: np.ndarray
    amounts: np.ndarray


class Vocabulary(Part):
    """A hash table that grows up to `max_nbytes`. From then on a new key replaces a rare one."""

    item = "vocabulary"
    arrays = (*_BY_ROW, "gains", "gain_squares")

    def __init__(self) -> None:
        self.max_nbytes = math.inf
        self.keys, self.counts = np.zeros(0, np.int64), np.zeros(0, np.int32)
        self.largest, self.squares = np.zeros(0, np.float32), np.zeros(0, np.float32)
        self.fields, self.weights = np.zeros(0, np.uint8), np.zeros((0, 0), np.float32)
        #: By field: a factor on its amounts, which scales the prior on its keys' weights.
        self.gains, self.gain_squares = (
            np.full(FIELDS, GAINS[0], np.float32),
            np.zeros(FIELDS, np.float32),
        )
        self.wanted_buckets, self.is_crowded, self.has_numbers = 0, False, False

    def nbytes(self, class_rows: int) -> int:
        table = self._buckets(class_rows) * self._bucket_nbytes(class_rows)
        return table + 2 * self.gains.nbytes

    @property
    def shifts(self) -> bool:
        """Whether merely seeing a sample may change outputs: by its amounts, or by evicting."""
        return self.has_numbers or len(self.keys) < self.wanted_buckets * BUCKET_ROWS

    @property
    def buckets(self) -> int:
        return len(self.keys) // BUCKET_ROWS

    @property
    def most_buckets(self) -> int:
        """That it may ask for."""
        return int(min(2 * self.max_nbytes / self._bucket_nbytes(0), 2**40))

    def plan_for(self, keys: int) -> bool:
        """Whether it wants more bytes, before it is shown this many keys. `grow` takes them."""
        wanted = max(self.wanted_buckets * (1 + self.is_crowded), math.ceil(4 * keys / BUCKET_ROWS))
        self.is_crowded = False
        if wanted > self.most_buckets and self.wanted_buckets:
            return False
        grows, self.wanted_buckets = wanted > self.wanted_buckets, wanted
        return grows

    def grow(self, class_rows: int) -> None:
        """More classes may leave room for fewer keys. The commonest stay."""
        class_rows = max(class_rows, self.weights.shape[1])
        if (size := self._buckets(class_rows) * BUCKET_ROWS, class_rows) == self.weights.shape:
            return
        rows = np.flatnonzero(self.counts) if size else np.zeros(0, np.int64)
        homes = self.keys[rows] % max(1, size // BUCKET_ROWS)
        order = np.lexsort((-self.counts[rows], homes))
        rows, homes = rows[order], homes[order]
        ranks = np.arange(len(rows)) - homes.searchsorted(homes)
        rows, places = rows[ranks < BUCKET_ROWS], (homes * BUCKET_ROWS + ranks)[ranks < BUCKET_ROWS]
        moved = {name: np.zeros(size, getattr(self, name).dtype) for name in _BY_ROW[:-1]}
        for name, table in moved.items():
            table[places] = getattr(self, name)[rows]
        weights = np.zeros((size, class_rows), np.float32)
        weights[places, : self.weights.shape[1]] = self.weights[rows]
        vars(self).update(moved, weights=weights)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """-1 for an unknown key."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        table = self.keys.reshape(-1, BUCKET_ROWS)
        homes = keys % len(table)
        rows = homes * BUCKET_ROWS + (table[homes] == keys[:, None]).argmax(1)
        return np.where(self.keys[rows] == keys, rows, -1)

    def observe(self, keys: np.ndarray, amounts: np.ndarray, fields: np.ndarray) -> np.ndarray:
        """Returns how often each key has now been seen."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64)
        rows = self.rows_of(keys)
        self.counts[rows[rows >= 0]] += self.counts[rows[rows >= 0]] < 2**30
        for place in np.flatnonzero(rows < 0).tolist():
            start = int(keys[place]) % self.buckets * BUCKET_ROWS
            counts = self.counts[start : start + BUCKET_ROWS]
            self.is_crowded |= bool(np.count_nonzero(counts) >= CROWDED)
            # Among equally rare keys, the new one's own bits choose.
            rarest = np.flatnonzero(counts == counts.min())
            rows[place] = row = start + rarest[(int(keys[place]) >> 40) % len(rarest)]
            self._clear(row)
            self.has_numbers |= not fields[place]
            self.keys[row], self.counts[row], self.fields[row] = keys[place], 1, fields[place]
        self.largest[rows] = np.maximum(self.largest[rows], np.abs(amounts))
        return self.counts[rows]

    def withdraw(self, keys: np.ndarray) -> None:
        """A key that no other sample had is erased, with its weights."""
        rows = (rows := self.rows_of(keys))[rows >= 0]
        np.subtract.at(self.counts, rows, 1)
        self._clear(rows[self.counts[rows] <= 0])

    def find(self, samples: np.ndarray, keys: np.ndarray, amounts: np.ndarray) -> Found:
        known = (rows := self.rows_of(keys)) >= 0
        rows, amounts = rows[known], amounts[known]
        return Found(
            samples[known], rows, np.copysign(np.log1p(abs(amounts)), amounts) / self.units(rows)
        )

    def units(self, rows: np.ndarray) -> np.ndarray:
        """An amount counts by its logarithm, over that of the key's largest, times its gain."""
        largest = np.maximum(self.largest[rows], np.float32(1e-30))
        return np.log1p(largest) / self.gains[self.fields[rows]]

    def outputs(
        self, found: Found, samples: int, classes: int, training: bool = False
    ) -> np.ndarray:
        """In training, a key that one sample alone has must not explain that sample away."""
        amounts = found.amounts * (self.counts[found.rows] > 1) if training else found.amounts
        outputs = np.zeros((samples, classes), np.float32)
        if len(found.rows):
            starts = np.flatnonzero(np.diff(found.samples, prepend=-1))
            terms = self.weights[found.rows, :classes] * amounts[:, None]
            outputs[found.samples[starts]] = np.add.reduceat(terms, starts)
        return outputs

    def step(self, found: Found, at_outputs: np.ndarray, is_fresh: np.ndarray) -> None:
        """From the gradient of a batch's mean loss. A key's samples share its prior among them."""
        if not len(found.rows):
            return
        self._step_gains(Found(*(part[is_fresh[found.samples]] for part in found)), at_outputs)
        order, (samples, classes) = found.rows.argsort(kind="stable"), at_outputs.shape
        rows = found.rows[order]
        terms = at_outputs[found.samples[order]] * (samples * found.amounts[order, None])
        terms += self.weights[rows, :classes] / (PRIOR_VARIANCE * self.counts[rows, None])
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        rows, gradients = rows[starts], np.add.reduceat(terms, starts)
        self.squares[rows] += np.einsum("ij,ij->i", gradients, gradients)
        rates = LEARNING_RATE / np.sqrt(self.squares[rows] + 0.1)
        self.weights[rows, :classes] -= rates[:, None] * gradients

    def _step_gains(self, found: Found, at_outputs: np.ndarray) -> None:
        """On samples in their first replay, so that learning by heart does not pay."""
        weights = self.weights[found.rows, : at_outputs.shape[1]]
        terms = np.einsum("ij,ij->i", weights, at_outputs[found.samples]) * found.amounts
        gradients = np.bincount(self.fields[found.rows], terms * len(at_outputs), FIELDS)
        (fields,) = gradients.nonzero()
        gradients, squares = gradients[fields], self.gain_squares[fields]
        self.gain_squares[fields] = squares = np.maximum(
            0.95 * squares + 0.05 * gradients**2, gradients**2 / 4
        )
        steps = GAIN_RATE * gradients / np.sqrt(squares + 1e-6)
        self.gains[fields] = np.clip(self.gains[fields] * np.exp(-steps), *GAINS[1:])

    def restart(self) -> None:
        """The rule has changed, so old gradients must not slow the new ones."""
        np.minimum(self.squares, 1, out=self.squares)

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.weights[:, into] = np.maximum(self.weights[:, into], self.weights[:, index])
        drop_row(self.weights.T, index)

    def state_dict(self) -> State:
        return super().state_dict() | {name: getattr(self, name) for name in _PLAIN}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({name: state[name].numpy().copy() for name in self.arrays})
        vars(self).update({name: state[name] for name in _PLAIN})

    def _clear(self, rows: np.ndarray | int) -> None:
        for name in _BY_ROW:
            getattr(self, name)[rows] = 0

    def _buckets(self, class_rows: int) -> int:
        return int(min(self.wanted_buckets, self.max_nbytes / self._bucket_nbytes(class_rows)))

    def _bucket_nbytes(self, class_rows: int) -> int:
        return BUCKET_ROWS * (ROW_NBYTES + 4 * max(class_rows, self.weights.shape[1]))
