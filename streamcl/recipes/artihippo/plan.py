"""Sizing a task's search to the FLOPs and the bytes that there are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from numpy.random import Generator

from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.layers import PRETRAINED, SKIP, Path
from streamcl.recipes.artihippo.search import MAX_SCORED, Offer, Search, scored_nbytes

#: `adapt` and `reuse` take that operation on every pretrained layer, with no search.
PATH_RULES = ("search", "adapt", "reuse")
#: The most old tasks whose experts one search is offered.
MAX_COMPARED = 8
#: Of a search's FLOPs: the most for comparisons and, of the rest, the supernet's.
COMPARING_SHARE, SUPERNET_SHARE = 0.15, 0.6


@dataclass(frozen=True)
class GrowthRules:
    path: str
    sampling: str
    prompts: bool
    buffer: int
    validation_samples: int
    search_samples: int
    tolerance: float
    router: str

    @property
    def held_slots(self) -> int:
        return self.validation_samples if self.path == "search" else 0


@dataclass
class Room:
    """The bytes that a task's candidates may take, with the optimizer's state for them."""

    nbytes: float
    nbytes_per_weight: int

    def take(self, weights: int) -> bool:
        # The optimizer also counts each tensor's steps.
        if fits := (needed := (weights + 2) * self.nbytes_per_weight) <= self.nbytes:
            self.nbytes -= needed
        return fits


def add_if_it_fits(
    bank: Bank, block: int, parent: int | None, room: Room, rng: Generator
) -> int | None:
    return bank.add(block, parent, rng) if room.take(bank.size(block, parent)) else None


def plan_search(
    bank: Bank,
    nearest: Mapping[int, Path],
    compares: bool,
    flops: float,
    prices: tuple[int, int],
    room: Room,
    rng: Generator,
) -> Search | None:
    """`nearest` holds the old tasks' paths, nearest first. `prices` are a step's and a score's.

    None where the search's own notes would not fit.
    """
    step_flops, score_flops = prices
    count = min(MAX_COMPARED, max(1, int(COMPARING_SHARE * flops / score_flops)))
    numbers = list(nearest)[:count]
    to_compare = sorted(numbers) if compares else []
    flops -= len(to_compare) * score_flops

    paths = [nearest[number] for number in numbers]
    offers = [_offer(path[block] for path in paths) for block in range(len(bank.layers))]
    storable = room.nbytes / 4 / scored_nbytes(len(offers))
    allowed = max(2, int(min(MAX_SCORED, storable, (1 - SUPERNET_SHARE) * flops / score_flops)))
    steps = max(1, int(SUPERNET_SHARE * flops / step_flops))
    search = Search(offers, bank.pretrained_path, to_compare, steps, allowed)
    if search.nbytes > room.nbytes:
        return None
    room.nbytes -= search.nbytes

    # Where bytes are short, the nearest task's experts come first, and whole layers last.
    for place in range(count + 1):
        for block, offer in enumerate(offers):
            if place < len(offer.old):
                offer.adapting[place] = add_if_it_fits(bank, block, offer.old[place], room, rng)
    for block, offer in enumerate(offers):
        offer.new = add_if_it_fits(bank, block, None, room, rng)
    return search


def _offer(experts: Iterable[int]) -> Offer:
    old = [expert for expert in dict.fromkeys([*experts, PRETRAINED]) if expert != SKIP]
    return Offer(old, [None] * len(old), [None] * len(old))
