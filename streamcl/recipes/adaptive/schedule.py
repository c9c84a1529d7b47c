"""The kernel head's work first; and then training, trials and changes of encoder."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from streamcl.budget.ledger import Bill, Work, total_of
from streamcl.core.devices import upload
from streamcl.core.host import ExactArithmetic
from streamcl.core.interrupts import uninterrupted
from streamcl.core.linalg import with_length
from streamcl.core.state import Counters, Part
from streamcl.engine.components import Parts, TrainContext
from streamcl.engine.predictor import Examined
from streamcl.engine.schedule import Standing
from streamcl.memory.episodic import NOT_STORED, Notes
from streamcl.memory.store import SOURCE, Values
from streamcl.recipes.adaptive import debts
from streamcl.recipes.adaptive.adapters import Adapters
from streamcl.recipes.adaptive.keeping import KeepingSchedule
from streamcl.recipes.adaptive.memory import ADAPTED_FLOPS, FROZEN_FLOPS
from streamcl.recipes.adaptive.pace import MIN_SAMPLES, Pace
from streamcl.recipes.adaptive.trials import (
    CANDIDATE,
    CANDIDATE_POINTS,
    ENCODED,
    ENCODED_IN,
    EVIDENCE,
    FROZEN,
    FROZEN_POINTS,
    PENDING,
    Trials,
)
from streamcl.recipes.kernel.local import EMBEDDED
from streamcl.recipes.kernel.points import encoded
from streamcl.samples.kind import INPUTS, Encoded, Fields

#: An adapter's passes for each arrival. With fewer, a candidate could not keep up with the store.
MIN_PASSES, MAX_PASSES = 1.5, 32
#: A candidate encodes this many samples at once, or as many as so many arrivals pay for.
ENCODED_ROWS, ENCODED_ARRIVALS = 32, 2
#: A trial with a deadline starts this many times its length ahead, and so many arrivals more.
TRIAL_MARGIN, SPARE_ARRIVALS = 1.3, 8

log = logging.getLogger("streamcl")


class AdaptiveSchedule(KeepingSchedule):
    def __init__(self, context: TrainContext, training: Parts, passes: int) -> None:
        """`passes` of the frozen encoder are what the usual budget brings with each sample."""
        super().__init__(context)
        self.passes = passes
        self.trials = Trials(self.store, self.fit, self.points.frozen_width)
        self.adapters, self.debts, self.pace = (
            Adapters(context, training),
            debts.Debts(self.store),
            Pace(),
        )
        #: Whether an adapter answers, and whether the live one is a later state of it.
        self.answerer = Counters("is_adapted", "is_followed")

    def due(self) -> Work | None:
        if (work := super().due()) or self.pace.purse <= 0 or self.progress.is_saving:
            return work
        if not (work := self._trial_step() if self.trials.state.is_open else self._next_step()):
            return None
        # The head must be left enough for the next sample.
        kept = self._head_flops() + 2 * int(self.memory.recent.column(FROZEN_FLOPS).max())
        return Work(work.max_flops + kept, partial(self._from_the_purse, work))

    def notes(self, sample: Encoded, values: Values) -> Notes:
        """It is also when the purse is filled, and when time runs out for an adapter."""
        notes, ledger = super().notes(sample, values), self.byte_budget.ledger
        own, frozen = notes[ADAPTED_FLOPS], notes[FROZEN_FLOPS]
        income = int(ledger.rate(self._update_flops(frozen))) - frozen - own - self._head_flops()
        self.pace.earn(min(income, MAX_PASSES * own), self._arriving)
        if self.debts.within(self._clock) is not None:
            with uninterrupted(), ExactArithmetic(self.network.device):
                ledger.counts["correction_flops"] += total_of(self._settle_debts())
        return notes

    @property
    def foresees(self) -> bool:
        """A trial may end with another encoder."""
        return super().foresees and not self.trials.state.is_open

    def standing(self) -> Standing:
        owed_within = self.debts.within(self._clock)
        return (
            super()
            .standing()
            ._replace(is_adapted=bool(self.answerer.is_adapted), owed_within=owed_within)
        )

    def tables(self) -> dict[str, Part]:
        own = {"adapters": self.adapters, "pace": self.pace, "debts": self.debts}
        return super().tables() | own | {"trials": self.trials.state, "answerer": self.answerer}

    def loaded(self) -> None:
        if self.answerer.is_adapted:
            self.weights.serving_network = self.adapters.encoder()

    def start_over(self, classes: list[int]) -> None:
        super().start_over(classes)
        self.pace.wake()

    def forgetting(self, slots: np.ndarray, positions: np.ndarray) -> int:
        self.debts.forgetting(slots, self._clock)
        return 0

    def corrected(self) -> int:
        return total_of(self._settle_debts()) + super().corrected()

    def reread(self) -> None:
        super().reread()
        self._close()
        self.debts.clear(debts.ANSWERING)
        self.store.column(EVIDENCE)["weight"] = 0
        self.pace.wake()
        self.pace.failures[...] = 0
        total_of(self._restart())

    def encode_again(self) -> Iterator[Bill]:
        yield from super().encode_again()
        self.store.fields[FROZEN_POINTS][: self.store.size].flatten(1).copy_(self._encoded_part())

    @property
    def _clock(self) -> int:
        return int(self.pace.clock)

    def _prices(self, values: np.ndarray) -> Notes:
        return {**super()._prices(values), ADAPTED_FLOPS: self.adapters.flops(values[None])}

    def _from_the_purse(self, work: Work) -> Iterator[Bill]:
        for bill in work.run():
            self.pace.purse -= sum(bill.price.values())
            yield bill

    def _next_step(self) -> Work | None:
        pace, follows = self.pace, bool(self.answerer.is_followed)
        if not self.adapters.can_train:
            return None
        if pace.income < MIN_PASSES * self.store.column(ADAPTED_FLOPS).mean():
            return None
        # A successor must be tried before either adapter has to go, and gets all the time there is.
        replaces = self.debts.due_at[debts.ANSWERING] != debts.NEVER and not follows
        goal = min(self.debts.restart_at(), self.debts.due_at[debts.ANSWERING])
        lasts = SPARE_ARRIVALS + TRIAL_MARGIN * self.trials.flops(follows, whole=True) / pace.income
        if not follows and self._clock + lasts >= goal:
            is_due = pace.trained > 0 and self.store.size >= MIN_SAMPLES
            if not is_due and self.debts.restart_at() == goal:
                return Work(0, self._restart)
        else:
            is_due = not replaces and pace.wants_trial(
                self.trials.flops(follows), self.store.size, follows
            )
        return Work(0, self._open) if is_due else Work(self.adapters.step.max_flops(), self._train)

    def _train(self) -> Iterator[Bill]:
        with self.weights.unobserved():
            for bill in self.adapters.train():
                self.pace.trained += sum(bill.price.values())
                yield bill
        self.debts.seen_by(debts.LIVE)[:] |= self.store.column("uses") > 0
        self.answerer.is_followed *= bool(self.adapters.counts.steps)  # It may have diverged.

    def _restart(self) -> Iterator[Bill]:
        self.adapters.restart()
        self.debts.clear(debts.LIVE)
        self.debts.started_at[...], self.answerer.is_followed[...] = self._clock, 0
        self.pace.begin_trial()
        yield from ()

    def _open(self) -> Iterator[Bill]:
        self.adapters.set_aside()
        self.debts.pass_on(debts.LIVE, debts.CANDIDATE)
        self.trials.open(bool(self.answerer.is_followed), self.debts.seen_by(debts.LIVE), self.rng)
        self.pace.begin_trial()
        yield from ()

    def _close(self) -> None:
        self.trials.close()
        self.adapters.candidate.clear()
        self.debts.clear(debts.CANDIDATE)

    def _trial_step(self) -> Work:
        trials, adapters = self.trials, self.adapters
        if self.store.column(PENDING).any():
            slots = trials.next_batch(ENCODED_ROWS, ENCODED_ARRIVALS * self.pace.income)
            batch = adapters.inputs.batch_of(self.store.column(SOURCE)[slots])
            flops = adapters.flops(batch)
            return Work(flops, partial(self._encode, slots, batch, flops))
        if trials.state.scored < trials.contenders:
            return Work(trials.scoring_flops(), self._score)
        return Work(self._change_flops(), self._take_over if trials.state.has_won else self._judge)

    def _encode(self, slots: np.ndarray, batch: np.ndarray, flops: int) -> Iterator[Bill]:
        yield Bill({"trials": flops})
        with self.weights.unobserved():
            points = self.adapters.encoded(batch)
        self.trials.keep(slots, points)

    def _score(self) -> Iterator[Bill]:
        yield Bill({"trials": self.trials.scoring_flops()})
        with self.weights.unobserved():
            self.trials.score(self.debts.seen_by(debts.CANDIDATE), self.network.head.classes)
        self.pace.purse[...] = min(0, self.pace.purse)  # It takes longer than its FLOPs say.

    def _judge(self) -> Iterator[Bill]:
        verdict = self.trials.verdict(bool(self.answerer.is_adapted))
        self.pace.judge(verdict, verdict.winner != FROZEN, self.network.head.classes)
        if verdict.winner == CANDIDATE:
            self.trials.encode_the_rest()
            return
        self._close()
        if verdict.winner == FROZEN and self.answerer.is_adapted:
            yield from self._freeze("it has done better on the latest samples")

    @torch.no_grad()
    def _take_over(self) -> Iterator[Bill]:
        store, trials, adapters = self.store, self.trials, self.adapters
        yield Bill({"adapters": adapters.merging_flops(), "trials": trials.carrying_flops()})
        if not trials.state.follows:  # An input that was too large to keep has no new point.
            self.memory.evict(np.flatnonzero(~store.column(ENCODED)))
        named = upload(np.flatnonzero(self.fit.naming == EMBEDDED), store.device)
        names = [self.fit.names.index_select(0, named)[:, :-1]] if len(named) else []
        points, *names = trials.points_of(CANDIDATE, *names)
        adapters.answering.copy_from(adapters.candidate)
        self.debts.pass_on(debts.CANDIDATE, debts.ANSWERING)
        store.column(ENCODED_IN)[store.column(ENCODED)] = 2 * trials.state.number
        self.weights.serving_network = adapters.encoder()
        if not self.answerer.is_adapted:
            log.warning("streamcl now answers by an adapted encoder, which has done better.")
        self.answerer.is_adapted[...] = 1
        # The live adapter is the candidate's own, unless it was started afresh meanwhile.
        self.answerer.is_followed[...] = bool(adapters.counts.steps)
        if names:
            self.fit.names.index_copy_(0, named, with_length(*names))
        yield from self._answer_by(points, keeps_names=bool(names))
        self._close()

    @torch.no_grad()
    def _freeze(self, reason: str) -> Iterator[Bill]:
        log.warning("streamcl answers by the frozen encoder again, since %s.", reason)
        self.weights.serving_network = self.network
        self.answerer.is_adapted[...] = self.answerer.is_followed[...] = 0
        self.adapters.drop_encoder()
        self.debts.clear(debts.ANSWERING)
        if self.trials.state.follows:
            self._close()
        yield from self._answer_by(self.trials.points_of(FROZEN)[0])

    def _settle_debts(self) -> Iterator[Bill]:
        """Whatever the budget allows."""
        overdue, is_open = self.debts.due_at <= self._clock, self.trials.state.is_open
        if overdue[debts.CANDIDATE]:
            self._close()
        if overdue[debts.ANSWERING]:
            yield from self._freeze("the adapted one had trained on a forgotten sample")
        is_free = (self.answerer.is_followed or not self.adapters.counts.steps) and not is_open
        restarts = self._clock >= self.debts.restart_at() and (is_free or self.pace.rests)
        if restarts or overdue[debts.LIVE]:
            yield from self._restart()

    def _change_flops(self) -> int:
        return self.adapters.merging_flops() + self.trials.carrying_flops() + self.refitting_flops()

    def _embed(self, position: int, watches: bool) -> Iterator[Bill]:
        yield from super()._embed(position, watches)
        if (slot := self.memory.recent.columns["stored_at"][position]) != NOT_STORED:
            self.trials.admit(slot)

    def _show(self, examined: Examined, position: int, counts: np.ndarray) -> None:
        super()._show(examined, position, counts)
        label = self.memory.recent.labels[[position]].astype(np.int64)
        fields = {name: torch.tensor(examined.values) for name in self.target.fields}
        loss = self.target.loss(torch.tensor(examined.outputs), torch.tensor(label), fields)
        if counts[label] and loss.isfinite():
            self.pace.note_loss(float(loss))

    def _beside(self, batch: Tensor, point: Tensor) -> Fields:
        if self.answerer.is_adapted:
            point = encoded(self.network, self.network.inputs.collated({INPUTS: batch})[INPUTS])
        frozen = point[:, : self.points.frozen_width].half()
        return {FROZEN_POINTS: frozen, CANDIDATE_POINTS: torch.zeros_like(frozen)}

    def _most_pass_flops(self, position: int) -> int:
        adapted = self.memory.recent.columns[ADAPTED_FLOPS][position] * self.answerer.is_adapted
        return super()._most_pass_flops(position) + int(adapted)

    def _unseen(self) -> np.ndarray:
        return np.flatnonzero(~self.debts.seen_by(debts.ANSWERING))
