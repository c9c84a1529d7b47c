"""Out-of-distribution scores: its distance to the nearest class's mean (Lee et al., 2018)."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from streamcl.core.jit import compiled
from streamcl.core.linalg import factor_of
from streamcl.core.state import Part
from streamcl.rules.arrays import gathered
from streamcl.rules.novelty import NoveltyState, follow_means, measure, note_scores

#: The covariance reaches back over about this many samples.
COVARIANCE_ROWS = 5000
#: The weight of a sphere beside the covariance.
SHRINKAGE = 1
#: Until this many samples have been scored, none counts as strange.
MIN_SCORES = 20
#: Distances shrink while a learner is young, so only the newest eighth of them sets the limit. But
#: a quantile of few is noisy, so it takes up to half of them, until it has this many.
NEWEST_SHARE, ENOUGH_SCORES = 1 / 8, 256
#: For more samples than this, it pays to leave out the columns that a dict has never filled.
LONG_BATCH = 32


class Novelty(Part, ABC):
    """The other methods are for one that learns from the monitor's predictions."""

    @abstractmethod
    def distances(self, embeddings: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def limit(self, share: float) -> float:
        """The distance that this share of familiar samples passes."""

    def score(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        """See samples that have yet to be learned."""

    def observe(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        """Learn them."""

    def settle(self) -> None:
        """Called only as the weights change."""

    def flops(self, classes: int) -> int:
        """For one sample's `score` and `observe`."""
        return 0

    @property
    def settling_flops(self) -> int:
        return 0


class NoveltyScore(Novelty):
    """With `whitens`, distances are Mahalanobis's. That takes features which never move."""

    arrays = ("scores", "scored", "covariance", "factor")
    class_arrays = ("counts", "means")

    def __init__(self, width: int, whitens: bool, kept: int) -> None:
        #: The distances of the newest samples, each from before it was learned.
        self.scores, self.scored = np.zeros(kept, np.float32), np.zeros((), np.int64)
        self.counts, self.means = np.zeros(0, np.int64), np.zeros((0, width), np.float32)
        self.covariance = np.zeros((width * whitens,) * 2, np.float32)
        #: Cholesky's, of the shrunk covariance.
        self.factor = np.eye(width * whitens, dtype=np.float32)

    def state(self, **changes: np.ndarray) -> NoveltyState:
        return gathered(
            NoveltyState, self, kept=len(self.scores), width=self.means.shape[1], **changes
        )

    def distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Squared. They are 0 while no class has a mean."""
        counts, means = self.counts, self.means
        if len(self.factor):
            counts, means = counts[counts > 0], means[counts > 0]
            both = torch.from_numpy(np.concatenate([embeddings, means]).T)
            factor = torch.from_numpy(self.factor)
            whitened = torch.linalg.solve_triangular(factor, both, upper=False)
            embeddings, means = np.split(whitened.numpy().T, [len(embeddings)])
        state, found = (
            self.state(counts=counts, means=means.ravel()),
            np.empty(len(embeddings), "f4"),
        )
        compiled(measure)(state, embeddings.ravel(), len(embeddings), len(counts), found)
        return found

    def limit(self, share: float) -> float:
        """The distance that this share of the recent samples passed."""
        if (scored := int(self.scored)) < MIN_SCORES:
            return np.inf
        wanted = max(int(NEWEST_SHARE * scored), min(scored // 2, ENOUGH_SCORES), 2 * MIN_SCORES)
        count = min(wanted, scored, len(self.scores))
        scores = self.scores.take(range(scored - count, scored), mode="wrap")
        return float(np.quantile(scores, 1 - share, method="higher"))

    def score(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        compiled(note_scores)(self.state(), self.distances(embeddings), labels, len(labels))

    def observe(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        compiled(follow_means)(self.state(), embeddings.flatten(), labels, len(labels))
        if len(self.factor):
            offsets = embeddings - self.means[labels]
            rate = len(labels) / min(int(self.counts.sum()), COVARIANCE_ROWS)
            self.covariance *= 1 - rate
            self.covariance += _product(offsets.T, offsets) * np.float32(rate / len(labels))

    def settle(self) -> None:
        if len(self.factor):
            shrunk = torch.from_numpy(self.covariance).clone()
            self.factor[:] = factor_of(shrunk, SHRINKAGE * shrunk.diagonal().mean() + 1e-9).numpy()

    def follow(self, before: np.ndarray, after: np.ndarray) -> None:
        """The means have jumped. Each score moves as these distances' quantile of its rank did."""
        if count := min(int(self.scored), len(self.scores)):
            ranks = (self.scores[:count].argsort().argsort() + 0.5) / count
            gains = np.quantile(after, ranks) - np.quantile(before, ranks)
            self.scores[:count] = np.maximum(self.scores[:count] + gains, 0)

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None and (total := self.counts[into] + self.counts[index]):
            self.means[into] += self.counts[index] / total * (self.means[index] - self.means[into])
            self.counts[into] = total
        super().drop_class(index, into)

    def flops(self, classes: int) -> int:
        return (4 * classes + 6) * self.means.shape[1] + (classes + 5) * self.factor.size

    @property
    def settling_flops(self) -> int:
        return len(self.factor) ** 3 // 3


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    if len(rows) > LONG_BATCH and not (used := rows.any(0) | others.any(0)).all():
        rows, others = rows[:, used], others[:, used]
    lengths = np.einsum("ij,ij->i", rows, rows)[:, None] + np.einsum("ij,ij->i", others, others)
    return np.maximum(lengths - 2 * _product(rows, others.T), 0)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`@` would wake numpy's own threads, which then spin, and halve the speed of torch's."""
    return np.einsum("ij,jk->ik", left, right)
