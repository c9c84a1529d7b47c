"""Scores for two classes that a rare one cannot flatter."""

import numpy as np

NO_RANKING: dict[str, float | None] = dict.fromkeys(("roc_auc", "average_precision"))


def ranking_scores(
    scores: np.ndarray, is_second: np.ndarray, weights: np.ndarray | float = 1.0
) -> dict[str, float | None]:
    """High `scores` speak for the second class. The average precision is the rarer one's."""
    second, first = is_second * weights, ~is_second * weights
    if not (second.sum() and first.sum()):
        return dict(NO_RANKING)
    if second.sum() > first.sum():
        scores, second, first = -scores, first, second
    places = np.unique(-scores, return_inverse=True)[1]
    hits, misses = np.bincount(places, second), np.bincount(places, first)
    right, wrong = hits.cumsum(), misses.cumsum()
    return {
        "roc_auc": float(misses @ (right - hits / 2) / (right[-1] * wrong[-1])),
        "average_precision": float(hits @ (right / (right + wrong).clip(1e-300)) / right[-1]),
    }
