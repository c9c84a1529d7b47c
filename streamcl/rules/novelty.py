"""Each class's moving mean, and a sample's distance to the nearest of them."""

import math
from typing import NamedTuple

import numpy as np

from streamcl.rules.arrays import F32, I32, I64, squared_distance

#: A class's mean reaches back over about this many samples.
MEAN_ROWS = 200


class NoveltyState(NamedTuple):
    scores: F32
    scored: I64
    kept: int
    counts: I64
    means: F32
    width: int


def measure(n: NoveltyState, embeddings: F32, rows: int, classes: int, distances: F32) -> None:
    """Squared. They are 0 while no class has a mean."""
    width, counts, means = n.width, n.counts, n.means
    for i in range(rows):
        embedding, least, known = embeddings[i * width :], math.inf, False
        for label in range(classes):
            if counts[label] > 0:
                distance = squared_distance(embedding, means[label * width :], width)
                least, known = min(least, distance), True
        distances[i] = least if known else 0.0


def note_scores(n: NoveltyState, distances: F32, labels: I32, rows: int) -> None:
    """A new class's first samples are rightly strange, so they set no limit."""
    for i in range(rows):
        if n.counts[labels[i]] > 1:
            n.scores[n.scored[0] % n.kept] = distances[i]
            n.scored[0] += 1


def follow_means(n: NoveltyState, embeddings: F32, labels: I32, rows: int) -> None:
    """It overwrites the embeddings."""
    width, counts, means = n.width, n.counts, n.means
    for i in range(rows):
        counts[labels[i]] += 1
        embedding, mean = embeddings[i * width :], means[labels[i] * width :]
        for k in range(width):
            embedding[k] -= mean[k]
    for i in range(rows):
        label, same = labels[i], 0
        for j in range(rows):
            same += labels[j] == label
        share = np.float32(1 / max(min(counts[label], MEAN_ROWS), same))
        offset, mean = embeddings[i * width :], means[label * width :]
        for k in range(width):
            mean[k] += share * offset[k]
