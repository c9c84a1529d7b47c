"""`Predictor.answer_one`, and `Mixture.observe`, which takes over what that has worked out."""

import numpy as np

from streamcl.compiled.kernels.network import examine
from streamcl.compiled.native import Pointer, State, viewed
from streamcl.rules.arrays import softmax
from streamcl.rules.columns import decoded, floored
from streamcl.rules.of_classes import answer_class, observe_class
from streamcl.rules.of_numbers import answer_number, observe_number
from streamcl.rules.threshold import FIRST_LOGIT, chance_of
from streamcl.rules.weighing import relative_weight
from streamcl.rules.window import search


def _look_at_row(s: State) -> bool:
    """Unless `row` is the one that was last looked at. Returns whether its outputs are finite."""
    row, last = viewed(s.row, np.int64), viewed(s.examined_row, np.int64)
    differs = s.is_examined != 1 + s.tokens
    for i in range(s.width + 2 * s.tokens):
        differs |= row[i] != last[i]
        last[i] = row[i]
    if differs:
        s.is_examined = 0
        if not examine(s, s.row, s.tokens, s.embedding, s.outputs):
            return False
        if s.window.rows:
            s.mixture.read_up_to[0] = 0
            search(s.window, s.embedding, s.search)
        s.is_examined = 1 + s.tokens
    return True


def answer(s: State, out: Pointer) -> bool:
    if not _look_at_row(s):
        return False
    if s.window.rows and s.is_amount:
        out[0] = answer_number(s.mixture, s.linear, s.window, s.search, s.outputs[0])
    elif s.window.rows:
        answer_class(s.of_classes, s.mixture, s.linear, s.window, s.search, out)
    elif s.is_amount:
        out[0] = floored(s.scale, decoded(s.scale, s.outputs[0]))
    elif s.has_lists:
        slope, intercept = s.threshold.line[0], s.threshold.line[1]
        for label in range(1, s.classes):
            out[label - 1] = chance_of(slope * (s.outputs[label] + FIRST_LOGIT) + intercept)
    else:
        for label in range(s.classes):
            out[label] = s.outputs[label] * s.factor[0] + s.offsets[label]
        softmax(out, s.classes)
    return True


def show_readers(s: State, label: int, amount: float) -> None:
    if not _look_at_row(s):
        return
    weight, m = relative_weight(s.weighing, s.given_weights[s.place * s.weighs]), s.mixture
    key = viewed(s.key_hashes, np.int64)[s.place] if s.key_length else 0
    if s.is_amount:
        number, evidence = (s.outputs[0], amount, key, weight), s.error_evidence
        observe_number(m, s.linear, s.window, s.search, s.embedding, s.noise, evidence, number)
    else:
        sample = label, key, weight
        observe_class(s.of_classes, m, s.linear, s.window, s.search, s.embedding, sample)
    s.is_examined = 0
