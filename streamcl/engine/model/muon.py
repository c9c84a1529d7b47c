"""Muon (Jordan et al., 2024): momentum, with each matrix's step made nearly orthogonal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from streamcl.core.torch_private import foreach_lerp, foreach_lerp_, foreach_mul_

MOMENTUM = 0.9
ITERATIONS = 3
#: The odd quintic that each iteration applies to the singular values.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
#: The momentum, its look-ahead, the decay and the step.
_FLOPS_PER_WEIGHT = 9


def takes_muon(weight: Tensor) -> bool:
    """Linear and convolution weights; not tokens, position tables or scales."""
    return weight.ndim in (2, 4) and 1 < len(weight) < weight.numel()


def muon_flops(weight: Tensor) -> int:
    short, long = sorted((len(weight), weight[0].numel()))
    products = 4 * short**2 * long + (8 * ITERATIONS - 6) * short**3
    return products + 5 * ITERATIONS * short**2 + _FLOPS_PER_WEIGHT * weight.numel()


def muon_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    rate: Tensor | float,
    decay: float,
) -> None:
    """The three lists must share each tensor's memory layout, and it must be a dense one."""
    foreach_lerp_(means, gradients, 1 - MOMENTUM)
    ahead = foreach_lerp(gradients, means, MOMENTUM)
    foreach_mul_(weights, 1 - rate * decay)
    matrices = [_wide(tensor) for tensor in ahead]
    for weight, matrix, whitener in zip(weights, matrices, whiteners(matrices, rate), strict=True):
        view = _wide(weight)
        torch.addmm(view, whitener, matrix, alpha=-1, out=view)


def whiteners(matrices: Sequence[Tensor], scale: Tensor | float) -> list[Tensor]:
    """For each wide matrix, `scale` times the square one that makes it nearly orthogonal.

    Newton-Schulz iteration runs on the small Gram matrices, all of one size at once.
    """
    found: dict[int, Tensor] = {}
    for side in {len(matrix) for matrix in matrices}:
        places = [place for place, matrix in enumerate(matrices) if len(matrix) == side]
        grams = torch.stack([matrices[place] @ matrices[place].T for place in places])
        found.update(zip(places, _inverse_roots(grams, scale).unbind(), strict=True))
    return [found[place] for place in range(len(matrices))]


def _inverse_roots(grams: Tensor, scale: Tensor | float) -> Tensor:
    # In float64, where the squares of tiny gradients' products do not vanish.
    norms = torch.linalg.vector_norm(grams.double(), dim=(1, 2), keepdim=True)
    norms = norms.clamp_(min=1e-30).float()
    grams /= norms
    product = factor = _factor(grams)
    for _ in range(ITERATIONS - 1):
        grams = factor.bmm(grams).bmm(factor)
        factor = _factor(grams)
        product = factor.bmm(product)
    return product.mul_(norms.rsqrt_().mul_(scale))


def _factor(grams: Tensor) -> Tensor:
    """What one iteration multiplies each matrix by."""
    linear, cubic, quintic = COEFFICIENTS
    factor = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic)
    factor.diagonal(0, 1, 2).add_(linear)
    return factor


def _wide(weight: Tensor) -> Tensor:
    """A view with the outputs on one side. The other side's order is immaterial."""
    if weight.ndim == 4:
        rows, columns = len(weight), weight.numel() // len(weight)
        weight = weight.as_strided((rows, columns), (columns, 1))
    return weight.T if len(weight) > weight.shape[1] else weight
