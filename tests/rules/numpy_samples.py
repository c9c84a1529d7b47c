"""The columns' and the vocabulary's rules in numpy, as oracles."""

import numpy as np

from streamcl.rules.columns import FIRST_VALUES, GULF, MIN_JUDGED, OUTLIER_SPREADS
from streamcl.rules.vocabulary import (
    BUCKET_ROWS,
    CROWDED,
    GAIN_RATE,
    GAINS,
    LEARNING_RATE,
    PRIOR_VARIANCE,
    Found,
)
from streamcl.samples.columns import FAR_FROM_ZERO, Columns
from streamcl.samples.features import FIELDS
from streamcl.samples.vocabulary import Vocabulary


class NumpyColumns(Columns):
    def observe(self, sample):
        """Welford's update, over the columns that are present. Returns the placed sample."""
        placed = self.placed(sample)
        values = placed.ravel()
        (present,) = (values == values).nonzero()
        values, counts, squares = (values[present], self.counts[present] + 1, self.squares[present])
        steps = values - self.means[present]
        if np.count_nonzero(steps * steps * counts > OUTLIER_SPREADS**2 * squares):
            bounded = (counts > FIRST_VALUES) & (squares > 0)
            reach = np.where(bounded, OUTLIER_SPREADS * np.sqrt(squares / counts), np.inf)
            steps = np.minimum(np.maximum(steps, -reach), reach)
        moves = steps / counts
        self.samples[...] = int(self.samples) + 1
        self.counts[present] = counts
        self.means[present] += moves
        self.squares[present] = squares + steps * (steps - moves)
        self._note_first(placed.ravel())
        return placed

    def _note_first(self, values):
        """Beside a constant, no value can be judged. So a repeated one does not count."""
        (columns,) = (np.isnan(self.first[-1]) & (values == values)).nonzero()
        if not len(columns):
            return
        values, counts = (values.take(columns), self.counts.take(columns))
        is_new = np.logical_and.reduce(self.first.take(columns, 1) != values)
        if not np.count_nonzero(changed := (is_new | (counts == MIN_JUDGED))):
            return
        far = self.keeps_origins & (counts == 1) & (np.abs(values) > FAR_FROM_ZERO)
        self.origins[columns[far]] = values[far].round()
        new = columns[is_new]
        self.first[np.isnan(self.first[:, new]).argmax(0), new] = values[is_new]
        self._heal(columns[changed & (counts >= MIN_JUDGED)])
        self.first[:, new[~np.isnan(self.first[-1, new])]] = np.inf

    def _heal(self, columns):
        """Start over from the tame values, where the spread is more than they could explain."""
        columns = columns[np.isfinite(self.first[:, columns]).sum(0) > 1]
        first = np.where(np.isfinite(first := self.first[:, columns]), first, np.nan)
        last, each = (np.count_nonzero(first == first, 0) - 1, np.arange(len(columns)))
        distances = np.abs(first - np.sort(first, 0)[last // 2, each])
        ranked = np.sort(distances, 0)
        before_a_gulf = np.where(ranked[2:] > GULF * ranked[1:-1], ranked[1:-1], np.inf).min(0)
        usual = np.minimum(ranked[np.maximum(3 * last // 4, 1), each], before_a_gulf)
        tame = np.where(distances > OUTLIER_SPREADS * usual, np.nan, first)
        spreads = np.sqrt(self.squares[columns] / self.counts[columns])
        if (flat := (spreads > np.fmax.reduce(tame, 0) - np.fmin.reduce(tame, 0))).any():
            columns, tame = (columns[flat], tame[:, flat])
            self.means[columns] = np.nanmean(tame, 0)
            self.squares[columns] = np.nanvar(tame - self.means[columns], 0) * self.counts[columns]
            self.healed[...] = True

    def standardisation(self):
        """3 × width: a value becomes (value − mean) × scale + offset, and a missing one 0.

        The offset is the share of samples that lack the column, so that a category or a rare
        word still counts for being there.
        """
        seen, spreads = (self.counts > 0, self.spreads)
        scales = seen / np.where(spreads > 1e-30 + 1e-15 * np.abs(self.means), spreads, 1)
        offsets = seen * (1 - self.counts / self.samples)
        return np.array([self.means, scales, offsets])


class NumpyVocabulary(Vocabulary):
    def rows_of(self, keys):
        """-1 for an unknown key."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        table = self.keys.reshape(-1, BUCKET_ROWS)
        homes = keys % len(table)
        rows = homes * BUCKET_ROWS + (table[homes] == keys[:, None]).argmax(1)
        return np.where(self.keys[rows] == keys, rows, -1)

    def observe(self, keys, amounts, fields):
        """Returns how often each key has now been seen."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64)
        rows = self.rows_of(keys)
        self.counts[rows[rows >= 0]] += self.counts[rows[rows >= 0]] < 2**30
        for place in np.flatnonzero(rows < 0).tolist():
            start = int(keys[place]) % self.buckets * BUCKET_ROWS
            counts = self.counts[start : start + BUCKET_ROWS]
            self.is_crowded |= bool(np.count_nonzero(counts) >= CROWDED)
            rarest = np.flatnonzero(counts == counts.min())
            rows[place] = row = start + rarest[(int(keys[place]) >> 40) % len(rarest)]
            self._clear(row)
            self.has_numbers |= not fields[place]
            self.keys[row], self.counts[row], self.fields[row] = (keys[place], 1, fields[place])
        stays = self.keys[rows] == keys
        np.maximum.at(self.largest, rows[stays], np.abs(amounts[stays]))
        return self.counts[rows]

    def find(self, samples, keys, amounts):
        known = (rows := self.rows_of(keys)) >= 0
        rows, amounts = (rows[known], amounts[known])
        return Found(
            samples[known], rows, np.copysign(np.log1p(abs(amounts)), amounts) / self.units(rows)
        )

    def units(self, rows):
        """An amount counts by its logarithm, over that of the key's largest, times its gain."""
        largest = np.maximum(self.largest[rows], np.float32(1e-30))
        return np.log1p(largest) / self.gains[self.fields[rows]]

    def outputs(self, found, samples, classes, training=False):
        """In training, a key that one sample alone has must not explain that sample away."""
        amounts = found.amounts * (self.counts[found.rows] > 1) if training else found.amounts
        outputs = np.zeros((samples, classes), np.float32)
        if len(found.rows):
            starts = np.flatnonzero(np.diff(found.samples, prepend=-1))
            terms = self.weights[found.rows, :classes] * amounts[:, None]
            outputs[found.samples[starts]] = np.add.reduceat(terms, starts)
        return outputs

    def step(self, found, at_outputs, is_fresh):
        """From the gradient of a batch's mean loss. A key's samples share its prior among them."""
        if not len(found.rows):
            return
        self._step_gains(Found(*(part[is_fresh[found.samples]] for part in found)), at_outputs)
        order, (samples, classes) = (found.rows.argsort(kind="stable"), at_outputs.shape)
        rows = found.rows[order]
        terms = at_outputs[found.samples[order]] * (samples * found.amounts[order, None])
        terms += self.weights[rows, :classes] / (PRIOR_VARIANCE * self.counts[rows, None])
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        rows, gradients = (rows[starts], np.add.reduceat(terms, starts))
        self.squares[rows] += np.einsum("ij,ij->i", gradients, gradients)
        rates = LEARNING_RATE / np.sqrt(self.squares[rows] + 0.1)
        self.weights[rows, :classes] -= rates[:, None] * gradients

    def _step_gains(self, found, at_outputs):
        """On samples in their first replay, so that learning by heart does not pay."""
        weights = self.weights[found.rows, : at_outputs.shape[1]]
        terms = np.einsum("ij,ij->i", weights, at_outputs[found.samples]) * found.amounts
        gradients = np.bincount(self.fields[found.rows], terms * len(at_outputs), FIELDS)
        (fields,) = gradients.nonzero()
        gradients, squares = (gradients[fields], self.gain_squares[fields])
        self.gain_squares[fields] = squares = np.maximum(
            0.95 * squares + 0.05 * gradients**2, gradients**2 / 4
        )
        steps = GAIN_RATE * gradients / np.sqrt(squares + 1e-06)
        self.gains[fields] = np.clip(self.gains[fields] * np.exp(-steps), *GAINS[1:])
