"""Telling which of a dict's keys an entry came from, although it holds only hashes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamcl.samples.features import CATEGORY, NUMBER, cycle_hash, field_of, name_hash
from streamcl.samples.times import CYCLES
from streamcl.samples.values import MAX_FEATURES, plain_features, plain_key


class Owners:
    """From entries to the places of their names, or to -1."""

    def __init__(self, names: Sequence[Any], own: np.ndarray) -> None:
        """A category that is stored as a mere column is known only if it is among the `own`."""
        self.by_key, self.by_field = dict[int, int](), dict[int, int]()
        for place, name in enumerate(names):
            key = name_hash(name)
            self.by_key |= dict.fromkeys([key, *(cycle_hash(name, c) for c in CYCLES)], place)
            for field in (field_of(key), field_of(~key)):
                self.by_field[field] = place
                self.by_field.setdefault(field & 255, place)  # The vocabulary's own byte
        self.by_key |= zip(own["key"].tolist(), self(own).tolist(), strict=True)

    def __call__(self, entries: np.ndarray) -> np.ndarray:
        places = [
            self.by_key.get(key, -1) if kind < CATEGORY else self.by_field.get(field, -1)
            for key, _, kind, field in entries.tolist()
        ]
        return np.array(places, np.int64)


def names_with_missing(x: Mapping[Any, Any]) -> list[Any]:
    """Flattened. That a value is missing may be what made an answer."""
    names = (plain_features({key: value}) or [plain_key(key)] for key, value in x.items())
    return [name for some in names for name in some]


def names_among(entries: np.ndarray, known: list[Any]) -> list[Any]:
    """Those of the known names that they have, and the whole numbers that are names in them."""
    places = Owners(known, entries[:0])(entries)
    names = [known[place] for place in np.unique(places[places >= 0])]
    unknown = set(entries["key"][(places < 0) & (entries["kind"] == NUMBER)].tolist())
    fields = set(entries["field"][(places < 0) & (entries["kind"] == CATEGORY)].tolist())
    if known or not (unknown or fields):
        return names
    hashes = map(name_hash.__wrapped__, range(MAX_FEATURES))
    return [
        n for n, key in enumerate(hashes) if key in unknown or (n < 256 and field_of(key) in fields)
    ]
