"""What training has shown of each stored sample, kept for the parts that ask for it."""

from collections.abc import Collection

import numpy as np

from streamcl.core.errors import check_choice
from streamcl.memory.store import ARRIVED, FEATURES, LOSS, Store, StorePart

RECORDS = ("losses", "ages", "features")


class Recorder(StorePart):
    def __init__(self, reads: Collection[str], width: int) -> None:
        for name in reads:
            check_choice("record", name, RECORDS)
        self.reads_losses, self.reads_features = "losses" in reads, "features" in reads
        columns = {
            "losses": (LOSS, np.dtype([("value", "f4"), ("is_known", "?")])),
            "ages": (ARRIVED, np.uint32),
            "features": (FEATURES, np.dtype([("values", "f4", width)])),
        }
        vars(self).update(columns=dict(columns[name] for name in RECORDS if name in reads))

    def record(
        self, store: Store, slots: np.ndarray, losses: np.ndarray, features: np.ndarray
    ) -> None:
        """Of a batch, whose rows that are not stored have a negative slot."""
        stored = slots >= 0
        if self.reads_losses:
            store.columns[LOSS]["value"][slots[stored]] = losses[stored]
            store.columns[LOSS]["is_known"][slots[stored]] = True
        if self.reads_features:
            store.features[slots[stored]] = features.reshape(len(slots), -1)[stored]
