"""The compressed memory's quality at each size, on lossless images that it was not fitted on."""

import numpy as np
import torch

from benchmarks.harness import Measured, Request, Results
from streamcl.core.shape import Shape
from streamcl.data.splits import open_splits
from streamcl.memory.transform import TransformCode


def codec(request: Request) -> Results:
    data = open_splits(request.data("cifar100-small")).train
    images = np.stack([data.sample(row) for row in range(0, len(data), len(data) // 800)])
    code, tested = TransformCode(shape := Shape(*images.shape[1:])), images[400:]
    code.fit(images[:400])
    held = torch.tensor(np.array([code.encode(image, shape) for image in tested]))
    for ratio in (3, 4, 8, 12, 16):
        code.width = images[0].size // code.tiling.tiles // ratio
        errors = code.decode(held[..., : code.width], shape).numpy() - tested.astype(float)
        decibels = float(10 * np.log10(255**2 / np.mean(errors**2)))
        yield Measured(f"{code.slot_nbytes(shape):,} bytes", {"decibels": decibels})
