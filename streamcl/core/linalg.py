"""The two pieces of linear algebra that several methods share. Neither waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def factor_of(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """Cholesky's, once the ridge is on the diagonal. It changes the matrix, or each of several."""
    matrix.diagonal(0, -2, -1).add_(ridge)
    return torch.linalg.cholesky_ex(matrix).L


def divided(rows: Tensor, matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """rows @ inverse(matrix + ridge). It changes the matrix."""
    return torch.cholesky_solve(rows.mT, factor_of(matrix, ridge)).mT


def with_length(points: Tensor) -> Tensor:
    """Each with its squared length after it, so that a search among them is one product."""
    return torch.cat([points, points.square().sum(1, keepdim=True)], 1)


def squared_distances(points: Tensor, held: Tensor) -> Tensor:
    """From each point to what is held `with_length`."""
    lengths = points.square().sum(1, keepdim=True)
    return torch.addmm(lengths, pad(-2 * points, (0, 1), value=1), held.T)


def nearest(
    points: Tensor,
    held: Tensor,
    count: int,
    excluded: Tensor | None = None,
    beyond: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each point, the least `squared_distances`, and their rows."""
    distances = squared_distances(points, held)
    for mask in (excluded, None if beyond is None else distances <= beyond):
        if mask is not None:
            distances.masked_fill_(mask, torch.inf)
    return distances.topk(count, largest=False)
