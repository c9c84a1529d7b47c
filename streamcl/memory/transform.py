"""A transform code for images, whose every prefix is a coarser code of the same image.

An image is cut into tiles. Each has its colours rotated and goes through a cosine transform. Its
code starts with a gain for each band of frequencies, and goes on with single bits of the
coefficients, the most useful first. docs/methods/storage.md gives the reasons.
"""

import math
from collections.abc import Iterable
from functools import partial
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from streamcl.core.devices import upload
from streamcl.core.jit import compiled
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.memory import transform_loops as loops
from streamcl.memory.codecs import Codec
from streamcl.memory.transform_loops import BANDS, GAINS, HEADER_NBYTES, ROOT, UNIT_GAIN
from streamcl.samples.pixels import conform

MAX_TILE_SIDE = 32
#: The longest code takes this share of a tile's raw bytes, and the shortest this many.
LONGEST_SHARE, MIN_NBYTES = 1 / 3, 2 * HEADER_NBYTES
#: For a normal value, how many bits of precision its first n bits bring.
_PRECISION = (0, 0.75, 1.58, 2.48, 3.43, 4.43, 5.43, 6.43)
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(np.int32)
#: In grey levels: the least spread of a tile's mean brightness, and of its mean colour.
_MEAN_SPREADS = (96, 40, 40)


class Tiling(NamedTuple):
    down: int
    across: int
    tile: Shape

    @classmethod
    def of(cls, shape: Shape) -> Self:
        down, across = (math.ceil(side / MAX_TILE_SIDE) for side in shape[:2])
        tile = Shape(-(-shape.height // down), -(-shape.width // across), shape.channels)
        return cls(down, across, tile)

    @property
    def tiles(self) -> int:
        return self.down * self.across

    @property
    def longest(self) -> int:
        """The bytes of a tile's longest code."""
        return int(LONGEST_SHARE * math.prod(self.tile))

    @property
    def flops(self) -> int:
        """Of one image's transform, either way."""
        return 2 * self.tiles * math.prod(self.tile) * sum(self.tile)


class TransformCode(Part, Codec):
    """A slot holds `width` bytes for each tile. Lowering `width` needs no new encoding.

    One image at a time is encoded on the host, where the tables are. Batches are decoded on
    their device.
    """

    item, dtype = "codec", torch.uint8
    arrays = (
        *("spreads", "order", "steps", "bands", "band_sizes", "levels"),
        *("down", "across", "colours"),
    )

    def __init__(self, shape: Shape) -> None:
        self.tiling = tiling = Tiling.of(shape)
        self.width, bits = tiling.longest, 8 * (tiling.longest - HEADER_NBYTES)
        self.down, self.across, self.colours = map(_cosine_basis, tiling.tile)
        self.bands, self.levels = _bands(tiling.tile).astype(np.uint8), _cell_means()
        self.band_sizes = np.bincount(self.bands, minlength=BANDS + 1).clip(1)
        #: Each coefficient's root mean square. `fit` sets these three.
        self.spreads = np.ones(math.prod(tiling.tile), np.float32)
        #: For each bit of the code, its coefficient, and its value among that one's eight bits.
        self.order, self.steps = np.zeros(bits, np.int16), np.zeros(bits, np.uint8)

    def held_shape(self, shape: Shape) -> tuple[int, ...]:
        return self.tiling.tiles, self.width

    def flops(self, shape: Shape) -> int:
        return self.tiling.flops

    def fit(self, images: Iterable[np.ndarray]) -> None:
        """Share out the bits by these images' spectrum, with room for others unlike them."""
        tile = self.tiling.tile
        channel, *frequencies = _frequencies(tile)
        radius = np.hypot(*frequencies)
        usual = 100 / (1 + radius) ** 1.5 / (1 + 3 * (channel > 0))
        powers = np.concatenate([self._transformed(image) ** 2 for image in images]).mean(0)
        self.spreads[:] = np.sqrt(powers + usual**2)
        minimum = np.array(_MEAN_SPREADS[: tile.channels]) * math.sqrt(tile.height * tile.width)
        self.spreads[radius == 0] = np.maximum(self.spreads[radius == 0], minimum)
        worth = np.log2(self.spreads)[:, None] - np.array(_PRECISION)
        order, planes = np.divmod(np.argsort(-worth.ravel(), kind="stable")[: len(self.order)], 8)
        self.order[:], self.steps[:] = order, 128 >> planes

    def encode(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        scores = self._transformed(conform(values, shape)) / self.spreads
        codes = np.empty(self.held_shape(shape), np.uint8)
        compiled(loops.quantise)(scores, self.bands, self.band_sizes, self.order, self.steps, codes)
        return codes

    def decode(self, held: Tensor, shape: Shape) -> Tensor:
        tiles_down, tiles_across, (height, width, channels) = self.tiling
        put, tiles = partial(upload, device=held.device), held.shape[0] * held.shape[1]
        spectra = (self._spectra_on_host if held.is_cpu else self._spectra)(held.flatten(0, 1))
        lines = spectra.view(-1, width) @ put(self.across)
        down = put(self.down).T.expand(tiles * channels, -1, -1)
        planes = torch.bmm(down, lines.view(-1, height, width))
        colours = put(self.colours).T.expand(tiles, -1, -1)
        grid = torch.bmm(colours, planes.view(tiles, channels, -1))
        grid = grid.view(-1, tiles_down, tiles_across, channels, height, width)
        if held.is_cpu:
            images = np.empty((len(held), *shape), np.uint8)
            compiled(loops.join_tiles)(grid.numpy(), images)
            return torch.from_numpy(images)
        grid = grid.add_(128.5).clamp_(0, 255).to(torch.uint8)
        whole = torch.stack(grid.transpose(2, 4).unbind(3), -1).flatten(3, 4).flatten(1, 2)
        return whole[:, : shape.height, : shape.width].contiguous()

    def _spectra_on_host(self, codes: Tensor) -> Tensor:
        spectra = np.empty((len(codes), len(self.spreads)), np.float32)
        tables = self.bands, self.order, self.steps, self.levels, self.spreads
        compiled(loops.dequantise)(codes.numpy(), *tables, spectra)
        return torch.from_numpy(spectra)

    def _spectra(self, codes: Tensor) -> Tensor:
        put, tiles = partial(upload, device=codes.device), len(codes)
        header, body = codes.int().split([HEADER_NBYTES, self._bits // 8], 1)
        order, steps = self.order[: self._bits], self.steps[: self._bits].astype(np.int32)
        start = ROOT - np.bincount(order, steps, len(self.spreads)).astype(np.int32)
        ones = put(_BYTE_BITS).index_select(0, body.flatten()).view(tiles, -1)
        places = put(order.astype(np.int64)).expand(tiles, -1)
        nodes = put(start).expand(tiles, -1).scatter_add(1, places, ones.mul_(put(2 * steps)))
        gains = pad(torch.cat([header >> 4, header & 15], 1), (0, 1), value=UNIT_GAIN)
        spectra = put(GAINS)[gains].gather(1, put(self.bands.astype(np.int64)).expand(tiles, -1))
        spectra *= put(self.levels).index_select(0, nodes.view(-1)).view_as(spectra)
        return spectra.mul_(put(self.spreads))

    @property
    def _bits(self) -> int:
        return 8 * (self.width - HEADER_NBYTES)

    def _transformed(self, image: np.ndarray) -> np.ndarray:
        """A row of coefficients for each tile. The products are torch's, which counters see."""
        down, across, (height, width, channels) = self.tiling
        values = np.empty((channels, height, width, down, across), np.float32)
        compiled(loops.split_tiles)(np.array(image, order="C"), values)
        # Each product transforms the leading axis, and moves it to the end.
        for basis in (self.colours, self.down, self.across):
            factors = map(torch.from_numpy, (values.reshape(len(basis), -1).T, basis.T))
            values = torch.mm(*factors).numpy()
        return values.reshape(down * across, -1)


def _cosine_basis(size: int) -> np.ndarray:
    """The orthonormal DCT-II. Over three colours, its first row is the brightness."""
    basis = np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def _frequencies(tile: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each coefficient's channel, and its frequencies as a full tile would count them."""
    channel, down, across = np.indices((tile.channels, *tile[:2])).reshape(3, -1)
    return channel, down * MAX_TILE_SIDE / tile.height, across * MAX_TILE_SIDE / tile.width


def _bands(tile: Shape) -> np.ndarray:
    """Four rings in three directions for brightness, and two for each colour. Means have none."""
    channel, down, across = _frequencies(tile)
    radius, direction = np.hypot(down, across), np.digitize(np.arctan2(down, across), [0.35, 1.22])
    brightness = 3 * np.digitize(radius, [4, 9, 16]) + direction
    colour = 10 + 2 * channel + (radius >= 4)
    return np.select([radius == 0, channel == 0], [BANDS, brightness], colour)


def _cell_means() -> np.ndarray:
    """For each node of the tree of cells, the mean of a standard normal value in it.

    The cells are equally likely under a logistic law, which is close to the best quantiser.
    """
    normal, means = NormalDist(), np.zeros(512, np.float32)
    edges = [-math.inf, *(math.log(n / (256 - n)) for n in range(1, 256)), math.inf]
    for node in range(1, 512):
        reach = node & -node
        low, high = edges[(node - reach) // 2], edges[(node + reach) // 2]
        means[node] = (normal.pdf(low) - normal.pdf(high)) / (normal.cdf(high) - normal.cdf(low))
    return means
