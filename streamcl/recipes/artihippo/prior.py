"""From the similarity of tasks to a probability for each operation."""

from collections.abc import Sequence

import numpy as np


def rescaled(cosines: Sequence[Sequence[float]]) -> list[np.ndarray]:
    """Each block's experts, on a scale from -1 to 1 that all the blocks share."""
    minimum, maximum = min(map(min, cosines)), max(map(max, cosines))
    if maximum - minimum < 1e-8:
        return [np.zeros(len(block)) for block in cosines]
    return [2 * (np.array(block) - minimum) / (maximum - minimum) - 1 for block in cosines]


def operation_prior(scores: np.ndarray) -> np.ndarray:
    """For E experts: Reuse of each, Adapt of each, New, and Skip."""
    shares = np.exp(np.append(scores, -scores.max()))
    shares /= shares.sum()
    reused = 1 / (1 + np.exp(-scores))
    return np.concatenate([shares[:-1] * reused, shares[:-1] * (1 - reused), [shares[-1] / 2] * 2])
