"""Embedding each sample, and keeping the trend, the scales and the labels' names up to date."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from streamcl.budget.ledger import Bill, Work, total_of
from streamcl.core.devices import download, upload
from streamcl.core.host import ExactArithmetic
from streamcl.core.linalg import with_length
from streamcl.core.state import Counters, Part
from streamcl.engine.components import TrainContext
from streamcl.engine.predictor import Predictor
from streamcl.memory.admission import Proportional
from streamcl.memory.store import QUARANTINED, Store
from streamcl.recipes.closed_form.frozen import EMBEDDING_PER_SOLVE, FrozenSchedule
from streamcl.recipes.closed_form.memory import FeatureMemory
from streamcl.recipes.kernel.local import COPY_SHARE, EMBEDDED, NO_WORD, UNREAD, LocalFit
from streamcl.recipes.kernel.novelty import SCORED_ROWS, NearestNovelty
from streamcl.recipes.kernel.points import COLUMNS, PointPredictor, Points
from streamcl.samples.kind import INPUTS, Fields
from streamcl.samples.labels import Label

#: One update is this many samples' work, so that the usual budget of a quarter learns them all.
SAMPLES_PER_UPDATE = 4
#: The local fit makes up for a stale trend. So that is solved once the store has changed by this
#: share, or by this many samples.
SOLVE_SHARE, MAX_UNSOLVED = 0.05, 250
#: After this share, the store is surveyed: for the limit of strangeness, and for any scales.
SURVEY_SHARE = 0.15
#: Within this share of a backbone's variance, a sample is another with a trifle changed.
REPHRASED_SHARE = 0.1
#: A budget that would spend more than this share on held-out estimates goes by its predictions.
CALIBRATION_SHARE = 0.25
_ROWS_AT_ONCE = 1024


class KernelSchedule(FrozenSchedule):
    reuses_predictions = True

    def __init__(self, context: TrainContext) -> None:
        fit, admission = context.parts.readout, context.parts.admission
        assert isinstance(fit, LocalFit)
        assert isinstance(admission, Proportional)
        self.fit, self.trend, self.admission = fit, fit.trend, admission
        self.store = fit.store = context.memory.store
        self.points, self.evens = Points(context, fit), context.prior == "even"
        # Least squares learns the classes' shares itself.
        super().__init__(replace(context, prior=None), self.points, self)
        self.novelty = None
        if self.monitor:
            kept = min(SCORED_ROWS, max(32, context.spare_nbytes // 4096))
            self.novelty = self.monitor.novelty = NearestNovelty(self.store, kept)
        #: Whether statistics of the columns or the targets go into the sums, and so outdate them.
        self.moves = bool(len(self.points.scales) or self.target.scale_state())
        #: The samples that have changed since the last solve, and since the last survey.
        self.progress = Counters("unsolved", "unsurveyed")

    def due(self) -> Work | None:
        waiting, size, progress = self._waiting(), self.store.size, self.progress
        upkeep, changed = None, 0
        if size and progress.unsurveyed >= SURVEY_SHARE * size:
            upkeep, changed = Work(self._survey_flops(), self._survey), int(progress.unsurveyed)
        elif progress.unsolved >= max(1, min(SOLVE_SHARE * size, MAX_UNSOLVED)):
            upkeep, changed = Work(self.trend.solve_flops(), self._solve), int(progress.unsolved)
        if len(waiting):
            # A budget that has fallen behind spends on learning, and not on watching.
            watches = len(waiting) == 1
            position = self._rarest(waiting, self.admission.seen)
            flops = sum(self._price(self._most_pass_flops(position), watches).values())
            if not upkeep or changed * flops < EMBEDDING_PER_SOLVE * upkeep.max_flops:
                return Work(flops, partial(self._embed, position, watches))
        elif len(unread := self._unread_names()):
            return self._name(int(unread[0]))
        return upkeep

    def full_flops(self) -> int:
        """With a name for every sample, and each sample's share of the upkeep."""
        passes = self.trace.forward_flops_of(1) * (1 + self.fit.reads_names)
        return SAMPLES_PER_UPDATE * (passes + self._head_flops())

    def flops_to_change(self) -> int:
        flops, work = self.trace.forward_flops_of(1), self.due()
        return min(flops, work.max_flops) if work else flops

    @property
    def foresees(self) -> bool:
        """Only in int8 is a batch the same to the bit. A shorter budget may skip a sample."""
        updates = self.byte_budget.ledger.budget.updates_per_sample or 0
        return self.network.quantises and updates * SAMPLES_PER_UPDATE >= 1

    @torch.no_grad()
    def foresee(self, inputs: list[np.ndarray]) -> None:
        kind = self.network.inputs
        with self.weights.unobserved(), ExactArithmetic(self.network.device):
            self.points.foresee(
                [kind.reduced(values) for values in inputs if kind.is_brief(values)]
            )

    def predictor(self, task: Label | None) -> Predictor:
        usual, seen = super().predictor(task), self.admission.seen
        offsets = -np.log(np.maximum(seen, 1) / max(1, seen.max(initial=0))) if self.evens else None
        predictor = PointPredictor(
            self.weights, self.fit, self.target, usual.logit_scale, offsets, self.mixture
        )
        predictor.points = self.points
        return predictor

    def tables(self) -> dict[str, Part]:
        return {"trend": self.trend, "points": self.points, "progress": self.progress}

    def withdrawal_flops(self, samples: int) -> int:
        return samples * self.trend.add_flops()

    def start_over(self, classes: list[int]) -> None:
        """Samples that have left the store cannot be withdrawn, so they leave the sums."""
        if self.trend.count > self.store.drawable or self.memory.weighing.is_on:
            self._sum_again()

    def restandardised(self) -> None:
        self.progress.unsurveyed += self.store.size

    def renamed(self, index: int) -> None:
        self.fit.naming[index] = UNREAD
        self.fit.names[index].zero_()
        self.points.outdate()

    def corrected(self) -> int:
        self.points.forget_last()
        is_due = self.store.size and self.progress.unsurveyed >= SURVEY_SHARE * self.store.size
        bills = self._survey() if is_due else chain(self._solve(), self._calibrate())
        return total_of(bills)

    @torch.no_grad()
    def _embed(self, position: int, watches: bool) -> Iterator[Bill]:
        sample = (recent := self.memory.recent).read(np.array([position]))
        yield Bill(self._price(self._pass_flops(position, sample), watches), len(self.trace.blocks))
        with self.weights.unobserved():
            point = self.points.of_one(sample[INPUTS])
            beside = self._beside(sample[INPUTS], point)
        if watches and (self.monitor or self.mixture):
            self._show(
                self.points.examined(point, self.target.values(sample)),
                position,
                self.admission.seen,
            )
        self._add(point, recent, np.array([position]), sample)
        fields = {
            **sample,
            **beside,
            INPUTS: with_length(point),
            COLUMNS: sample[INPUTS][:, self.points.cut :],
        }
        assert isinstance(self.memory, FeatureMemory)
        self.memory.keep(position, fields, self.rng)
        recent.column("learned")[position] = True
        self._changed(1)

    def _beside(self, batch: Tensor, point: Tensor) -> Fields:
        """What the store keeps of a sample, beside its point and its target."""
        return {}

    def _pass_flops(self, position: int, sample: Fields) -> int:
        inputs = self.network.inputs
        return inputs.priced(self.trace, inputs.collated(sample)).forward_flops_of(1)

    def _most_pass_flops(self, position: int) -> int:
        return self.trace.forward_flops_of(1)

    def _unseen(self) -> np.ndarray:
        """The slots that stand for samples to come: those that the encoder has not trained on."""
        return np.arange(self.store.size)

    def _unread_names(self) -> np.ndarray:
        classes = self.network.head.classes * self.fit.reads_names
        return np.flatnonzero(self.fit.naming[:classes] == UNREAD)

    def _name(self, index: int) -> Work:
        if not (words := words_of(self.byte_budget.labels.labels[index])):
            return Work(0, partial(self._read_name, index, None, 0))
        ids = self.network.inputs.of_words(words)[None]
        flops = self.network.inputs.flops(self.weights.serving_network.trace, ids)
        return Work(flops, partial(self._read_name, index, ids, flops))

    @torch.no_grad()
    def _read_name(self, index: int, ids: np.ndarray | None, flops: int) -> Iterator[Bill]:
        self.fit.naming[index] = NO_WORD
        if ids is not None:
            yield Bill({"forward": flops})
            batch = upload(ids, self.network.device)
            self.fit.names[index] = with_length(self.points.of_one(batch))[0]
            self.fit.naming[index] = EMBEDDED
            self.points.outdate()

    @torch.no_grad()
    def _solve(self) -> Iterator[Bill]:
        yield Bill({"solves": self.trend.solve_flops()})
        head = self.network.head
        for parameter, rows in zip((head.weight, head.bias), self.trend.solve(), strict=True):
            parameter.copy_(rows)
        self.progress.unsolved[...] = 0
        self.points.outdate()
        if self.monitor:
            self.monitor.settle()

    @torch.no_grad()
    def _survey(self) -> Iterator[Bill]:
        yield Bill(
            {
                "statistics": self._survey_flops()
                - self.trend.solve_flops()
                - self._calibration_flops()
            }
        )
        if self.moves:
            self.target.refresh()
            if len(self.points.scales):
                slots, fields = np.arange(self.store.size), self.store.fields
                kept = {name: fields[name][: self.store.size] for name in self.target.fields}
                self.points.rescale(self._targets(self.store, slots, kept))
            self._sum_again()
        self.progress.unsurveyed[...] = 0
        yield from self._solve()
        if self.novelty:
            share = REPHRASED_SHARE if self.points.frozen_width else COPY_SHARE
            self.novelty.rescore(self.rng, share * self.trend.variance, self._unseen())
        yield from self._calibrate()

    @torch.no_grad()
    def _calibrate(self) -> Iterator[Bill]:
        """Afresh, by the stored samples, so that neither their order nor a corrected one counts."""
        store, unseen = self.store, self._unseen()
        trusted = unseen if (some := store.trusted()) is None else np.intersect1d(some, unseen)
        if not (self.monitor and (rows := min(self._calibrated_rows(), len(trusted)))):
            return
        yield Bill({"watching": self._calibration_flops()})
        slots = trusted[np.linspace(0, len(trusted) - 1, rows).round().astype(np.int64)]
        found = self.fit.held_out(self.network.head, slots)
        outputs, is_fair = map(download, found)
        values = self.target.values(store.read(slots := slots[is_fair]))
        self.monitor.recalibrate(
            outputs[is_fair], None if values is None else download(values), store, slots
        )

    def _calibrated_rows(self) -> int:
        if not (self.novelty and self.target.has_labels()):
            return 0
        rows, rate = (
            min(self.store.size, len(self.novelty.scores) // 2),
            self.points.context.flops_per_sample,
        )
        allowances = max(1, CALIBRATION_SHARE * SURVEY_SHARE * self.store.size)
        return 0 if rate and self.fit.held_out_flops(rows) > allowances * rate else rows

    def _calibration_flops(self) -> int:
        rows = self._calibrated_rows()
        return (
            rows and self.fit.held_out_flops(rows) + rows * self.monitor.flops()
            if self.monitor
            else 0
        )

    def _survey_flops(self) -> int:
        each = self.moves * (self.points.rescale_flops() + self.trend.add_flops())
        scoring = self.novelty.rescore_flops() if self.novelty else 0
        return (
            self.store.size * each + scoring + self.trend.solve_flops() + self._calibration_flops()
        )

    def _sum_again(self) -> None:
        store = self.store
        self.trend.clear()
        doubted = (
            store.column(QUARANTINED) if QUARANTINED in store.columns else np.zeros(store.size)
        )
        self.restore(np.flatnonzero(doubted == 0))

    @torch.no_grad()
    def _count_in(self, slots: np.ndarray, sign: int) -> None:
        for start in range(0, len(slots), _ROWS_AT_ONCE):
            batch = self.store.read(some := slots[start : start + _ROWS_AT_ONCE])
            points = batch[INPUTS].flatten(1)[:, :-1]
            self._add(points, self.store, some, batch, sign)
        self._changed(len(slots))

    def _take_out(self, position: int) -> None:
        sample = (recent := self.memory.recent).read(np.array([position]))
        if self.moves:  # A survey may have left it out already.
            self._sum_again()
        else:
            self._add(self.points.of_one(sample[INPUTS]), recent, np.array([position]), sample, -1)

    def _add(
        self, points: Tensor, store: Store, slots: np.ndarray, fields: Fields, sign: int = 1
    ) -> None:
        self.trend.add(points, self._targets(store, slots, fields), sign, store.weights(slots))

    def _targets(self, store: Store, slots: np.ndarray, fields: Fields) -> Tensor:
        groups = upload(store.labels[slots], store.device)
        return self.target.indicators(groups, fields, len(self.trend.sums))

    def _changed(self, samples: int) -> None:
        self.points.outdate()
        self.progress.unsolved += samples
        self.progress.unsurveyed += samples

    def _price(self, passes: int, watches: bool) -> dict[str, int]:
        price = {"forward": passes, "statistics": self.trend.add_flops()}
        if watches and (self.monitor or self.mixture):
            price["watching"] = self.points.flops(1) + (self.monitor.flops() if self.monitor else 0)
        if watches and self.mixture:
            price["quick_readers"] = self.mixture.flops(self.network.head.classes)
        return price

    def _sample_flops(self) -> int:
        return sum(self._price(self.trace.forward_flops_of(1), True).values())

    def _head_flops(self) -> int:
        """For one sample, with twice its share of the upkeep."""
        size = max(1, self.store.size)
        solves = self.trend.solve_flops() / max(1, min(SOLVE_SHARE * size, MAX_UNSOLVED))
        upkeep = solves + self._survey_flops() / max(1, SURVEY_SHARE * size)
        return sum(self._price(0, True).values()) + int(2 * upkeep)


def words_of(label: Label) -> str | None:
    """A label such as card_arrival or CardArrival as words. None for a code, such as LABEL_3."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label) if isinstance(label, str) else ""
    words = re.findall(r"[^\W_]+", spaced)
    is_code = any(character.isdigit() for character in spaced) and len(words) < 3
    return None if is_code or max(map(len, words), default=0) < 2 else " ".join(words)
