"""`Vocabulary`: the tokens' table, their share of the outputs, and their step."""

import math

import numpy as np

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer, State, viewed
from streamcl.compiled.kernels.numerics import clipped, fill
from streamcl.samples.features import FIELDS, NUMBER
from streamcl.samples.sparse import SHIFTS
from streamcl.samples.vocabulary import (
    BUCKET_ROWS,
    CROWDED,
    GAIN_RATE,
    GAINS,
    LEARNING_RATE,
    PRIOR_VARIANCE,
)


@jit
def row_of(s: State, key: int) -> int:
    """-1 for an unknown key, and for padding."""
    if key and s.buckets:
        start = key % s.buckets * BUCKET_ROWS
        for row in range(start, start + BUCKET_ROWS):
            if s.token_keys[row] == key:
                return row
    return -1


@jit
def amount_of(s: State, token: Pointer, row: int) -> float:
    amount = viewed(token, np.float32)[2]
    unit = math.log1p(max(s.largest[row], 1e-30)) / s.gains[s.token_fields[row]]
    return math.copysign(math.log1p(abs(amount)), amount) / unit


@jit
def observe_tokens(s: State) -> None:
    """Known keys are counted first, so that no new one takes their place."""
    tokens, rows, counts = s.row + s.width, s.links, s.token_counts
    for i in range(s.tokens):
        row = row_of(s, viewed(tokens + 2 * i, np.int64)[0])
        if row >= 0:
            counts[row] += counts[row] < 2**30
        rows[i] = row
    for i in range(s.tokens if s.buckets else 0):
        if rows[i] < 0:
            key, field = viewed(tokens + 2 * i, np.int64)[0], viewed(tokens + 2 * i, np.int16)[6]
            rows[i] = row = _rarest(s, key)
            fill(s.token_weights + row * s.vocabulary, s.vocabulary, 0.0)
            s.token_keys[row], counts[row], s.token_fields[row] = key, 1, field
            s.largest[row], s.token_squares[row] = 0, 0
            s.has_numbers |= field == 0
    for i in range(s.tokens if s.buckets else 0):
        is_number = viewed(tokens + 2 * i, np.uint8)[14] == NUMBER
        amount = abs(viewed(tokens + 2 * i, np.float32)[2]) if is_number else 1.0
        s.largest[rows[i]] = max(s.largest[rows[i]], amount)


@jit
def _rarest(s: State, key: int) -> int:
    start, held, least, ties = key % s.buckets * BUCKET_ROWS, 0, 2**31, 0
    for row in range(start, start + BUCKET_ROWS):
        count = s.token_counts[row]
        held += count != 0
        ties = 1 if count < least else ties + (count == least)
        least = min(least, count)
    s.is_crowded |= held >= CROWDED
    row, passed = start - 1, -1
    while passed < (key >> 40) % ties:
        row += 1
        passed += s.token_counts[row] == least
    return row


@jit
def add_tokens(s: State, tokens: Pointer, count: int, embedding: Pointer, outputs: Pointer) -> None:
    """To one sample's outputs and, as `SparseDicts.with_tokens` does, to its embedding."""
    for i in range(count):
        token = tokens + 2 * i
        key = viewed(token, np.int64)[0]
        row = row_of(s, key)
        if row < 0:
            continue
        amount, weights = amount_of(s, token, row), s.token_weights + row * s.vocabulary
        for label in range(s.classes):
            outputs[label] += weights[label] * amount
        if s.token_counts[row] > 1 and not viewed(token, np.uint8)[15]:
            for shift in SHIFTS:
                place = s.own + (key >> shift + 1) % (s.width - s.own)
                embedding[place] += np.float32((2 * (key >> shift & 1) - 1) * amount / len(SHIFTS))


@jit
def find_in_batch(s: State, outputs: Pointer) -> int:
    """Adds the known tokens to the batch's outputs, a row for each class. Returns their number."""
    found, length = 0, s.width + 2 * s.slot_tokens
    for sample in range(s.rows):
        for i in range(s.slot_tokens):
            token = s.stored + (s.slots[sample] * length + s.width + 2 * i)
            row = row_of(s, viewed(token, np.int64)[0])
            if row >= 0:
                s.found_samples[found], s.found_rows[found] = sample, row
                s.found_amounts[found] = amount = amount_of(s, token, row)
                found += 1
                for label in range(s.classes if s.token_counts[row] > 1 else 0):
                    outputs[label * s.lanes + sample] += (
                        s.token_weights[row * s.vocabulary + label] * amount
                    )
    return found


@jit
def step_tokens(s: State, found: int, drawn: int, at_outputs: Pointer) -> None:
    _step_gains(s, found, drawn, at_outputs)
    heads, links, gradient = s.heads, s.links, s.chances
    for i in range(found):
        heads[s.found_rows[i]] = 0
    for i in range(found):  # Each row's tokens form a chain.
        links[i], heads[s.found_rows[i]] = heads[s.found_rows[i]], i + 1
    for i in range(found):
        row = s.found_rows[i]
        link = heads[row]
        if not link:
            continue
        weights, heads[row], squares = s.token_weights + row * s.vocabulary, 0, 0.0
        fill(gradient, s.classes, 0.0)
        while link:
            sample, amount = s.found_samples[link - 1], s.rows * s.found_amounts[link - 1]
            for label in range(s.classes):
                prior = weights[label] / (PRIOR_VARIANCE * s.token_counts[row])
                gradient[label] += at_outputs[label * s.lanes + sample] * amount + prior
            link = links[link - 1]
        for label in range(s.classes):
            squares += gradient[label] * gradient[label]
        s.token_squares[row] += squares
        rate = LEARNING_RATE / math.sqrt(s.token_squares[row] + 0.1)
        for label in range(s.classes):
            weights[label] -= rate * gradient[label]


@jit
def _step_gains(s: State, found: int, drawn: int, at_outputs: Pointer) -> None:
    by_field = s.system
    fill(by_field, FIELDS, 0.0)
    for i in range(found):
        sample, row = s.found_samples[i], s.found_rows[i]
        for label in range(s.classes if sample < drawn and s.uses[s.slots[sample]] == 1 else 0):
            term = (
                s.token_weights[row * s.vocabulary + label] * at_outputs[label * s.lanes + sample]
            )
            by_field[s.token_fields[row]] += term * s.found_amounts[i] * s.rows
    for field in range(FIELDS):
        gradient = by_field[field]
        if gradient:
            square = gradient * gradient
            s.gain_squares[field] = square = max(
                0.95 * s.gain_squares[field] + 0.05 * square, square / 4
            )
            gain = s.gains[field] * math.exp(-GAIN_RATE * gradient / math.sqrt(square + 1e-6))
            s.gains[field] = clipped(gain, GAINS[1], GAINS[2])
