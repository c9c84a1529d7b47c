"""Augmentation of a whole batch of uint8 N×H×W×C images at once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.jit import compiled


class Augmented(NamedTuple):
    images: Tensor
    #: N×3, on the host: 1 if it was mirrored, and how far it was moved down and across, up to ±1.
    moves: np.ndarray


Augment = Callable[[Tensor, Generator], Augmented]


def shift(images: Tensor, rng: Generator, reach: float, flip: bool) -> Augmented:
    """Move each image by up to `reach` of its side, filling with black; mirror half if `flip`."""
    count, height, width, channels = images.shape
    down, across = round(height * reach), round(width * reach)
    tops = rng.integers(2 * down + 1, size=(count, 1)) - down
    lefts = rng.integers(2 * across + 1, size=(count, 1)) - across
    mirrored = rng.random((count, 1)) < 0.5 if flip else np.zeros((count, 1), np.bool_)
    moves = np.hstack([mirrored, tops / max(1, down), lefts / max(1, across)], dtype=np.float32)
    if images.is_cpu:
        lines = images.reshape(count, height, -1).numpy()
        moved = np.zeros(lines.shape, np.uint8)
        compiled(_move)(lines, channels, tops, lefts, mirrored, moved)
        return Augmented(torch.from_numpy(moved.reshape(images.shape)), moves)
    rows, columns = tops + np.arange(height), lefts + np.arange(width)
    columns = np.where(mirrored, columns[:, ::-1], columns)
    padded = torch.nn.functional.pad(images, (0, 0, across, across, down, down))
    starts = (rows + down + np.arange(count)[:, None] * padded.shape[1]).ravel()
    # Whole lines first, then bytes within them: a gather of 3-byte pixels is several times slower.
    kept = padded.flatten(0, 1).index_select(0, upload(starts, images.device))
    places = ((columns + across)[:, :, None] * channels + np.arange(channels)).reshape(count, 1, -1)
    index = upload(places, images.device).expand(-1, height, -1)
    return Augmented(kept.view(count, height, -1).gather(2, index).view(images.shape), moves)


def _move(
    lines: np.ndarray,
    channels: int,
    tops: np.ndarray,
    lefts: np.ndarray,
    mirrored: np.ndarray,
    moved: np.ndarray,
) -> None:
    """`shift` on the host, for images whose lines are runs of bytes."""
    count, height, length = lines.shape
    places = np.empty(length, np.uint32)
    for n in range(count):
        top, left, width = tops[n, 0], lefts[n, 0], length // channels
        for x in range(width):
            source = left + (width - 1 - x if mirrored[n, 0] else x)
            for channel in range(channels):
                places[x * channels + channel] = source * channels + channel
        lead = (left if mirrored[n, 0] else -left) * channels
        first, last = np.uint64(max(0, lead)), np.uint64(length + min(0, lead))
        for y in range(max(0, -top), height - max(0, top)):
            line, out = lines[n, y + top], moved[n, y]
            for i in range(first, last):
                out[i] = line[places[i]]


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
