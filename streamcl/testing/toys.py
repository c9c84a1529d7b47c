"""Small images and networks, for checking a method in seconds."""

from typing import Any

import numpy as np
from torch import nn

from streamcl.core.rng import seeded
from streamcl.recipes.registry import RECIPES

Samples = list[tuple[np.ndarray, str]]


def image_of(index: int, rng: np.random.Generator, side: int = 8) -> np.ndarray:
    """A noisy image whose colour tells its class."""
    colour = 30 + 97 * (index * np.array([1, 1, 2]) // np.array([1, 2, 3]) % 3)
    return (colour + rng.integers(-25, 26, (side, side, 3))).astype(np.uint8)


def samples(count: int, classes: int = 4, seed: int = 0, side: int = 8) -> Samples:
    """Classes appear one after another, and earlier ones keep coming."""
    rng = np.random.default_rng(seed)
    indices = [int(rng.integers(1 + position * classes // count)) for position in range(count)]
    return [(image_of(index, rng, side), f"c{index}") for index in indices]


def tiny_network() -> nn.Module:
    """Three blocks, with batch norm and dropout, so that hidden state would show."""
    with seeded(0):
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 12)),
        )


def tiny_vit(width: int = 24, depth: int = 3, **options: Any) -> nn.Module:
    from timm.models import VisionTransformer

    with seeded(0):
        return VisionTransformer(
            8, 4, num_classes=0, embed_dim=width, depth=depth, num_heads=2, **options
        )


def network_for(method: str) -> nn.Module:
    if method in RECIPES and RECIPES[method].toy.needs_attention:
        return tiny_vit(8, 2, mlp_ratio=2, weight_init="jax", dynamic_img_size=True)
    return tiny_network()
