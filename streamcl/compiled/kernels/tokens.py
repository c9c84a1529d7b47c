"""Showing the vocabulary the tokens of a row, each of which lies in the bytes of two values."""

import numpy as np

from streamcl.compiled.native import Pointer, State, viewed
from streamcl.rules.vocabulary import (
    add_outputs,
    amount_of,
    embed,
    observe_keys,
    row_of,
    step_gains,
    step_weights,
)
from streamcl.samples.features import NUMBER


def observe_tokens(s: State) -> None:
    keys, amounts, fields = s.found.samples, s.found.amounts, s.token_fields
    for i in range(s.tokens):
        token = s.row + (s.width + 2 * i)
        keys[i], fields[i] = viewed(token, np.int64)[0], viewed(token, np.int16)[6]
        is_number = viewed(token, np.uint8)[14] == NUMBER
        amounts[i] = viewed(token, np.float32)[2] if is_number else 1.0
    count = s.tokens if s.vocabulary.buckets else 0
    is_crowded, has_numbers = observe_keys(s.vocabulary, keys, amounts, fields, count, s.found.rows)
    s.is_crowded, s.has_numbers = is_crowded, s.has_numbers | has_numbers


def _find(s: State, tokens: Pointer, count: int, sample: int, listed: int) -> int:
    """Lists the known ones in `found`, and in `links` whether each has a column."""
    found = s.found
    for i in range(count):
        token = tokens + 2 * i
        row = row_of(s.vocabulary, viewed(token, np.int64)[0])
        if row >= 0:
            found.samples[listed], found.rows[listed] = sample, row
            found.amounts[listed] = amount_of(s.vocabulary, viewed(token, np.float32)[2], row)
            s.links[listed], listed = viewed(token, np.uint8)[15], listed + 1
    return listed


def add_tokens(s: State, tokens: Pointer, count: int, embedding: Pointer, outputs: Pointer) -> None:
    """To one sample's outputs and its embedding."""
    found, listed, homeless = s.found, _find(s, tokens, count, 0, 0), 0
    add_outputs(s.vocabulary, found, listed, outputs, (s.classes, 0, 1), 1)
    for i in range(listed):
        found.rows[homeless], found.amounts[homeless] = found.rows[i], found.amounts[i]
        homeless += not s.links[i]
    embed(s.vocabulary, found, homeless, embedding, s.own, s.width)


def find_in_batch(s: State, outputs: Pointer) -> int:
    """Adds the known tokens to the batch's outputs, a row for each class. Returns their number."""
    listed, length = 0, s.width + 2 * s.slot_tokens
    for sample in range(s.rows):
        listed = _find(
            s, s.stored + (s.slots[sample] * length + s.width), s.slot_tokens, sample, listed
        )
    add_outputs(s.vocabulary, s.found, listed, outputs, (s.classes, 1, s.lanes), 2)
    return listed


def step_tokens(s: State, listed: int, at_outputs: Pointer) -> None:
    shape, spare = (s.classes, 1, s.lanes), (s.heads, s.links, s.chances)
    step_gains(s.vocabulary, s.found, listed, at_outputs, shape, s.fresh, s.by_field)
    step_weights(s.vocabulary, s.found, listed, at_outputs, shape, s.rows, spare)
