"""Prequential monitoring: predicting on arrivals before they are learned."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from streamcl.budget.ledger import Bill
from streamcl.core.jit import compiled
from streamcl.core.state import Part
from streamcl.engine.components import TrainContext
from streamcl.engine.evidence import Chances, Errors
from streamcl.engine.interfaces import Unlearner
from streamcl.engine.monitor.calibration import Calibration
from streamcl.engine.monitor.drift import DriftAdapter
from streamcl.engine.monitor.error_log import ErrorLog
from streamcl.engine.monitor.novelty import Novelty, NoveltyScore
from streamcl.engine.predictor import Examined, StorePredictor
from streamcl.engine.prior import ClassPrior
from streamcl.memory.store import ARRIVED, Store
from streamcl.rules.arrays import flat
from streamcl.rules.calibration import MAX_REACH, MIN_REACH, NEWEST_SHARE
from streamcl.rules.chances import note_lists, note_logits
from streamcl.rules.drift import DETECT_FLOPS, judge_errors
from streamcl.rules.prior import COMPARE_FLOPS

#: The log has an entry for each this many spare bytes, within these limits.
NBYTES_PER_ENTRY, MIN_ENTRIES, MAX_ENTRIES = 2048, 64, 4096
#: A covariance and its factor may take this share of them, and have this many rows.
COVARIANCE_SHARE, MAX_WHITENED = 1 / 16, 1024
#: The evidence falls to 1/e where one part in this many of it was corrected.
DISTRUST = 20
#: With one sample a class, none can be held out. The best factor then grows so with the classes.
CLASSES_POWER, TRUST = 0.12, 3
#: Enough for Platt scaling to converge.
NEWTON_STEPS = 12


class _Newest(Part):
    """The slots of the last arrivals, of which those after the arrival `seen` are unwatched."""

    arrays = ("slots", "seen", "purse", "usual_error", "errors")

    def __init__(self, rows: int) -> None:
        self.slots = np.zeros(rows, np.int64)
        self.seen, self.purse, self.errors = (np.zeros((), np.int64) for _ in range(3))
        self.usual_error = np.zeros(())


class PrequentialMonitor:
    def __init__(
        self,
        context: TrainContext,
        stored: StorePredictor,
        unlearner: Unlearner,
        prior: ClassPrior | None,
    ) -> None:
        assert context.parts.monitoring
        self.prior = prior
        self.options, self.stored, self.target = context.parts.monitoring, stored, context.target
        self.network, memory, spare_nbytes = (
            context.weights.network,
            context.memory,
            context.spare_nbytes,
        )
        self.source = memory.store if memory.admission else memory.recent
        inputs, trace, inline = self.network.inputs, self.network.trace, self.options.inline
        self.width = inputs.shape.height if inputs.observes and not inline else trace.feature_width
        #: Whether the network's learning moves the embeddings of old samples.
        self.embeddings_move = not (inputs.observes or inline)
        entries = int(min(max(spare_nbytes / NBYTES_PER_ENTRY, MIN_ENTRIES), MAX_ENTRIES))
        fits = self.width <= MAX_WHITENED and 8 * self.width**2 <= COVARIANCE_SHARE * spare_nbytes
        whitens = fits and not (self.embeddings_move or inputs.observes)
        self.novelty: Novelty = NoveltyScore(self.width, whitens, max(MIN_ENTRIES, entries // 8))
        self.calibration, self.newest = Calibration(), _Newest(max(2, trace.rows // 2))
        self.weighing = memory.weighing
        self.evidence = Errors() if self.target.scale_state() else Chances()
        #: Unless the quick readers have the last word, and so give the evidence.
        self.gives_evidence = True
        self.drift: DriftAdapter | None = None
        if self.options.follows_drift:
            self.drift = DriftAdapter(
                context,
                stored,
                unlearner,
                ErrorLog(entries, unsteady=self.embeddings_move),
                self._start_afresh,
                self.width,
            )

    def tables(self) -> dict[str, Part]:
        own = {"calibration": self.calibration, "familiarity": self.novelty}
        drift = self.drift and {"mistakes": self.drift.error_log, "doubts": self.drift.state}
        return {**own, "watched": self.newest, "evidence": self.evidence, **(drift or {})}

    def note(self, slot: int, arrival: int) -> None:
        self.newest.slots[arrival % len(self.newest.slots)] = slot

    def strangeness(self, embeddings: np.ndarray) -> np.ndarray:
        """Of questions. A column that only grows counts as usual, wherever it has got to."""
        columns, novelty = self.network.inputs.growing_columns(), self.novelty
        if len(columns) and isinstance(novelty, NoveltyScore) and novelty.counts.any():
            embeddings = embeddings.copy()
            embeddings[:, columns] = np.average(novelty.means[:, columns], 0, novelty.counts)
        return novelty.distances(embeddings)

    def max_flops(self, samples: int) -> int:
        """Of the next `resolve` and `look`."""
        resolving = self.drift.max_flops(samples) if self.drift else 0
        return resolving + (self._round_flops() if self._can_pay() else 0)

    def resolve(self, samples: int, rate: Callable[[], Fraction]) -> Iterator[Bill]:
        """Look into a change of rule, if that is due."""
        if self.drift and self.drift.max_flops(samples):
            yield from self.drift.resolve(samples, rate(), self._contradicted)

    def look(self, samples: int, work_flops: int) -> Iterator[Bill]:
        """Just before a piece of work, which is when its predictions cost least: in one batch."""
        if self.options.inline:
            return
        newest, arrived = self.newest, self.source.column(ARRIVED)
        seen, noted = int(newest.seen), set(newest.slots.tolist())
        slots = [slot for slot in noted if slot < len(arrived) and arrived[slot] > seen]
        if slots and seen and self._can_pay():
            order = np.array(sorted(slots, key=arrived.__getitem__))
            flops = self.stored.flops(len(order)) + len(order) * self.flops()
            yield Bill({"watching": flops})
            newest.purse[...] = int(newest.purse) - flops
            self.observe(self.stored.examine(self.source, order), self.source, order)
            self.settle()
        newest.seen[...] = samples
        newest.purse[...] = min(0, int(newest.purse) + int(self.options.share * work_flops))

    def observe(
        self, examined: Examined, store: Store, slots: np.ndarray, could_be_right: bool = True
    ) -> None:
        """Take predictions that were made before their samples were learned.

        A miss on a class's first sample says nothing of how sure the head should be.
        """
        (embeddings, outputs, values), labels = examined, store.labels[slots]
        weights, arrivals = self._weights(store, slots), store.column(ARRIVED)[slots]
        if not np.isfinite(outputs.sum() + embeddings.sum()):
            return
        if self.gives_evidence and could_be_right:
            self._give_evidence(examined, labels, weights)
        self.novelty.score(embeddings, labels)
        if not self.embeddings_move:
            self.novelty.observe(embeddings, labels)
        if self.target.classifies:
            outputs = outputs.astype(np.float64)
            if could_be_right:
                offsets = self.prior.offsets if self.prior else None
                self.calibration.observe(outputs, labels, weights, offsets)
            if self.prior and could_be_right:
                self.prior.compare_logits(outputs, float(self.calibration.factor), labels, weights)
            guesses = outputs.argmax(1)
        elif not self.target.has_amounts:
            self.target.watch(outputs, values, weights)
            return
        else:
            errors, newest = self._errors(outputs, values), self.newest
            guesses, judged = np.empty(len(errors), np.int32), flat(newest.errors)
            compiled(judge_errors)(errors, len(errors), flat(newest.usual_error), judged, guesses)
        if self.drift and (rise := self.drift.error_log.observe(labels, guesses, arrivals)):
            self.drift.suspect(rise)

    def recalibrate(
        self, outputs: np.ndarray, values: np.ndarray | None, store: Store, slots: np.ndarray
    ) -> None:
        """By these held-out predictions alone."""
        labels, weights = store.labels[slots], self._weights(store, slots)
        self.calibration.restart((self.network.head.classes / 4) ** CLASSES_POWER, TRUST)
        self.target.fade(0)
        if len(labels) and self.target.classifies:
            self.calibration.observe(outputs.astype(np.float64), labels, weights)
        elif len(labels):
            self.target.watch(outputs, values, weights)
        self.calibration.settle()
        for _ in range(NEWTON_STEPS):
            self.target.settle()

    def discount(self, slots: np.ndarray, samples: int) -> int:
        """These were scored against targets that no longer hold. Returns the FLOPs that it took.

        Their part in the evidence is not kept, so all of it fades, the more the newer they are.
        """
        arrivals = self.source.column(ARRIVED)[slots]
        reach = np.clip(NEWEST_SHARE * samples, MIN_REACH, MAX_REACH)
        left = np.exp((arrivals.astype(np.int64) - samples) % -(2**32) / reach)
        share = (left * self._weights(self.source, slots)).sum() / reach
        for part in (self.calibration, self.prior, self.target, self.evidence):
            if part:
                part.fade(math.exp(-DISTRUST * share))
        return self.drift.discount(slots) if self.drift else 0

    def settle(self) -> None:
        """Called only as the weights change, so that predictions hold in between."""
        self.calibration.settle()
        self.novelty.settle()
        self.target.settle()

    def _contradicted(
        self, outputs: np.ndarray, labels: np.ndarray, values: np.ndarray | None
    ) -> np.ndarray:
        """Which of these samples the network now clearly disagrees with."""
        if not self.target.classifies:
            return self._errors(outputs, values) > self.newest.usual_error
        return outputs.max(1) > outputs[np.arange(len(labels)), labels]

    def flops(self) -> int:
        """Of `observe`, for one sample."""
        classes = self.network.head.classes
        rules = COMPARE_FLOPS * classes * bool(self.prior) + DETECT_FLOPS * bool(self.drift)
        rules += self.evidence.flops(classes, self.width)
        return self.novelty.flops(classes) + self.calibration.flops(classes) + rules

    def _give_evidence(self, examined: Examined, labels: np.ndarray, weights: np.ndarray) -> None:
        (embeddings, outputs, values), evidence = examined, self.evidence
        outputs, scale = outputs.astype(np.float64), self.target.scale_state()
        if isinstance(evidence, Errors):
            assert scale
            assert values is not None
            answers = self.target.decode(outputs, 1).ravel().tolist()
            samples = zip(answers, values.ravel().tolist(), weights.tolist(), strict=True)
            for embedding, sample in zip(embeddings, samples, strict=True):
                evidence.observe(scale, embedding, sample)
            return
        state, shape = evidence.state(outputs.shape[1]), outputs.shape
        if threshold := self.target.threshold_state():
            lists = np.array(values, np.int32).ravel()
            compiled(note_lists)(state, outputs.ravel(), threshold.line, lists, weights, shape)
        else:
            offsets = self.prior.offsets if self.prior else np.zeros(shape[1])
            factor = float(self.calibration.factor)
            compiled(note_logits)(state, outputs.ravel(), factor, offsets, labels, weights, shape)

    def _weights(self, store: Store, slots: np.ndarray) -> np.ndarray:
        return np.asarray(self.weighing.relative(store.weights(slots)))

    def _start_afresh(self) -> None:
        """Another rule holds from now on."""
        self.calibration.losses[:] = 0
        self.evidence.fade(0)

    def _errors(self, outputs: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        return np.abs(self.target.decode(outputs.astype(np.float64), 1) - values).ravel()

    def _can_pay(self) -> bool:
        return not (self.options.inline or int(self.newest.purse) < 0)

    def _round_flops(self) -> int:
        rows = len(self.newest.slots)
        return self.stored.flops(rows) + rows * self.flops()
