"""The formulas. None means undefined. docs/reference/evaluation.md states them in words."""

import math
from collections.abc import Sequence

import numpy as np


def area_under_curve(positions: Sequence[int], accuracies: Sequence[float]) -> float:
    """The mean accuracy, each point weighted by the samples since the one before."""
    return float(np.average(accuracies, weights=np.diff(positions, prepend=0)))


def forgetting(matrix: np.ndarray) -> float:
    """Each task's best accuracy from its end until before the last task's, less its final one.

    `matrix[i, j]` is the accuracy on task j at the end of task i.
    """
    return float(np.mean([matrix[j:-1, j].max() - matrix[-1, j] for j in range(len(matrix) - 1)]))


def backward_transfer(matrix: np.ndarray) -> float:
    return float(np.mean(matrix[-1, :-1] - matrix.diagonal()[:-1]))


def forward_transfer(matrix: np.ndarray) -> float:
    """Accuracy on each task just before it starts. An untrained learner's is 0."""
    return float(np.mean(matrix.diagonal(1)))


def knowledge_loss_ratio(truth: np.ndarray, before: np.ndarray, after: np.ndarray) -> float | None:
    """I(Y; P1 | P2) / I(Y; P1): the share of what was known that was lost."""
    lost = _information(truth, before, after) - _information(truth, after)
    return _share(lost, _information(truth, before))


def knowledge_gain_ratio(truth: np.ndarray, before: np.ndarray, after: np.ndarray) -> float | None:
    """I(Y; P2 | P1) / H(Y | P1): the share of what was left to learn that was gained."""
    known = _information(truth, before)
    return _share(_information(truth, before, after) - known, _entropy(truth) - known)


def _information(truth: np.ndarray, *predictions: np.ndarray) -> float:
    return _entropy(truth) + _entropy(*predictions) - _entropy(truth, *predictions)


def _entropy(*variables: np.ndarray) -> float:
    _, counts = np.unique(np.stack(variables), axis=1, return_counts=True)
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _share(part: float, whole: float) -> float | None:
    return None if math.isclose(whole, 0, abs_tol=1e-9) else max(part / whole, 0.0)
