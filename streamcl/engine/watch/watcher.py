"""Predicting on arrivals before they are learned, and handing the outcome to those that use it."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from streamcl.budget.ledger import Bill
from streamcl.core.state import Part
from streamcl.engine.kit import Rig
from streamcl.engine.predict import StorePredictor
from streamcl.engine.roles import Unlearner
from streamcl.engine.watch.calibration import Calibration
from streamcl.engine.watch.doubts import Doubts
from streamcl.engine.watch.familiarity import Familiarity
from streamcl.engine.watch.mistakes import Mistakes
from streamcl.memory.store import ARRIVED

#: The log has an entry for each this many spare bytes, within these limits.
NBYTES_PER_ENTRY, LEAST_ENTRIES, MOST_ENTRIES = 2048, 64, 4096
#: A covariance and its factor may take this share of them, and have this many rows.
COVARIANCE_SHARE, MOST_WHITENED = 1 / 16, 1024
#: A number is wrong beyond this many times the usual error, which reaches back over this many.
WRONG_BEYOND, ERROR_REACH = 2.5, 200


class _Newest(Part):
    """The slots of the last arrivals, of which those after the arrival `seen` are unwatched."""

    arrays = ("slots", "seen", "purse", "usual_error", "errors")

    def __init__(self, rows: int) -> None:
        self.slots = np.zeros(rows, np.int64)
        self.seen, self.purse, self.errors = (np.zeros((), np.int64) for _ in range(3))
        self.usual_error = np.zeros(())


class Watcher:
    def __init__(self, rig: Rig, stored: StorePredictor, unlearner: Unlearner) -> None:
        assert rig.parts.monitoring
        self.options, self.stored, self.target = rig.parts.monitoring, stored, rig.target
        self.network, memory, spare_nbytes = rig.weights.network, rig.memory, rig.spare_nbytes
        self.source = memory.store if memory.admission else memory.recent
        inputs, trace, inline = self.network.inputs, self.network.trace, self.options.inline
        self.width = inputs.shape.height if inputs.observes and not inline else trace.feature_width
        #: Whether the network's learning moves the places of old samples.
        self.places_move = not (inputs.observes or inline)
        entries = int(min(max(spare_nbytes / NBYTES_PER_ENTRY, LEAST_ENTRIES), MOST_ENTRIES))
        fits = self.width <= MOST_WHITENED and 8 * self.width**2 <= COVARIANCE_SHARE * spare_nbytes
        whitens = fits and not (self.places_move or inputs.observes)
        self.familiarity = Familiarity(self.width, whitens, max(LEAST_ENTRIES, entries // 8))
        self.calibration, self.newest = Calibration(), _Newest(max(2, trace.rows // 2))
        self.doubts: Doubts | None = None
        if self.options.follows_drift:
            self.doubts = Doubts(
                rig,
                stored,
                unlearner,
                Mistakes(entries, unsteady=self.places_move),
                self.calibration,
                self.width,
            )

    def tables(self) -> dict[str, Part]:
        own = {"calibration": self.calibration, "familiarity": self.familiarity}
        doubts = self.doubts and {"mistakes": self.doubts.mistakes, "doubts": self.doubts.state}
        return {**own, "watched": self.newest, **(doubts or {})}

    def note(self, slot: int, arrival: int) -> None:
        self.newest.slots[arrival % len(self.newest.slots)] = slot

    def most_flops(self, samples: int) -> int:
        """Of the next `look`."""
        resolving = self.doubts.most_flops(samples) if self.doubts else 0
        return resolving + (self._round_flops() if self._can_pay() else 0)

    def look(self, samples: int, work_flops: int, rate: Callable[[], Fraction]) -> Iterator[Bill]:
        """Just before a piece of work, which is when its predictions cost least: in one batch."""
        if self.doubts and self.doubts.most_flops(samples):
            yield from self.doubts.resolve(samples, rate(), self._contradicted)
        if self.options.inline:
            return
        newest, arrived = self.newest, self.source.column(ARRIVED)
        seen, noted = int(newest.seen), set(newest.slots.tolist())
        slots = [slot for slot in noted if slot < len(arrived) and arrived[slot] > seen]
        if slots and seen and self._can_pay():
            order = np.array(sorted(slots, key=arrived.__getitem__))
            flops = self.stored.flops(len(order)) + len(order) * self.flops()
            yield Bill({"watching": flops})
            newest.purse -= flops
            places, outputs, values = self.stored.examine(self.source, order)
            self.observe(places, outputs, self.source.labels[order], values, arrived[order])
            self.settle()
        newest.seen[...] = samples
        newest.purse[...] = min(0, int(newest.purse) + int(self.options.share * work_flops))

    def observe(
        self,
        places: np.ndarray,
        outputs: np.ndarray,
        labels: np.ndarray,
        values: np.ndarray | None,
        arrivals: np.ndarray,
    ) -> None:
        """Take predictions that were made before their samples were learned."""
        if not np.isfinite(outputs.sum() + places.sum()):
            return
        self.familiarity.score(places, labels)
        if not self.places_move:
            self.familiarity.observe(places, labels)
        if self.target.classifies:
            self.calibration.observe(outputs, labels)
            guesses = outputs.argmax(1)
        else:
            errors, newest = self._errors(outputs, values), self.newest
            guesses = -(errors > WRONG_BEYOND * newest.usual_error).astype(np.int64)
            newest.errors += len(errors)
            rate = len(errors) / min(int(newest.errors), ERROR_REACH)
            newest.usual_error += rate * (errors.mean() - newest.usual_error)
        if self.doubts and (rise := self.doubts.mistakes.observe(labels, guesses, arrivals)):
            self.doubts.suspect(rise)

    def settle(self) -> None:
        """Called only as the weights change, so that predictions hold in between."""
        self.calibration.settle()
        self.familiarity.settle()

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
        return self.familiarity.flops(classes) + self.calibration.flops(classes)

    def _errors(self, outputs: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        return np.abs(self.target.decode(outputs.astype(np.float64), 1) - values).ravel()

    def _can_pay(self) -> bool:
        return not (self.options.inline or self.newest.purse < 0)

    def _round_flops(self) -> int:
        rows = len(self.newest.slots)
        return self.stored.flops(rows) + rows * self.flops()
