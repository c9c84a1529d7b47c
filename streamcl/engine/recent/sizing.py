"""How long a window the budget allows."""

from streamcl.engine.recent.mixture import SEARCH_FLOPS, Mixture
from streamcl.engine.recent.of_classes import ClassMixture
from streamcl.engine.recent.of_numbers import NumberMixture
from streamcl.engine.recent.window import ROW_NBYTES, Window
from streamcl.samples.kind import TargetKind

MIN_ROWS, MAX_ROWS, MAX_VALUES = 16, 2048, 2**19
#: The most of the spare bytes, and of a sample's FLOPs, that the window and its search may take.
BYTE_SHARE, SEARCH_SHARE = 1 / 8, 1 / 8
#: With the network's own pass, the quick readers take no more than this share of a sample's FLOPs.
FLOP_SHARE = 1 / 2


def window_rows(width: int, spare_nbytes: int, flops_per_sample: int | None) -> int:
    """0 where too few would fit."""
    limits = [MAX_ROWS, max(MIN_ROWS, MAX_VALUES / width)]
    limits.append(BYTE_SHARE * spare_nbytes / (4 * width + ROW_NBYTES))
    if flops_per_sample:
        limits.append(SEARCH_SHARE * flops_per_sample / (SEARCH_FLOPS * width))
    return int(rows) if (rows := min(limits)) >= MIN_ROWS else 0


def mixture_for(target: TargetKind, rows: int, width: int, evens: bool) -> Mixture:
    kind = NumberMixture if target.has_amounts else ClassMixture
    return kind(Window(rows, width), target, evens)
