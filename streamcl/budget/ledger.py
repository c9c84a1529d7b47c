"""The accountant: work is paid for before it is done, and bytes before they are allocated."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from streamcl.budget.spec import Budget
from streamcl.budget.units import format_nbytes
from streamcl.core.errors import BudgetError

FLOP_ITEMS = (
    *("forward", "backward", "optimizer", "weight_average", "probes", "retrieval"),
    *("trials", "teacher", "herding", "statistics", "solves", "adapters", "search"),
    *("encoding", "watching", "quick_readers", "vocabulary"),
)
_COUNTS = ("cut_texts", "skipped_steps", "rule_changes", "correction_flops")
Items = Mapping[str, int]


class Bill(NamedTuple):
    price: Items
    #: For work that counts as a step: the blocks that it froze.
    depth: int | None = None
    #: Which of the ledger's counts it adds one to.
    event: str | None = None


def total_of(bills: Iterable[Bill]) -> int:
    """It runs the work that yields them."""
    return sum(sum(bill.price.values()) for bill in bills)


class Work(NamedTuple):
    #: It starts only when this much is saved up.
    max_flops: int
    #: Yields each bill before it does what the bill is for.
    run: Callable[[], Iterator[Bill]]


@dataclass(frozen=True)
class Usage:
    """A snapshot of a learner's spending. Each `_by_item` table sums to its total."""

    samples: int
    #: Updates taken or, for a closed-form head, samples embedded.
    steps: int
    flops: int
    flops_by_item: dict[str, int]
    #: FLOPs allowed so far.
    flop_budget: int
    #: Bytes held now that count against the cap.
    nbytes: int
    nbytes_by_item: dict[str, int]
    #: Bytes held now that the budget exempts.
    exempt_nbytes_by_item: dict[str, int]
    peak_nbytes: int
    #: None without a cap.
    byte_budget: int | None
    stored_samples: int
    memory_slots: int
    #: How many updates froze each number of blocks.
    steps_by_freeze_depth: dict[int, int]
    #: The price of one prediction. Predicting changes no state, so it is never billed.
    flops_per_prediction: int
    #: How many of the samples were texts longer than `max_tokens`.
    cut_texts: int = 0
    #: Updates that were left out, because their numbers were not finite.
    skipped_steps: int = 0
    #: How often it found that the rule behind the labels had changed.
    rule_changes: int = 0
    #: Spent on `relabel`, `forget` and `rename`. They cannot wait, so no budget covers them.
    correction_flops: int = 0


class Ledger:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.byte_cap = None if budget.memory == "auto" else budget.memory
        self.samples = 0
        #: Those of `Usage` that are plain counts.
        self.counts = dict.fromkeys(_COUNTS, 0)
        rate = budget.updates_per_sample or Fraction(0)
        self._updates, self._unit = rate.as_integer_ratio()
        #: The allowance, in 1/`_unit` of a FLOP. Fractions would take longer than a small sample.
        self._allowed = 0
        self._spent = 0
        self.flops_by_item = dict.fromkeys(FLOP_ITEMS, 0)
        self.steps_by_depth: Counter[int] = Counter()
        self.peak_nbytes = 0

    @property
    def allowance(self) -> Fraction:
        return Fraction(self._allowed, self._unit)

    @property
    def credit(self) -> Fraction:
        return self.allowance - self._spent

    def covers(self, flops: int) -> bool:
        return self._allowed >= (self._spent + flops) * self._unit

    def rate(self, full_update_flops: int) -> Fraction:
        """The FLOPs that one more sample brings."""
        if self.budget.updates_per_sample:
            return self.budget.updates_per_sample * full_update_flops
        return Fraction(self.budget.flops_per_sample or 0)

    def count_sample(self, full_update_flops: int, earns: bool = True, advanced: int = 0) -> None:
        """An advance is part of an allowance in FLOPs, and comes on top of one in updates."""
        self.samples += 1
        if earns and self.budget.flops_per_sample:
            self._allowed += (self.budget.flops_per_sample - advanced) * self._unit
        elif earns:
            self._allowed += self._updates * full_update_flops

    def advance(self, flops: int) -> None:
        """Part of an arriving sample's allowance, for work that cannot wait."""
        self._allowed += flops * self._unit

    def require_rate(self, flops: int, purpose: str) -> None:
        if flops > (self.budget.flops_per_sample or flops):
            raise BudgetError(
                f"{purpose} take {flops:,} FLOPs, and flops_per_sample is "
                f"{self.budget.flops_per_sample:,}; raise it, or lower image_size"
            )

    def pay(self, bill: Bill) -> None:
        if not self.covers(total := sum(bill.price.values())):
            raise RuntimeError("work was started without the credit to finish it")
        self._spent += total
        for item, flops in bill.price.items():
            self.flops_by_item[item] += flops
        if bill.depth is not None:
            self.steps_by_depth[bill.depth] += 1
        if bill.event:
            self.counts[bill.event] += 1

    def set_totals(self, samples: int, credit: int, steps: int, by_item: list[int]) -> None:
        """For work that was counted elsewhere. `credit` is in the budget's own shares of a FLOP."""
        self.samples, self._spent = samples, sum(by_item)
        self._allowed = credit + self._spent * self._unit
        self.flops_by_item.update(zip(FLOP_ITEMS, by_item, strict=True))
        if steps:
            self.steps_by_depth[0] = steps

    def add_up(self) -> None:
        self._spent = sum(self.flops_by_item.values())

    def counted(self, held: Items) -> int:
        return sum(nbytes for item, nbytes in held.items() if item not in self.budget.exempt)

    def size_auto_cap(self, minimum: Items, more: int) -> None:
        if self.budget.memory == "auto":
            self.byte_cap = self.counted(minimum) + more

    def fits(self, held: Items) -> bool:
        return self.byte_cap is None or self.counted(held) <= self.byte_cap

    def require(self, minimum: Items, purpose: str) -> None:
        """Refuse state that would not fit, naming the least cap that would hold it."""
        if self.byte_cap is None or self.fits(minimum):
            return
        needed = self.counted(minimum)
        items = ", ".join(
            f"{item} {format_nbytes(nbytes)}"
            for item, nbytes in minimum.items()
            if nbytes and item not in self.budget.exempt
        )
        mebibytes = math.ceil(needed / 2**20 * 100) / 100
        raise BudgetError(
            f"the memory budget is too small for {purpose}: it needs at least {mebibytes:.2f}MiB "
            f"({needed} bytes: {items}), and the cap is {format_nbytes(self.byte_cap)}"
        )

    def hold(self, held: Items) -> None:
        self.require(held, "the learner's state")
        self.peak_nbytes = max(self.peak_nbytes, self.counted(held))

    def usage(self, held: Items, stored: int, slots: int, flops_per_prediction: int) -> Usage:
        exempt = self.budget.exempt
        return Usage(
            samples=self.samples,
            steps=self.steps_by_depth.total(),
            flops=sum(self.flops_by_item.values()),
            flops_by_item=dict(self.flops_by_item),
            flop_budget=math.floor(self.allowance),
            nbytes=self.counted(held),
            nbytes_by_item={item: n for item, n in held.items() if item not in exempt},
            exempt_nbytes_by_item={item: n for item, n in held.items() if item in exempt},
            peak_nbytes=max(self.peak_nbytes, self.counted(held)),
            byte_budget=self.byte_cap,
            stored_samples=stored,
            memory_slots=slots,
            steps_by_freeze_depth=dict(sorted(self.steps_by_depth.items())),
            flops_per_prediction=flops_per_prediction,
            **self.counts,
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "byte_cap": self.byte_cap,
            "samples": self.samples,
            **self.counts,
            "allowance": str(self.allowance),
            "flops_by_item": dict(self.flops_by_item),
            "steps_by_depth": sorted(self.steps_by_depth.items()),
            "peak_nbytes": self.peak_nbytes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.byte_cap = state["byte_cap"]
        self.samples = state["samples"]
        self.counts = {name: state[name] for name in _COUNTS}
        self._allowed = int(Fraction(state["allowance"]) * self._unit)
        self.flops_by_item = {item: state["flops_by_item"][item] for item in FLOP_ITEMS}
        self.add_up()
        self.steps_by_depth = Counter(dict(state["steps_by_depth"]))
        self.peak_nbytes = state["peak_nbytes"]
