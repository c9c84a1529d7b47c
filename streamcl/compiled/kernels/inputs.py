"""Placing a sample in `row`, and standardising: `Vectors`, `SparseDicts` and `Numbers`.

A row is as a slot holds it: the columns, and then the tokens, each in the bytes of two values.
"""

import math

import numpy as np

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer, State, viewed
from streamcl.compiled.kernels.numerics import clipped, fill
from streamcl.compiled.kernels.vocabulary import row_of
from streamcl.samples.columns import OUTLIER_SPREADS
from streamcl.samples.features import CATEGORY, MAX_MAGNITUDE, NUMBER, WORD
from streamcl.samples.sparse import ALWAYS_HELD, COMMON_SHARE, HELD_SHARE, KEPT_FOR_NUMBERS
from streamcl.samples.vectors import MAX_SPREADS
from streamcl.samples.vocabulary import BUCKET_ROWS


@jit
def place_values(s: State, values: Pointer) -> bool:
    """Numbers whose columns are `places`. False if one has none, or is too large."""
    row, s.tokens = s.row, 0
    fill(row, s.width, math.nan)
    for i in range(s.given):
        value = values[i]
        if value == value:
            if abs(value) > MAX_MAGNITUDE or s.places[i] < 0:
                return False
            row[s.places[i]] = value
    return True


@jit
def place_entries(s: State) -> None:
    """`SparseDicts.reduced`. An entry is a key, a value, a kind and a field, in a word each."""
    row, entries, words, s.tokens = s.row, s.entry_keys, 0, 0
    fill(row, s.width, math.nan)
    for i in range(s.given):
        words += entries[4 * i + 2] == WORD
    for i in range(s.given):
        key, kind = entries[4 * i], entries[4 * i + 2]
        value = words**s.word_power if kind == WORD else s.entry_values[4 * i + 1]
        column = _column_of(s, key)
        if column >= 0:
            row[column] = value
        if column < 0 or kind != NUMBER:
            token = row + (s.width + 2 * s.tokens)
            viewed(token, np.int64)[0], viewed(token, np.float32)[2] = key, value
            viewed(token, np.int16)[6] = entries[4 * i + 3]
            viewed(token, np.uint8)[14], viewed(token, np.uint8)[15] = kind, column >= 0
            s.tokens += 1


@jit
def _column_of(s: State, key: int) -> int:
    low, high = 0, s.taken
    while low < high:
        middle = (low + high) // 2
        if s.sorted_keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return s.sorted_places[low] if low < s.taken and s.sorted_keys[low] == key else -1


@jit
def tokens_fit(s: State) -> bool:
    """Whether they want no new column, no wider slots and no larger vocabulary."""
    for i in range(s.tokens):
        token = s.row + (s.width + 2 * i)
        kind, has_column = viewed(token, np.uint8)[14], viewed(token, np.uint8)[15]
        if kind == NUMBER and s.taken < s.own:
            return False
        if kind == CATEGORY and not has_column and s.taken < s.own - int(KEPT_FOR_NUMBERS * s.own):
            row = row_of(s, viewed(token, np.int64)[0])
            if row >= 0 and s.token_counts[row] + 1 > COMMON_SHARE * s.column_samples[0]:
                return False
    wanted = max(s.wanted_buckets * (1 + s.is_crowded), -(-4 * s.tokens // BUCKET_ROWS))
    if wanted > s.wanted_buckets and (wanted <= s.most_buckets or not s.wanted_buckets):
        return False
    room = min(1 << bit_length(s.tokens - 1), s.most_tokens)
    if room > max(s.granted, ALWAYS_HELD):
        samples, usual = 0, 0
        for power in range(32):
            samples += s.lengths[power]
        reached = s.lengths[0]
        while reached < HELD_SHARE * samples:
            usual += 1
            reached += s.lengths[usual]
        room = min(room, max(ALWAYS_HELD, 1 << usual))
    return room <= s.granted <= s.slot_tokens


@jit
def bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@jit
def refresh(s: State) -> None:
    """Of the inputs' standardisation, and of the targets'."""
    found, width = s.standardisation, s.width
    for column in range(s.used):
        count, mean = s.counts[column], s.means[column]
        spread = math.sqrt(s.squares[column] / max(count, 1.0))
        found[column] = mean
        found[width + column] = (count > 0) / (spread if spread > 1e-30 + 1e-15 * abs(mean) else 1)
        found[2 * width + column] = (count > 0) * (1 - count / s.column_samples[0])
    if s.is_amount:
        count = s.target_counts[0]
        s.scale_mean[0] = s.target_means[0]
        s.scale_spread[0] = math.sqrt(s.target_squares[0] / max(count, 1.0))
        s.scale_reach[0] = OUTLIER_SPREADS * math.sqrt(count / max(1.0, count - s.zeros[0]))


@jit
def prepare(s: State, row: Pointer, out: Pointer) -> None:
    """The columns that are in use."""
    means, scales = s.standardisation, s.standardisation + s.width
    offsets = scales + s.width
    for column in range(s.used):
        score = (row[column] - means[column]) * scales[column]
        score = clipped(score, -float(MAX_SPREADS), float(MAX_SPREADS)) + offsets[column]
        out[column] = score if score == score else 0.0


@jit
def spread_of(s: State) -> float:
    return s.scale_spread[0] if s.scale_spread[0] else 1.0


@jit
def standard(amount: float, mean: float, spread: float, reach: float) -> float:
    score = (amount - mean) / spread
    return clipped(score, -1.0, 1.0) if abs(score) > reach else score


@jit
def standard_of(s: State, amount: float) -> float:
    return standard(amount, s.scale_mean[0], spread_of(s), s.scale_reach[0])


@jit
def decoded(s: State, output: float) -> float:
    return output * s.scale_spread[0] + s.scale_mean[0]
