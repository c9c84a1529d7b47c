"""Placing a sample in `row`, and preparing it for the network: `Vectors` and `SparseDicts`.

A row is as a slot holds it: the columns, and then the tokens, each in the bytes of two values.
"""

import math

import numpy as np

from streamcl.compiled.native import Pointer, State, viewed
from streamcl.rules.arrays import bit_length, clipped, fill
from streamcl.rules.vocabulary import BUCKET_ROWS, row_of
from streamcl.samples.features import CATEGORY, NUMBER, WORD
from streamcl.samples.sparse import (
    ALWAYS_HELD,
    COMMON_SHARE,
    HELD_SHARE,
    KEPT_FOR_NUMBERS,
    RARE_COUNT,
)
from streamcl.samples.spelled import MAX_MAGNITUDE


def place_values(s: State, values: Pointer) -> bool:
    """Numbers whose columns are `places`. False if one has none, or is too large."""
    row, s.tokens, s.gaps = s.row, 0, 0
    fill(row, s.width, math.nan)
    for i in range(s.given):
        value = values[i]
        if value == value:
            if abs(value) > MAX_MAGNITUDE or s.places[i] < 0:
                return False
            row[s.places[i]] = value
        else:
            s.gaps = 1
    return True


def place_entries(s: State, values: Pointer, count: int) -> None:
    """`SparseDicts.reduced`. An entry is a key, a value, a kind and a field, in a word each."""
    row, entries, words, s.tokens = s.row, viewed(values, np.int64), 0, 0
    fill(row, s.width, math.nan)
    for i in range(count):
        words += entries[4 * i + 2] == WORD
    for i in range(count):
        key, kind = entries[4 * i], entries[4 * i + 2]
        value = words**s.word_power if kind == WORD else values[4 * i + 1]
        column = _column_of(s, key)
        if column >= 0:
            row[column] = value
        if column < 0 or kind != NUMBER:
            token = row + (s.width + 2 * s.tokens)
            viewed(token, np.int64)[0], viewed(token, np.float32)[2] = key, value
            viewed(token, np.int16)[6] = entries[4 * i + 3]
            viewed(token, np.uint8)[14], viewed(token, np.uint8)[15] = kind, column >= 0
            s.tokens += 1


def _column_of(s: State, key: int) -> int:
    low, high = 0, s.taken
    while low < high:
        middle = (low + high) // 2
        if s.sorted_keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return s.sorted_places[low] if low < s.taken and s.sorted_keys[low] == key else -1


def tokens_fit(s: State) -> bool:
    """Whether they want no new column, no wider slots and no larger vocabulary."""
    for i in range(s.tokens):
        token = s.row + (s.width + 2 * i)
        kind, has_column = viewed(token, np.uint8)[14], viewed(token, np.uint8)[15]
        if kind == NUMBER and s.taken < s.own:
            return False
        if kind == CATEGORY and not has_column and s.taken < s.own - int(KEPT_FOR_NUMBERS * s.own):
            row = row_of(s.vocabulary, viewed(token, np.int64)[0])
            least = COMMON_SHARE * s.columns.samples[0]
            least = min(least, RARE_COUNT) if s.taken < s.own // 2 else least
            if row >= 0 and s.vocabulary.counts[row] + 1 > least:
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


def prepare(s: State, row: Pointer, lows: Pointer, out: Pointer) -> None:
    """The columns that are in use. `lows` is a row of `limits`, with the upper ones in the next."""
    means, scales, highs = s.standardisation, s.standardisation + s.width, lows + s.width
    offsets = scales + s.width
    for column in range(s.used):
        score = (row[column] - means[column]) * scales[column]
        score = clipped(score, lows[column], highs[column]) + offsets[column]
        out[column] = score if score == score else 0.0


def along_line(s: State, row: Pointer) -> float:
    """`Vectors.along_line`."""
    width, found = s.width, 0.0
    means, scales, lows = s.standardisation, s.standardisation + width, s.limits + 2 * width
    for column in range(s.used * s.has_line):
        score = (row[column] - means[column]) * scales[column]
        if score < lows[column] or score > lows[width + column]:
            side = width * (score > lows[column]) + column
            beyond = (score - lows[side]) / scales[column]
            found += beyond * s.line[side] if abs(beyond) <= s.line[2 * width + side] else 0.0
    return found
