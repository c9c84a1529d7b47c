"""Trials: which samples a candidate is judged on, and what the evidence says.

A candidate encodes some of the store. Then the frozen encoder, the candidate and any adapted one
that answers are each scored on the samples that were held out from training.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.linalg import nearest, with_length
from streamcl.core.state import Counters
from streamcl.memory.store import ARRIVED, Store
from streamcl.recipes.adaptive.adapters import HELD_OUT
from streamcl.recipes.adaptive.memory import ADAPTED_FLOPS, NBYTES
from streamcl.recipes.adaptive.scoring import (
    carried_over,
    carrying_flops,
    held_out_errors,
    scoring_flops,
)
from streamcl.recipes.kernel.local import COPY_SHARE, LocalFit, held_points

#: Fields for the encoder's part of each point, by the frozen encoder and by the candidate.
FROZEN_POINTS, CANDIDATE_POINTS = "frozen_points", "candidate_points"
FROZEN, CANDIDATE, ANSWERING = range(3)
#: Columns: to be encoded by the candidate, encoded by it, and to be scored on.
PENDING, ENCODED, SCORED = "pending", "encoded", "scored"
#: When its point was last encoded: twice the number of that trial, or one more if on arrival.
ENCODED_IN = "encoded_in"
#: Each contender's loss and error on it; and what an adapter last gained there, with its weight.
ERRORS, EVIDENCE = "errors", "evidence"
#: The newest samples of each class are held out: this share, or that once adapting clearly pays.
HELD_SHARE, CLEAR_SHARE = 1 / 8, 1 / 20
#: The most of them; and the limits of the smaller share, since they also calibrate the head.
MAX_HELD, CLEAR_HELD = 256, (48, 128)
#: A candidate that has no predecessor encodes this many samples for its trial, or so many a class.
FIRST_ROWS, ROWS_PER_CLASS = 1024, 16
#: One that has encodes this many, or that share of the store. The others' points are carried over.
NEXT_ROWS, NEXT_SHARE = 256, 1 / 12
#: What evidence keeps of its weight with each later trial; or with one that the answering
#: adapter clearly loses, so that old wins cannot keep it in place.
FADING, DOUBTED_FADING = 0.8, 0.1
#: In standard errors: the lead that an adapter needs to take over, and one that is beyond doubt.
WINNING_LEAD, CLEAR_LEAD = 1.7, 4
MIN_EVIDENCE = 12
_GOLDEN = (5**0.5 - 1) / 2


class Verdict(NamedTuple):
    #: Which contender is to answer.
    winner: int
    #: The adapters' lead over the frozen encoder in standard errors, and the samples behind it.
    lead: float
    evidence: int


class Trials:
    def __init__(self, store: Store, fit: LocalFit, width: int) -> None:
        """`width` is that of the encoder's part of a point."""
        self.store, self.fit, self.width = store, fit, width
        flags = dict.fromkeys((HELD_OUT, PENDING, ENCODED), np.bool_)
        store.add_columns({**flags, ENCODED_IN: np.int32}, lasting=True)
        errors, evidence = [("of", "f4", (3, 2))], [("gains", "f4", 2), ("weight", "f4")]
        store.add_columns({SCORED: np.bool_, ERRORS: errors, EVIDENCE: evidence})
        self.state = Counters("number", "is_open", "scored", "has_won", "follows", "is_clear")

    @property
    def contenders(self) -> int:
        """An adapter that was started afresh is to replace the answering one in any case."""
        return 2 + int(self.state.follows)

    def admit(self, slot: int) -> None:
        """A new sample is held out, which may free an older one of its class."""
        store, held = self.store, self.store.column(HELD_OUT)
        held[slot], store.columns[PENDING][slot] = (
            True,
            self.state.is_open and self._is_kept()[slot],
        )
        store.columns[ENCODED_IN][slot] = 2 * self.state.number + 1
        slots = np.flatnonzero(held)
        slots = slots[np.lexsort((~store.column(ARRIVED)[slots], store.labels[slots]))]
        labels = store.labels[slots]
        most = np.clip(CLEAR_SHARE * store.size, *CLEAR_HELD) if self.state.is_clear else MAX_HELD
        share = min(HELD_SHARE, most / store.size)
        # Each class rounds in its own way, so that many small ones add up to the share.
        quotas = share * store.class_sizes[labels] + (0.5 + labels * _GOLDEN) % 1
        held[slots] = np.arange(1, len(slots) + 1) - labels.searchsorted(labels) <= quotas

    def rows(self, follows: bool) -> int:
        """How many samples a candidate encodes for its trial."""
        size, classes = self.store.size, np.count_nonzero(self.store.class_sizes)
        wanted = max(NEXT_ROWS, NEXT_SHARE * size) if follows else FIRST_ROWS
        return int(min(size, max(wanted, ROWS_PER_CLASS * classes / (1 + 7 * follows))))

    def flops(self, follows: bool, whole: bool = False) -> int:
        """Roughly, of the next one's encoding."""
        rows = self.store.size if whole else self.rows(follows)
        return int(rows * self.store.column(ADAPTED_FLOPS).mean())

    def open(self, follows: bool, was_seen: np.ndarray, rng: Generator) -> None:
        """`follows` says whether the candidate is a later state of the adapter that answers."""
        store, state, is_kept = self.store, self.state, self._is_kept()
        held = store.column(HELD_OUT) & is_kept
        rows = max(self.rows(follows), 2 * int(held.sum()))
        others = rng.permutation(np.flatnonzero(is_kept & ~held))
        others = others[(store.column(ENCODED_IN)[others] * follows).argsort(kind="stable")]
        # The newest samples have moved the most, and the stalest show how every class has moved.
        rows, pending = rows - int(held.sum()), store.column(PENDING)
        newest = others[:0] if rows >= len(others) or not follows else others[-(rows // 3) :]
        pending[:], pending[newest], pending[others[: rows - len(newest)]] = held, True, True
        store.column(SCORED)[:] = held & ~was_seen & self.fit.is_trusted()
        state.is_open[...], state.follows[...] = 1, follows
        state.number += 1

    def close(self) -> None:
        store, state = self.store, self.state
        for name in (PENDING, ENCODED, SCORED):
            store.column(name)[:] = False
        store.fields[CANDIDATE_POINTS][: store.size].zero_()
        state.is_open[...] = state.scored[...] = state.has_won[...] = 0

    def next_batch(self, rows: int, max_flops: float) -> np.ndarray:
        """Samples of like length."""
        pending = np.flatnonzero(self.store.column(PENDING))
        prices = self.store.column(ADAPTED_FLOPS)[pending]
        order = prices.argsort(kind="stable")[:rows]
        fits = prices[order] * np.arange(1, len(order) + 1) <= max_flops
        return pending[order[: max(1, np.count_nonzero(fits))]]

    def keep(self, slots: np.ndarray, points: Tensor) -> None:
        store = self.store
        store.fields[CANDIDATE_POINTS].flatten(1).index_copy_(
            0, upload(slots, store.device), points.half()
        )
        store.column(PENDING)[slots], store.column(ENCODED)[slots] = False, True

    def encode_the_rest(self) -> None:
        self.state.has_won[...] = 1
        if not self.state.follows:
            self.store.column(PENDING)[:] = ~self.store.column(ENCODED) & self._is_kept()

    def points_of(self, contender: int, *others: Tensor) -> list[Tensor]:
        """The encoder's part of each. `others` are by the answering encoder, and are moved."""
        store, own = self.store, held_points(self.store)[:, : self.width]
        if contender == ANSWERING:
            return [own]
        field = store.fields[FROZEN_POINTS if contender == FROZEN else CANDIDATE_POINTS]
        points = field[: store.size].flatten(1).float()
        if contender == FROZEN or not self.state.follows:
            return [points]
        return carried_over(own, points, upload(store.column(ENCODED), store.device), *others)

    def carrying_flops(self) -> int:
        new, moved = self.store.column(ENCODED).sum(), self.store.size + len(self.fit.naming)
        return int(self.state.follows * carrying_flops(self.width, new, moved))

    def scoring_flops(self) -> int:
        store, contender = self.store, int(self.state.scored)
        asked, known = int(store.column(SCORED).sum()), len(self._known(contender))
        more = (2 * asked * store.size * (self.width + 1), self.carrying_flops(), 0)[contender]
        return int(scoring_flops(self.fit, known, asked) + more)

    def score(self, was_seen: np.ndarray, classes: int) -> None:
        """The next contender."""
        store, contender = self.store, int(self.state.scored)
        (points,), is_scored = self.points_of(contender), store.column(SCORED)
        is_scored &= self.fit.is_trusted()
        if contender == FROZEN and is_scored.any():  # A copy of a trained sample is not unseen.
            asked = points.index_select(0, upload(np.flatnonzero(is_scored), store.device))
            gaps, _ = nearest(asked, with_length(points), 1, upload(~was_seen, store.device))
            is_scored[is_scored] = download(gaps[:, 0]) > COPY_SHARE
        if len(slots := np.flatnonzero(is_scored)):
            points = torch.cat([points, held_points(store)[:, self.width : -1]], 1)
            store.column(ERRORS)["of"][slots, contender] = held_out_errors(
                store, points, self._known(contender), slots, self.fit, classes
            )
        self.state.scored += 1

    def verdict(self, is_adapted: bool) -> Verdict:
        """Evidence adds up over trials. A sample that is scored again counts once."""
        store, evidence = self.store, self.store.column(EVIDENCE)
        errors = store.column(ERRORS)["of"][:, : self.contenders]
        slots = np.flatnonzero(store.column(SCORED))
        errors, best = errors[slots], CANDIDATE
        if self.state.follows and _lead(errors[:, ANSWERING, 0] - errors[:, CANDIDATE, 0]) < -1:
            best = ANSWERING
        gains = errors[:, FROZEN] - errors[:, best]
        is_doubted = is_adapted and _lead(gains[:, 0]) < -WINNING_LEAD
        evidence["weight"] *= (DOUBTED_FADING if is_doubted else FADING) if len(slots) else 1
        evidence["gains"][slots], evidence["weight"][slots] = gains, 1
        known = evidence[evidence["weight"] > 0]
        # The errors are what counts, and the loss tells more from few samples.
        lead = sum(_lead(column, known["weight"]) for column in known["gains"].T) / 2
        self.state.is_clear[...] = lead > CLEAR_LEAD
        if len(known) < MIN_EVIDENCE or lead <= (0 if is_adapted else WINNING_LEAD):
            best = FROZEN
        elif gains[:, 0].sum() <= 0:  # No adapter takes over but by its own trial.
            best = ANSWERING if self.state.follows else FROZEN
        return Verdict(best, lead, len(known))

    def _known(self, contender: int) -> np.ndarray:
        lacks_some = contender == CANDIDATE and not self.state.follows
        return np.flatnonzero(
            self.fit.is_trusted() & (self.store.column(ENCODED) | (not lacks_some))
        )

    def _is_kept(self) -> np.ndarray:
        return self.store.column(NBYTES) > 0


def _lead(gains: np.ndarray, weights: np.ndarray | float = 1) -> float:
    """Their weighted mean, in standard errors."""
    if len(gains) < 2:
        return 0
    shares = np.broadcast_to(weights, gains.shape) / np.broadcast_to(weights, gains.shape).sum()
    mean = shares @ gains
    return float(mean / (np.linalg.norm(shares * (gains - mean)) + 1e-12))
