"""A number by its place among its column's values (Gorishniy, Rubachev and Babenko, 2022).

Each bin is an input that rises from 0 to 1 between two edges, less its mean. The columns share one
pool of bins, in which those in use come first, by column and then by edge.
"""

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.networks.binned import BinnedLinear, Rebinning
from streamcl.samples.quantiles import MAX_BINS, MIN_BINS, MIN_VALUES, Quantiles

#: A column's bins are drawn again once this many of the edges that it should have fall into one.
CROWDED = 3
#: A pool has at most this many bins. A sample with more numbers than the second asks for none.
MAX_POOL, MAX_NUMBERS = 2048, 256
#: A column whose values recur this often gets an edge at each, up to the second number of them.
RECURRING, MAX_VALUES = 8, 128
#: No bin is narrower, so that its slope stays finite.
MIN_WIDTH = 1e-200
#: By column.
Edges = dict[int, np.ndarray]


def pool_for(numbers: int) -> int:
    return min(MAX_POOL, MAX_BINS * numbers) if numbers <= MAX_NUMBERS else 0


class Bins:
    def __init__(self, layer: BinnedLinear, device: torch.device) -> None:
        self.owners = layer.owners
        #: Each bin's lower edge, its upper edge and its mean. The unused ones have zeros.
        self.table = torch.zeros(3, len(self.owners), dtype=torch.float64, device=device)

    @property
    def used(self) -> int:
        lows, highs, _ = download(self.table)
        return int(np.count_nonzero(highs > lows))

    def inputs(self, values: Tensor) -> Tensor:
        """0 for a missing value."""
        lows, highs, means = self.table
        ramps = ((values[:, self.owners] - lows) / (highs - lows)).clamp(0, 1) - means
        return torch.where(ramps.isnan() | (highs == lows), 0, ramps).float()

    def follow(self, columns: np.ndarray, found: Quantiles) -> Rebinning | None:
        """`found` is of these columns. Edges stay as long as they are good, since weights do."""
        edges = self._edges()
        varied = np.flatnonzero((found.distinct > 2) & (found.counts >= MIN_VALUES))
        room = len(self.owners) // MIN_BINS - len(edges)
        places = [p for p in varied.tolist() if columns[p] in edges or (room := room - 1) >= 0]
        if not places:
            return None
        each = min(MAX_BINS, len(self.owners) // len({*edges, *columns[places].tolist()}))
        plan = {c: _thinned(own, each) if len(own) > each + 1 else own for c, own in edges.items()}
        quantiles = found.at(np.linspace(0, 1, each + 1))
        for place, column in zip(places, columns[places].tolist(), strict=True):
            wanted = _apart(quantiles[place])
            if plan.get(column) is not edges.get(column) or _is_stale(edges.get(column), wanted):
                plan[column] = wanted
        values = {column: found.values[place] for place, column in enumerate(columns.tolist())}
        # Codes and round amounts matter by their exact values, so those take what is left.
        room = len(self.owners) + len(plan) - sum(map(len, plan.values()))
        for place in (p for p in places if RECURRING * found.distinct[p] <= found.counts[p]):
            column = int(columns[place])
            exact = _apart(np.union1d(edges.get(column, []), values[column][: found.counts[place]]))
            if len(exact) <= min(MAX_VALUES, room + len(plan[column])):
                room, plan[column] = room + len(plan[column]) - len(exact), exact
        changed = {c: own for c, own in plan.items() if not np.array_equal(own, edges.get(c, []))}
        return self._replace(edges, changed, values) if changed else None

    def erase(self, kept: np.ndarray) -> Rebinning | None:
        """An edge is a sample's value. One that no row of `kept` has moves to the next that is."""
        edges, changed, values = self._edges(), Edges(), Edges()
        for column, own in edges.items():
            values[column] = ranked = np.sort(kept[:, column])
            ranked = ranked[ranked == ranked]
            moved = (
                ranked[ranked.searchsorted(own).clip(max=len(ranked) - 1)]
                if len(ranked)
                else own[:0]
            )
            if not np.array_equal(moved, own):
                changed[column] = _apart(moved)
        return self._replace(edges, changed, values) if changed else None

    def _edges(self) -> Edges:
        used, (lows, highs, _) = self.used, download(self.table)
        columns, starts, counts = np.unique(download(self.owners)[:used], True, False, True)
        return {
            int(column): np.append(lows[start : start + count], highs[start + count - 1])
            for column, start, count in zip(columns, starts, counts, strict=True)
        }

    def _replace(self, edges: Edges, changed: Edges, values: Edges) -> Rebinning:
        """`values` are each column's, in order, and give the new bins' means."""
        old, old_owners, used = download(self.table).copy(), download(self.owners).copy(), self.used
        table, owners, end = np.zeros_like(old), np.zeros_like(old_owners), 0
        spans, shifts = np.zeros((2, len(owners))), np.zeros(len(owners))
        for column, own in sorted((edges | changed).items()):
            had = edges.get(column, own[:1])
            start = old_owners[:used].searchsorted(column)
            before, after = slice(start, start + len(had) - 1), slice(end, end + len(own) - 1)
            if len(own) < 2:
                continue
            places = np.interp(own, had, np.arange(len(had)))
            owners[after], end = column, after.stop
            spans[:, after] = start + places[:-1], start + places[1:]
            if column not in changed:
                table[:, after] = old[:, before]
                continue
            ranked = values.get(column, own)
            means = _means(present := ranked[ranked == ranked], own)
            table[:, after] = own[:-1], own[1:], means
            # The new inputs have a mean of 0, so the bias takes over that of the old ones.
            drift = _means(present, had) - old[2, before]
            shifts[before] = drift * len(present) / len(ranked)
        self.table.copy_(upload(table, self.table.device))
        self.owners.copy_(upload(owners, self.table.device))
        return Rebinning(spans, shifts, old_owners)


def _means(ranked: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Of each bin's input, on values that are in order."""
    places = np.interp(ranked, edges, np.arange(len(edges))) if len(ranked) else np.zeros(1)
    bins = places.astype(np.int64)
    above = len(places) - np.bincount(bins, minlength=len(edges)).cumsum()
    return (above + np.bincount(bins, places - bins, len(edges)))[:-1] / len(places)


def _apart(edges: np.ndarray) -> np.ndarray:
    return edges[np.diff(edges, prepend=-np.inf) > MIN_WIDTH]


def _thinned(edges: np.ndarray, bins: int) -> np.ndarray:
    return edges[np.linspace(0, len(edges) - 1, bins + 1).round().astype(np.int64)]


def _is_stale(edges: np.ndarray | None, wanted: np.ndarray) -> bool:
    if edges is None or 2 * len(wanted) > 3 * len(edges):
        return True
    bins = edges.searchsorted(wanted)
    inside = bins[bins == edges.searchsorted(wanted, "right")]
    return bool(np.bincount(inside, minlength=1).max() >= CROWDED)
