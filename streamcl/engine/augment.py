"""Augmentation of a whole batch of uint8 N×H×W×C images at once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload


class Augmented(NamedTuple):
    images: Tensor
    #: N×3, on the host: 1 if it was mirrored, and how far it was moved down and across, up to ±1.
    moves: np.ndarray


Augment = Callable[[Tensor, Generator], Augmented]


def shift(images: Tensor, rng: Generator, reach: float, flip: bool) -> Augmented:
    """Move each image by up to `reach` of its side, filling with black; mirror half if `flip`."""
    count, height, width, channels = images.shape
    down, across = round(height * reach), round(width * reach)
    padded = torch.nn.functional.pad(images, (0, 0, across, across, down, down))
    rows = rng.integers(2 * down + 1, size=(count, 1)) + np.arange(height)
    columns = rng.integers(2 * across + 1, size=(count, 1)) + np.arange(width)
    mirrored = rng.random((count, 1)) < 0.5 if flip else np.zeros((count, 1), np.bool_)
    offsets = (rows[:, :1] - down) / max(1, down), (columns[:, :1] - across) / max(1, across)
    columns = np.where(mirrored, columns[:, ::-1], columns)
    lines = upload((rows + np.arange(count)[:, None] * padded.shape[1]).ravel(), images.device)
    # Whole lines first, then bytes within them: a gather of 3-byte pixels is several times slower.
    kept = padded.flatten(0, 1).index_select(0, lines).view(count, height, -1)
    places = (columns[:, :, None] * channels + np.arange(channels)).reshape(count, 1, -1)
    moved = kept.gather(2, upload(places, images.device).expand(-1, height, -1))
    return Augmented(moved.view(images.shape), np.hstack([mirrored, *offsets], dtype=np.float32))


def cut_out(images: Tensor, rng: Generator, reach: float, share: float) -> Augmented:
    """After a shift and a flip, grey out a box of `share` of each side (DeVries and Taylor)."""
    count, height, width, channels = images.shape
    down, across = (
        np.abs(np.arange(side) - rng.integers(side, size=(count, 1))) < share * side / 2
        for side in (height, width)
    )
    box = upload(down[:, :, None] & across.repeat(channels, 1)[:, None], images.device)
    moved, moves = shift(images, rng, reach, flip=True)
    return Augmented(moved.masked_fill_(box.view(images.shape), 128), moves)


def unchanged(images: Tensor, rng: Generator) -> Augmented:
    return Augmented(images, np.zeros((len(images), 3), np.float32))


def randaugment(images: Tensor, rng: Generator) -> Augmented:
    """The paper's pipeline: crop, flip, and one RandAugment draw for the whole batch."""
    from torchvision.transforms.v2 import RandAugment

    cropped, moves = AUGMENTS["crop-flip"](images, rng)
    return Augmented(RandAugment()(cropped.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), moves)


AUGMENTS: dict[str, Augment] = {
    "none": unchanged,
    "shift": partial(shift, reach=1 / 16, flip=False),
    "shift-flip": partial(shift, reach=1 / 16, flip=True),
    "crop-flip": partial(shift, reach=1 / 8, flip=True),
    "cutout": partial(cut_out, reach=1 / 8, share=3 / 8),
    "randaugment": randaugment,
}
