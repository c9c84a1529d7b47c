"""The vocabulary's hash table, its share of the outputs, and its step."""

import math
from typing import NamedTuple

import numpy as np

from streamcl.rules.arrays import F32, F64, I32, I64, U8, clipped, fill

#: A key may lie in any row of one bucket.
BUCKET_ROWS = 32
#: The table doubles once a bucket holds this many, so that it seldom has to turn a key out.
CROWDED = 26
#: AdaGrad's, and the variance of the Gaussian prior on a weight.
LEARNING_RATE, PRIOR_VARIANCE = 1.0, 8.0
#: A field's gain starts at the first, lies between the others, and moves by about this share.
GAINS, GAIN_RATE = (0.7, 0.03, 3.0), 0.06
#: For a number, a key that has come this often has its weight, and its gain would only wander.
SETTLED_COUNT = 500
#: In an embedding, a token is spread over a place for each of these, so that few tokens collide.
SHIFTS = 16, 28, 40


class VocabularyState(NamedTuple):
    buckets: int
    keys: I64
    counts: I32
    largest: F32
    squares: F32
    fields: U8
    weights: F32
    class_rows: int
    gains: F32
    gain_squares: F32
    field_count: int


class Found(NamedTuple):
    """The known keys of some samples."""

    samples: I64
    rows: I64
    amounts: F32


def row_of(v: VocabularyState, key: int) -> int:
    """-1 for an unknown key, and for padding."""
    if key and v.buckets:
        start, keys = key % v.buckets * BUCKET_ROWS, v.keys
        for row in range(start, start + BUCKET_ROWS):
            if keys[row] == key:
                return row
    return -1


def rows_of(v: VocabularyState, keys: I64, count: int, rows: I64) -> None:
    for i in range(count):
        rows[i] = row_of(v, keys[i])


def unit_of(v: VocabularyState, row: int) -> float:
    """An amount counts by its logarithm, over that of the key's largest, times its gain."""
    return math.log1p(max(v.largest[row], 1e-30)) / v.gains[v.fields[row]]


def amount_of(v: VocabularyState, amount: float, row: int) -> float:
    return math.copysign(math.log1p(abs(amount)), amount) / unit_of(v, row)


def weigh_amounts(v: VocabularyState, found: Found, count: int) -> None:
    """In place."""
    for i in range(count):
        found.amounts[i] = amount_of(v, found.amounts[i], found.rows[i])


def observe_keys(
    v: VocabularyState, keys: I64, amounts: F32, fields: U8, count: int, rows: I64
) -> tuple[bool, bool]:
    """`rows` gets theirs. Returns whether a bucket was crowded, and whether a number came in."""
    counts, is_crowded, has_numbers = v.counts, False, False
    rows_of(v, keys, count, rows)
    for i in range(count):  # Known keys are counted first, so that no new one takes their place.
        if rows[i] >= 0:
            counts[rows[i]] += counts[rows[i]] < 2**30
    for i in range(count):
        if rows[i] < 0:
            row, held = _rarest(counts, keys[i] % v.buckets * BUCKET_ROWS, keys[i] >> 40)
            fill(v.weights[row * v.class_rows :], v.class_rows, 0.0)
            rows[i], v.keys[row], counts[row], v.fields[row] = row, keys[i], 1, fields[i]
            v.largest[row], v.squares[row] = 0, 0
            is_crowded, has_numbers = is_crowded or held >= CROWDED, has_numbers or fields[i] == 0
    for i in range(count):
        if v.keys[rows[i]] == keys[i]:  # A later one may have taken its place.
            v.largest[rows[i]] = max(v.largest[rows[i]], abs(amounts[i]))
    return is_crowded, has_numbers


def _rarest(counts: I32, start: int, bits: int) -> tuple[int, int]:
    """A bucket's row, which `bits` choose among equally rare ones; and how many rows are held."""
    held, least, ties = 0, 2**31, 0
    for row in range(start, start + BUCKET_ROWS):
        count = counts[row]
        held += count != 0
        ties = 1 if count < least else ties + (count == least)
        least = min(least, count)
    row, passed = start - 1, -1
    while passed < bits % ties:
        row += 1
        passed += counts[row] == least
    return row, held


def add_outputs(
    v: VocabularyState,
    found: Found,
    count: int,
    outputs: F64,
    shape: tuple[int, int, int],
    least: int,
) -> None:
    """Of the keys that were seen `least` times. `shape` is the classes, and two steps in `outputs`:
    to the next sample, and to the next class.
    """
    classes, down, across = shape
    for i in range(count):
        row, amount = found.rows[i], found.amounts[i]
        weights, own = v.weights[row * v.class_rows :], outputs[found.samples[i] * down :]
        for label in range(classes if v.counts[row] >= least else 0):
            own[label * across] += weights[label] * amount


def embed(
    v: VocabularyState, found: Found, count: int, embeddings: F32, own: int, width: int
) -> None:
    """Recurring keys are hashed into the columns from `own` on."""
    for i in range(count):
        row, embedding = found.rows[i], embeddings[found.samples[i] * width + own :]
        if v.counts[row] > 1:
            for shift in SHIFTS:
                bits = v.keys[row] >> shift
                share = np.float32((2 * (bits & 1) - 1) * found.amounts[i] / len(SHIFTS))
                embedding[(bits >> 1) % (width - own)] += share


def step_gains(
    v: VocabularyState,
    found: Found,
    count: int,
    at_outputs: F64,
    shape: tuple[int, int, int],
    fresh: F64,
    by_field: F64,
) -> None:
    """On samples in their first replay, so that learning by heart does not pay.

    For those, `fresh` has the number of samples that the loss is a mean over, and otherwise 0.
    """
    classes, down, across = shape
    fill(by_field, v.field_count, 0.0)
    for i in range(count):
        sample, row = found.samples[i], found.rows[i]
        is_settled = classes == 1 and v.counts[row] >= SETTLED_COUNT
        for label in range(classes if fresh[sample] and not is_settled else 0):
            term = (
                v.weights[row * v.class_rows + label] * at_outputs[sample * down + label * across]
            )
            by_field[v.fields[row]] += term * found.amounts[i] * fresh[sample]
    for field in range(v.field_count):
        gradient = by_field[field]
        if gradient:
            square = gradient * gradient
            square = max(0.95 * v.gain_squares[field] + 0.05 * square, square / 4)
            gain = v.gains[field] * math.exp(-GAIN_RATE * gradient / math.sqrt(square + 1e-6))
            v.gains[field], v.gain_squares[field] = clipped(gain, GAINS[1], GAINS[2]), square


def step_weights(
    v: VocabularyState,
    found: Found,
    count: int,
    at_outputs: F64,
    shape: tuple[int, int, int],
    samples: int,
    spare: tuple[I64, I64, F64],
) -> None:
    """From the gradient of a batch's mean loss. A key's samples share its prior among them.

    `spare` has a number for each row, for each of `found`, and for each class.
    """
    (classes, down, across), (heads, links, gradient), rows = shape, spare, found.rows
    for i in range(count):
        heads[rows[i]] = 0
    for i in range(count):  # Each row's tokens form a chain.
        links[i], heads[rows[i]] = heads[rows[i]], i + 1
    for i in range(count):
        row = rows[i]
        link = heads[row]
        if not link:
            continue
        weights, heads[row], squares = v.weights[row * v.class_rows :], 0, 0.0
        fill(gradient, classes, 0.0)
        while link:
            own, amount = found.samples[link - 1] * down, samples * found.amounts[link - 1]
            for label in range(classes):
                prior = weights[label] / (PRIOR_VARIANCE * v.counts[row])
                gradient[label] += at_outputs[own + label * across] * amount + prior
            link = links[link - 1]
        for label in range(classes):
            squares += gradient[label] * gradient[label]
        v.squares[row] += squares
        rate = LEARNING_RATE / math.sqrt(v.squares[row] + 0.1)
        for label in range(classes):
            weights[label] -= rate * gradient[label]
