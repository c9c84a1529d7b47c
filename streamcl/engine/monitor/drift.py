"""Telling concept drift from other causes of errors, and then sorting out the memory.

Both classes' older samples are quarantined at once, and so not replayed. That destroys nothing: if
the new labels cease, the samples are trusted again. Only a rule that still holds at each hearing is
proven. The samples are then reviewed, and those that it contradicts are dropped.
docs/guides/drift.md gives the reasons.
"""

from collections.abc import Callable, Generator, Iterator
from fractions import Fraction

import numpy as np

from streamcl.budget.ledger import Bill, total_of
from streamcl.core.state import Counters
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Unlearner
from streamcl.engine.monitor.error_log import ErrorLog, Rise
from streamcl.engine.monitor.novelty import squared_distances
from streamcl.engine.predictor import StorePredictor
from streamcl.engine.recent.mixture import Mixture
from streamcl.memory.store import ARRIVED, QUARANTINED
from streamcl.rules.drift import MIN_ERRORS

#: The samples that one trial of a rise looks at: new ones, and old ones of each of its classes.
NEW_ROWS, OLD_ROWS = 128, 64
#: Noisy labels are scattered, so a new error's neighbours must be errors too: this share of them,
#: or this many standard deviations more than by chance.
MIN_AGREEMENT, MIN_SPREADS = 0.6, 3
#: The errors may on average lie this far out among the old samples. After a shift it is near 1.
MAX_STRANGENESS = 0.85
#: A review waits for this many new samples of those classes, or for `LONGEST_WAIT` of any.
PROBATION, LONGEST_WAIT = 600, 6000
#: The first hearings wait for this many samples of the label that has spread, or three times as
#: many numbers. The last comes just before the review.
HEARD_AFTER = (32, 128)
#: Failing those, the first waits this many times as long as the alarm took, and at least so long.
PATIENCE, MIN_WAIT = 10, 300
_HEARINGS = len(HEARD_AFTER) + 1
#: A rule still holds if the newest samples contradict the old ones this share as often as at first.
STILL_HOLDS = 1 / 4
#: Numbers have a new rule if the network misses the old ones by this many times as much.
MIN_MISS = 1.25
#: Their alarm needs the new ones missed by so many standard errors more, since some run of large
#: errors comes by chance in any long stream.
MIN_RISE = 6
#: One review takes this many samples, and reviews take at most this share of the FLOPs.
REVIEWED_ROWS, REVIEW_SHARE, MIN_PAUSE = 128, 0.2, 8


#: From the outputs, the labels and any amounts, to the samples that the network disagrees with.
Contradicted = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]


class DriftAdapter:
    def __init__(
        self,
        context: TrainContext,
        stored: StorePredictor,
        unlearner: Unlearner,
        error_log: ErrorLog,
        on_change: Callable[[], None],
        width: int,
    ) -> None:
        self.weights, self.memory, self.store, self.rng = (
            context.weights,
            context.memory,
            context.memory.store,
            context.rng,
        )
        self.stored, self.unlearner = stored, unlearner
        self.error_log, self.on_change, self.width = error_log, on_change, width
        self.target = context.target
        #: The quick readers, which hear how each change ends.
        self.mixture: Mixture | None = None
        self.inputs = context.weights.network.inputs
        self.state = Counters(
            *("label", "guess", "start", "permille"),  # a rise to look into, if `start` is not 0
            *("tried_label", "tried_guess", "changed_at", "alarm_at"),  # the last one confirmed
            *("hearings", "review_at"),  # those that it has yet to pass, and when to look next
        )

    def suspect(self, rise: Rise) -> None:
        state = self.state
        state.label[...], state.guess[...], state.start[...] = rise[:3]
        state.permille[...] = 1000 * rise.rate

    def drop_class(self, index: int) -> None:
        """Later classes have moved down. A change that concerned this one is dismissed."""
        state = self.state
        state.start[...] = 0
        for tried in (state.tried_label, state.tried_guess):
            tried[...] = -2 if tried == index else tried - (tried > index)

    def discount(self, slots: np.ndarray) -> int:
        """These are being corrected, and may be what raised an alarm. Returns the FLOPs."""
        store, state, arrived = self.store, self.state, self.store.column(ARRIVED)
        self.error_log.remove(arrived[slots])
        state.start[...] *= not (arrived[slots] >= state.start).any()
        raised = (arrived >= state.changed_at) & (arrived <= state.alarm_at)
        raised &= store.labels == state.tried_label
        if (
            not (state.review_at and raised[slots].any())
            or raised.sum() - raised[slots].sum() >= MIN_ERRORS
        ):
            return 0
        return total_of(self._lift())

    def max_flops(self, samples: int) -> int:
        """Of the next `resolve`."""
        if self.state.start:
            moving = self.unlearner.withdrawal_flops(self.store.size)
            return self._price(NEW_ROWS + 2 * OLD_ROWS) + moving
        if 0 < int(self.state.review_at) <= samples and self.state.hearings:
            if not self._is_due(samples):
                return 1  # Enough to be asked, and to say when to look again.
            moving = self.unlearner.withdrawal_flops(self.store.size)
            return self._price(2 * NEW_ROWS + 3 * OLD_ROWS) + moving
        if 0 < int(self.state.review_at) <= samples:
            moving = self.unlearner.withdrawal_flops(REVIEWED_ROWS)
            return self._price(REVIEWED_ROWS + NEW_ROWS) + moving
        return 0

    def resolve(self, samples: int, rate: Fraction, judge: Contradicted) -> Iterator[Bill]:
        state = self.state
        if state.start:
            label, guess, start = map(int, (state.label, state.guess, state.start))
            rise = Rise(label, guess, start, int(state.permille) / 1000)
            state.start[...] = 0
            if (yield from self._is_a_new_rule(rise, samples)):
                yield from self._quarantine(rise, samples)
            else:
                errors = np.count_nonzero(self.error_log.since(rise.start, rise.guess)[1])
                self.error_log.patience[rise.label] = 1 + errors // 2
        elif 0 < state.review_at <= samples and state.hearings:
            state.review_at[...] = samples + MIN_PAUSE
            if self._is_due(samples):
                yield from self._hear(samples)
        elif 0 < state.review_at <= samples:
            pause = int(self.max_flops(samples) / (REVIEW_SHARE * rate))
            state.review_at[...] = samples + max(pause, MIN_PAUSE)
            yield from self._review(samples, judge)

    def _is_a_new_rule(self, rise: Rise, samples: int) -> Generator[Bill, None, bool]:
        store, classifies = self.store, rise.guess >= 0
        arrived, trusted = store.column(ARRIVED), ~store.column(QUARANTINED)
        arrivals, wrong = self.error_log.since(rise.start, rise.guess if classifies else None)
        _, slots, entries = np.intersect1d(arrived, arrivals, return_indices=True)
        new, wrong = slots[-NEW_ROWS:], wrong[entries][-NEW_ROWS:]
        older, taken_for = arrived < rise.start, rise.guess if classifies else rise.label
        old = self._some(older & (store.labels == taken_for), OLD_ROWS)
        own = self._some(older & trusted & (store.labels == rise.label), OLD_ROWS * classifies)
        errors = np.flatnonzero(wrong & (store.labels[new] == rise.label))
        if len(errors) < 3 or len(old) < 10:
            return False
        # A class that has fallen quiet would be lost, so its errors must be seen to go on.
        if classifies and self._is_quiet(rise.guess, rise.start):
            goes_on = arrived[new[errors]] > (rise.start + samples) / 2
            if np.count_nonzero(goes_on) < MIN_ERRORS:
                return False
        yield Bill({"watching": self._price(len(new) + len(old) + len(own))})
        embeddings, outputs, values = self.stored.examine(store, np.concatenate([new, old, own]))
        new_embeddings, old_embeddings, _ = np.split(embeddings, [len(new), len(new) + len(old)])
        ranks = np.sort(_gaps(old_embeddings)).searchsorted(
            _gaps(new_embeddings[errors], old_embeddings)
        )
        if ranks.mean() > MAX_STRANGENESS * len(old):
            return False
        if not classifies:
            now, before = np.split(np.abs(outputs[:, 0] - self.target.standard(values)), [len(new)])
            error = before.std() * np.sqrt(1 / len(now) + 1 / len(before))
            return bool(now.mean() - before.mean() > MIN_RISE * error)
        # A network that has merely got worse at a class fails on its old samples too.
        if len(own) and np.mean(outputs[-len(own) :].argmax(1) == rise.guess) > rise.rate / 2:
            return False
        distances = squared_distances(new_embeddings, new_embeddings)
        np.fill_diagonal(distances, np.inf)
        nearest = distances[errors].argsort(1)[:, : min(3, len(new) - 1)]
        agreement = np.mean(store.labels[new][nearest] == rise.label)
        chance = len(errors) / len(new)
        spread = np.sqrt(chance * (1 - chance) * 2 / nearest.size)  # Most pairs count twice.
        return bool(agreement >= min(MIN_AGREEMENT, chance + MIN_SPREADS * spread))

    def _is_quiet(self, label: int, since: int) -> bool:
        return not (self.store.labels[self.store.column(ARRIVED) >= since] == label).any()

    def _quarantine(self, rise: Rise, samples: int) -> Iterator[Bill]:
        store, classes = self.store, sorted({rise.label, rise.guess} - {-1})
        older = (store.column(ARRIVED) < rise.start) & np.isin(store.labels, classes)
        slots = np.flatnonzero(older & ~store.column(QUARANTINED))
        yield Bill({"watching": self.unlearner.withdrawal_flops(store.size)})
        self.unlearner.withdraw(slots)
        store.column(QUARANTINED)[slots] = True
        self._start_afresh(classes)
        if self.mixture:
            self.mixture.window.mute(classes, samples - rise.start + 1)
        state = self.state
        state.tried_label[...], state.tried_guess[...], state.changed_at[...] = rise[:3]
        state.alarm_at[...], state.hearings[...], state.review_at[...] = (
            samples,
            _HEARINGS,
            samples + 1,
        )

    def _start_afresh(self, classes: list[int]) -> None:
        self.weights.restart_average()  # It would go on answering by the other rule.
        if self.inputs.vocabulary:
            self.inputs.vocabulary.restart()
        self.error_log.clear(classes)
        self.on_change()

    def _is_due(self, samples: int) -> bool:
        store, state = self.store, self.state
        if state.hearings == 1:
            return self._has_served(samples)
        since = (store.column(ARRIVED) > state.alarm_at) & (store.labels == state.tried_label)
        enough = HEARD_AFTER[_HEARINGS - int(state.hearings)] * (1 if state.tried_guess >= 0 else 3)
        longest = max(MIN_WAIT, PATIENCE * (state.alarm_at - state.changed_at))
        longest = min(LONGEST_WAIT, longest * (1 if state.hearings == _HEARINGS else 4))
        return bool(
            since.sum() >= min(enough, store.capacity // 4) or samples - state.alarm_at > longest
        )

    def _has_served(self, samples: int) -> bool:
        """Whether the new rule has had its time to be learned."""
        store = self.store
        enough = np.count_nonzero(self._newer()) >= min(PROBATION, store.capacity // 2)
        return bool(enough or samples - self.state.changed_at > LONGEST_WAIT)

    def _newer(self) -> np.ndarray:
        store = self.store
        newer = store.column(ARRIVED) >= self.state.changed_at
        is_doubted = np.zeros(len(store.class_sizes), np.bool_)
        is_doubted[store.labels[store.column(QUARANTINED)]] = True
        return newer & is_doubted.take(store.labels)

    def _hear(self, samples: int) -> Iterator[Bill]:
        state = self.state
        classes = sorted({int(state.tried_label), int(state.tried_guess)} - {-1})
        if min(classes) >= 0 and (yield from self._still_holds(samples)):
            state.hearings -= 1
            if state.hearings == _HEARINGS - 1:
                yield Bill({}, event="rule_changes")
                self.unlearner.start_over(classes)
                if self.mixture:
                    window = self.mixture.window
                    window.keep(~window.muted[: window.size])
            return
        yield from self._lift()

    def _lift(self) -> Iterator[Bill]:
        store, state = self.store, self.state
        slots = np.flatnonzero(store.column(QUARANTINED))
        yield Bill({"watching": self.unlearner.withdrawal_flops(len(slots))})
        store.column(QUARANTINED)[slots] = False
        self.unlearner.restore(slots)
        self._start_afresh(np.unique(store.labels[slots]).tolist())
        state.hearings[...], state.review_at[...] = 0, 0
        if self.mixture:
            self.mixture.window.muted[:] = False
            self.mixture.restart()

    def _still_holds(self, samples: int) -> Generator[Bill, None, bool]:
        """The network has unlearned the old rule, so the nearest old sample speaks for it."""
        store, state, arrived = self.store, self.state, self.store.column(ARRIVED)
        spread, older = store.labels == state.tried_label, arrived < state.changed_at
        late = self._some(spread & (arrived > (state.alarm_at + samples) / 2), NEW_ROWS)
        early = self._some(spread & ~older & (arrived <= state.alarm_at), NEW_ROWS)
        own = self._some(spread & older, OLD_ROWS)
        other = self._some(older & (store.labels == state.tried_guess), 2 * OLD_ROWS)
        classifies = state.tried_guess >= 0
        if len(late) < 3:
            return False
        if not (len(other if classifies else own) and len(early)):
            return True  # The memory has nothing left to say against it.
        groups = late, early, own, other
        yield Bill({"watching": self._price(len(slots := np.concatenate(groups)))})
        embeddings, outputs, values = self.stored.examine(store, slots)
        of_group = np.repeat(range(4), list(map(len, groups)))
        if not classifies:
            errors = np.abs(outputs[:, 0] - self.target.standard(values))
            return bool(errors[of_group == 2].mean() > MIN_MISS * errors[of_group == 0].mean())
        distances = squared_distances(embeddings, embeddings[of_group >= 2])
        np.fill_diagonal(distances[len(late) + len(early) :], np.inf)
        against = distances.argmin(1) >= len(own)
        now, at_first, usual = (
            np.mean(against[of_group == n]) if len(groups[n]) else 0 for n in range(3)
        )
        # Where neighbours cannot tell the two rules apart, the alarm's own evidence stands.
        is_quiet = self._is_quiet(int(state.tried_guess), int(state.changed_at))
        stands = at_first - usual < 0.25 and not (is_quiet and usual < 0.1)
        return bool(stands or now - usual >= STILL_HOLDS * max(at_first - usual, 0.1))

    def _review(self, samples: int, judge: Contradicted) -> Iterator[Bill]:
        store, state = self.store, self.state
        if not (quarantined := store.column(QUARANTINED)).any():
            state.review_at[...] = 0
            return
        if not self._has_served(samples):
            return
        slots, new = (
            np.flatnonzero(quarantined)[:REVIEWED_ROWS],
            self._some(self._newer(), NEW_ROWS),
        )
        flops = self._price(len(slots) + len(new)) + self.unlearner.withdrawal_flops(len(slots))
        yield Bill({"watching": flops})
        embeddings, outputs, values = self.stored.examine(store, np.concatenate([slots, new]))
        labels = store.labels[np.concatenate([slots, new])]
        contradicted = judge(outputs, labels, values)[: len(slots)]
        # Where no new sample has come, the new rule has nothing to say.
        old_embeddings, new_embeddings = np.split(embeddings, [len(slots)])
        if len(new) > 1:
            contradicted &= (
                _gaps(old_embeddings, new_embeddings) <= 1.5 * _gaps(new_embeddings).max()
            )
        quarantined[slots] = False
        self.unlearner.restore(slots[~contradicted])
        if contradicted.any():
            self.memory.evict(slots[contradicted])

    def _some(self, wanted: np.ndarray, maximum: int) -> np.ndarray:
        slots = np.flatnonzero(wanted)
        return self.rng.choice(slots, min(maximum, len(slots)), replace=False)

    def _price(self, rows: int) -> int:
        """Of examining them, and of their distances."""
        return self.stored.flops(rows) + 2 * rows * NEW_ROWS * self.width


def _gaps(embeddings: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    """Each one's squared distance to the nearest of `others`, or of its fellows."""
    distances = squared_distances(embeddings, embeddings if others is None else others)
    if others is None:
        np.fill_diagonal(distances, np.inf)
    return distances.min(1)
