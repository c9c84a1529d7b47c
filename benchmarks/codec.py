"""The compressed memory's quality at each size. Run it on lossless images."""

import numpy as np
import torch
from common import parser, print_table

from streamcl.core.shape import Shape
from streamcl.data.splits import open_splits
from streamcl.memory.transform import TransformCode


def main() -> None:
    data = open_splits(parser(__doc__).parse_args().data).train
    images = np.stack([data.sample(row) for row in range(0, len(data), len(data) // 800)])
    code, tested, rows = TransformCode(shape := Shape(*images.shape[1:])), images[400:], []
    code.fit(images[:400])
    held = torch.tensor(np.array([code.encode(image, shape) for image in tested]))
    for ratio in (3, 4, 8, 12, 16):
        code.width = images[0].size // code.tiling.tiles // ratio
        errors = code.decode(held[..., : code.width], shape).numpy() - tested.astype(float)
        rows.append([code.slot_nbytes(shape), f"{10 * np.log10(255**2 / np.mean(errors**2)):.1f}"])
    print_table(["Bytes", "dB"], rows)


if __name__ == "__main__":
    main()
