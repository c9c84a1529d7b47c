"""A log of predictions, in which the drift test looks for a class's errors to rise."""

from typing import NamedTuple

import numpy as np

from streamcl.core.jit import compiled
from streamcl.core.state import Part, State
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.drift import DETECTOR_VALUES, LogState, log_guesses, replay


class Rise(NamedTuple):
    """Since the arrival `start`, samples of `label` are more often taken for `guess`."""

    label: int
    guess: int
    start: int
    #: The share of them that is.
    rate: float


class ErrorLog(Part):
    """The detectors follow from the entries, and so are neither saved nor counted."""

    arrays = ("labels", "guesses", "arrivals", "logged")
    #: The errors to let pass, before the next look for a rise.
    class_arrays = ("patience",)

    def __init__(self, kept: int, unsteady: bool = False) -> None:
        #: Whether the predictions come from a backbone in training, whose confusions come and go.
        self.unsteady = unsteady
        self.labels, self.guesses = np.zeros(kept, np.int32), np.zeros(kept, np.int32)
        self.arrivals, self.logged = np.zeros(kept, np.uint32), np.zeros((), np.int64)
        self.patience = np.zeros(0, np.int32)
        self._detectors = bytearray()

    def state(self, rows: int, spare: Spare = np.empty) -> LogState:
        """For as many new entries at once."""
        entries = len(self.labels)
        return gathered(
            LogState,
            self,
            entries=entries,
            classes=len(self.patience),
            unsteady=int(self.unsteady),
            detectors=np.frombuffer(self._detectors),
            splits=spare(4 * entries + 4, np.int64),
            hits=spare(entries + 1, np.uint8),
            suspects=spare(rows + 1, np.int64),
        )

    def observe(self, labels: np.ndarray, guesses: np.ndarray, arrivals: np.ndarray) -> Rise | None:
        state, guesses = self.state(len(labels)), guesses.astype(np.int32)
        rise = Rise(*compiled(log_guesses)(state, labels, guesses, arrivals, len(labels)))
        return rise if rise.label >= 0 else None

    def grow(self, class_rows: int) -> None:
        super().grow(class_rows)
        self._detectors = self._detectors.ljust(8 * DETECTOR_VALUES * class_rows, b"\0")

    def since(self, start: int, guess: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The arrivals from `start` on with that guess, or with any, and which were wrong."""
        labels, guesses, arrivals = self._entries()
        chosen = (arrivals >= start) & (True if guess is None else guesses == guess)
        return arrivals[chosen], (labels != guesses)[chosen]

    def clear(self, classes: list[int]) -> None:
        self._keep(~np.isin(self._entries()[0], classes))
        self.patience[classes] = 0

    def remove(self, arrivals: np.ndarray) -> None:
        self._keep(~np.isin(self._entries()[2], arrivals))

    def drop_class(self, index: int, into: int | None) -> None:
        super().drop_class(index, into)
        self._keep(np.zeros(self.logged, np.bool_))

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._keep(np.ones(self.logged, np.bool_))

    def _entries(self) -> list[np.ndarray]:
        return [column[: self.logged] for column in (self.labels, self.guesses, self.arrivals)]

    def _keep(self, kept: np.ndarray) -> None:
        entries, count = [column[kept] for column in self._entries()], np.count_nonzero(kept)
        for column, values in zip((self.labels, self.guesses, self.arrivals), entries, strict=True):
            column[:count], column[count:] = values, 0
        self.logged[...] = count
        compiled(replay)(self.state(0))
