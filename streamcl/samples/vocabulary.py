"""A linear model on any number of keys, at a cost that follows the keys that are present.

Its outputs are added to the head's, and both learn from the same replayed batches: the wide part of
a wide and deep model (Cheng et al., 2016).
"""

import math

import numpy as np

from streamcl.core.jit import compiled
from streamcl.core.state import Part, State, drop_row
from streamcl.rules import vocabulary as rules
from streamcl.rules.arrays import gathered
from streamcl.rules.vocabulary import BUCKET_ROWS, GAINS, Found, VocabularyState
from streamcl.samples.features import FIELDS

#: A key, its count, its largest amount, its squared gradients and its field.
ROW_NBYTES = 21
#: For a key and a class: its products forward and backward, the prior, and the step.
FLOPS_PER_WEIGHT = 10
_PLAIN = ("wanted_buckets", "is_crowded", "has_numbers")
_BY_ROW = ("keys", "counts", "largest", "squares", "fields", "weights")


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

    def state(self) -> VocabularyState:
        return gathered(VocabularyState, self, class_rows=self.weights.shape[1], field_count=FIELDS)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """-1 for an unknown key."""
        rows = np.empty(len(keys), np.int64)
        compiled(rules.rows_of)(self.state(), keys.astype(np.int64), len(keys), rows)
        return rows

    def observe(self, keys: np.ndarray, amounts: np.ndarray, fields: np.ndarray) -> np.ndarray:
        """Returns how often each key has now been seen."""
        rows = np.zeros(len(keys), np.int64)
        if not len(self.keys):
            return rows
        given = keys.copy(), amounts.astype(np.float32), fields.astype(np.uint8)
        crowded, numbers = compiled(rules.observe_keys)(self.state(), *given, len(keys), rows)
        self.is_crowded, self.has_numbers = self.is_crowded or crowded, self.has_numbers or numbers
        return self.counts[rows]

    def withdraw(self, keys: np.ndarray) -> None:
        """A key that no other sample had is erased, with its weights."""
        rows = (rows := self.rows_of(keys))[rows >= 0]
        np.subtract.at(self.counts, rows, 1)
        self._clear(rows[self.counts[rows] <= 0])

    def find(self, samples: np.ndarray, keys: np.ndarray, amounts: np.ndarray) -> Found:
        known = (rows := self.rows_of(keys)) >= 0
        found = Found(samples[known], rows[known], amounts[known])
        compiled(rules.weigh_amounts)(self.state(), found, len(found.rows))
        return found

    def units(self, rows: np.ndarray) -> np.ndarray:
        """What the logarithm of each one's amount is divided by."""
        state = self.state()
        return np.array([rules.unit_of(state, row) for row in rows], np.float32)

    def outputs(
        self, found: Found, samples: int, classes: int, training: bool = False
    ) -> np.ndarray:
        """In training, a key that one sample alone has must not explain that sample away."""
        outputs, shape = np.zeros(samples * classes), (classes, classes, 1)
        compiled(rules.add_outputs)(
            self.state(), found, len(found.rows), outputs, shape, 1 + training
        )
        return outputs.reshape(samples, classes).astype(np.float32)

    def step(self, found: Found, at_outputs: np.ndarray, is_fresh: np.ndarray) -> None:
        """From the gradient of a batch's mean loss."""
        (samples, classes), count = at_outputs.shape, len(found.rows)
        batch = self.state(), found, count, at_outputs.astype(float).ravel(), (classes, classes, 1)
        compiled(rules.step_gains)(*batch, is_fresh * float(samples), np.empty(FIELDS))
        spare = np.empty(len(self.keys), np.int64), np.empty(count, np.int64), np.empty(classes)
        compiled(rules.step_weights)(*batch, samples, spare)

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
