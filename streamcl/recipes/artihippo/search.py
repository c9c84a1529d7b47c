"""Which path to train or score next. It is plain data, so a checkpoint can fall anywhere in it."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.random import Generator

from streamcl.core.state import State
from streamcl.recipes.artihippo.layers import SKIP, Path
from streamcl.recipes.artihippo.prior import operation_prior, rescaled

SAMPLINGS = ("prior", "uniform")
#: How often a draw ignores the prior: while the supernet trains, and in the evolution.
TRAINING_EXPLORATION, EVOLUTION_EXPLORATION = 0.3, 0.5
MUTATION = 0.1
MAX_POPULATION, MAX_PARENTS, MAX_SCORED = 50, 10, 1050
#: A drawn path may have one New or Skip, and one more for each this many steps of the supernet.
STEPS_PER_UPHEAVAL = 100
_TRIES = 20


@dataclass
class Offer:
    """One block's choices. A candidate that did not fit the bytes is None."""

    old: list[int]
    #: For each of `old`: the candidate that adapts it, and its similarity to the open task.
    adapting: list[int | None]
    cosines: list[float | None]
    new: int | None = None

    def draw(self, weights: np.ndarray, gentle: bool, rng: Generator) -> int:
        """`weights` are in the prior's order. A `gentle` draw is Reuse or Adapt."""
        choices = [*self.old, *self.adapting, *([] if gentle else [self.new, SKIP])]
        offered = [index for index, choice in enumerate(choices) if choice is not None]
        shares = weights[offered] / weights[offered].sum()
        return int(rng.choice([choice for choice in choices if choice is not None], p=shares))

    def adapted(self, expert: int) -> int:
        candidate = self.adapting[self.old.index(expert)] if expert in self.old else None
        return expert if candidate is None else candidate

    def upsets(self, choice: int) -> bool:
        return choice in (self.new, SKIP)


@dataclass
class Search:
    """First the comparisons with old tasks, then `steps` of the supernet, then the evolution."""

    offers: list[Offer]
    #: The path of the most similar task so far, and its mean cosine.
    anchor: Path
    #: The old tasks that are still to be compared, oldest first.
    to_compare: list[int]
    steps: int
    #: How many paths the evolution may score.
    allowed: int
    anchor_cosine: float = -2.0
    steps_done: int = 0
    paths: list[Path] = field(default_factory=list)
    fitness: list[float] = field(default_factory=list)
    #: For each of `paths`: its FLOPs, then the weights that it adds.
    prices: list[list[int]] = field(default_factory=list)

    @classmethod
    def from_data(cls, data: State) -> Self:
        return replace(cls(**data), offers=[Offer(**offer) for offer in data["offers"]])

    @property
    def nbytes(self) -> int:
        """With room for every path that it may score."""
        offered = sum(3 * len(offer.old) + 2 for offer in self.offers)
        return 8 * offered + self.allowed * scored_nbytes(len(self.offers))

    def compared(self, path: Path, cosines: list[float], anchors: bool = True) -> None:
        """The first path to bring an expert sets its similarity: as a rule, its maker's."""
        found = [(o, e, c) for o, e, c in zip(self.offers, path, cosines, strict=True) if e != SKIP]
        for offer, expert, cosine in found:
            if offer.cosines[index := offer.old.index(expert)] is None:
                offer.cosines[index] = cosine
        mean = float(np.mean([cosine for _, _, cosine in found] or [-1]))
        if anchors and mean > self.anchor_cosine:
            self.anchor, self.anchor_cosine = path, mean

    def scored(self, path: Path, fitness: float, price: tuple[int, int]) -> None:
        self.paths.append(path)
        self.fitness.append(fitness)
        self.prices.append(list(price))

    def to_train(self, rng: Generator) -> Path:
        """Every other step adapts the anchor, so that a short search has one well-trained path."""
        if self.steps_done % 2:
            return self.draw(TRAINING_EXPLORATION, rng)
        return self._adapted_anchor()

    def to_score(self, tolerance: float, rng: Generator) -> Path | None:
        """A path that has no score yet; None when the evolution is over."""
        if len(self.paths) == self.allowed:
            return None
        for seed in (self._adapted_anchor(), self.anchor):
            if seed not in self.paths:
                return seed
        population = min(MAX_POPULATION, max(4, self.allowed // 3))
        parents = self.ranked(tolerance)[: min(MAX_PARENTS, max(2, population // 3))]
        for _ in range(_TRIES):
            path = self.draw(EVOLUTION_EXPLORATION, rng)
            if len(self.paths) >= population:
                first, second = (parents[index] for index in rng.integers(len(parents), size=2))
                other, share = (path, MUTATION) if rng.random() < 0.5 else (second, 0.5)
                path = np.where(rng.random(len(first)) < share, other, first).tolist()
            if path not in self.paths:
                return path
        return None

    def ranked(self, tolerance: float) -> list[Path]:
        """Those within `tolerance` of the best that remains form a group, cheapest first."""
        remaining = sorted(range(len(self.paths)), key=lambda index: -self.fitness[index])
        order: list[int] = []
        while remaining:
            minimum = self.fitness[remaining[0]] - tolerance
            group = [index for index in remaining if self.fitness[index] >= minimum]
            order += sorted(group, key=self.prices.__getitem__)
            del remaining[: len(group)]
        return [self.paths[index] for index in order]

    def draw(self, exploration: float, rng: Generator) -> Path:
        weights = self._weights(explores=rng.random() < exploration)
        path = [offer.draw(w, False, rng) for offer, w in zip(self.offers, weights, strict=True)]
        # A pretrained network takes long to recover from each New or Skip.
        upset = [block for block, offer in enumerate(self.offers) if offer.upsets(path[block])]
        kept = rng.integers(2 + self.steps // STEPS_PER_UPHEAVAL)
        for block in rng.permutation(upset)[kept:].tolist():
            path[block] = self.offers[block].draw(weights[block], True, rng)
        return path

    def _weights(self, explores: bool) -> list[np.ndarray]:
        cosines = [[c for c in offer.cosines if c is not None] for offer in self.offers]
        if explores or not all(cosines):
            return [np.ones(2 * len(offer.old) + 2) for offer in self.offers]
        return [operation_prior(scores) for scores in rescaled(cosines)]

    def _adapted_anchor(self) -> Path:
        return [offer.adapted(e) for offer, e in zip(self.offers, self.anchor, strict=True)]


def scored_nbytes(blocks: int) -> int:
    return 8 * (blocks + 3)
