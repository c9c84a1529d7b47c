"""Which samples each adapter has trained on, and by when one that saw a forgotten one must go."""

import numpy as np

from streamcl.core.state import Part
from streamcl.memory.store import Store

#: A column with a flag for each adapter.
SEEN_BY = "seen_by"
LIVE, CANDIDATE, ANSWERING = range(3)
NEVER = np.iinfo(np.int64).max


class Debts(Part):
    arrays = ("due_at", "started_at")

    def __init__(self, store: Store) -> None:
        self.store = store
        store.add_columns({SEEN_BY: [("flags", "?", 3)]}, lasting=True)
        #: By adapter, the arrival with which it goes; and that at which the live one started.
        self.due_at, self.started_at = np.full(3, NEVER), np.zeros((), np.int64)

    def seen_by(self, adapter: int) -> np.ndarray:
        return self.store.column(SEEN_BY)["flags"][:, adapter]

    def forgetting(self, slots: np.ndarray, clock: int) -> None:
        due = clock + (self.store.size - len(slots) - 1) // 2
        saw = self.store.column(SEEN_BY)["flags"][slots].any(0)
        self.due_at[saw] = np.minimum(self.due_at[saw], due)

    def pass_on(self, adapter: int, heir: int) -> None:
        self.seen_by(heir)[:], self.due_at[heir] = self.seen_by(adapter), self.due_at[adapter]

    def clear(self, adapter: int) -> None:
        self.seen_by(adapter)[:], self.due_at[adapter] = False, NEVER

    def restart_at(self) -> int:
        """Half of the time that the live adapter has is its own, and half is its successor's."""
        due = int(self.due_at[LIVE])
        return NEVER if due == NEVER else (int(self.started_at) + due) // 2

    def within(self, clock: int) -> int | None:
        """How many arrivals it may take until nothing is owed."""
        owed = self.due_at[self.due_at != NEVER]
        return int(owed.max()) - clock if len(owed) else None
