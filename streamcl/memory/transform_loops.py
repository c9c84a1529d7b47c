"""The transform code's work on single values and bits, compiled for the host."""

import math

import numpy as np

BANDS, HEADER_NBYTES = 16, 8
#: Gains go in half octaves, and this one of the sixteen is 1.
UNIT_GAIN = 10
GAINS = np.exp2((np.arange(16, dtype=np.float32) - UNIT_GAIN) / 2)
#: Each bit takes a coefficient one level down a binary tree of cells, from this node.
ROOT = 256


def quantise(
    scores: np.ndarray,
    bands: np.ndarray,
    band_sizes: np.ndarray,
    order: np.ndarray,
    steps: np.ndarray,
    codes: np.ndarray,
) -> None:
    """From each tile's coefficients, over their spreads, to its code."""
    count, f32 = scores.shape[1], np.float32
    sums, gains = np.empty(BANDS + 1), np.empty(BANDS + 1, np.uint8)
    scaled, cells = np.empty(count, np.float32), np.empty(count, np.uint8)
    for tile in range(len(scores)):
        values, code = scores[tile], codes[tile]
        sums[:] = 0
        for i in range(count):
            sums[bands[i]] += values[i] * values[i]
        for band in range(BANDS):
            octaves = math.log2(max(sums[band] / band_sizes[band], 2.0**-UNIT_GAIN))
            gains[band] = min(int(octaves + (UNIT_GAIN + 0.5)), 15)
        gains[BANDS] = UNIT_GAIN
        for byte in range(HEADER_NBYTES):
            code[byte] = 16 * gains[byte] + gains[HEADER_NBYTES + byte]
        for i in range(count):
            scaled[i] = GAINS[gains[bands[i]]]
        for i in range(count):
            # tanh by its continued fraction, which runs on vectors. The last cell starts at 2.8.
            x = min(max(values[i] / (f32(2) * scaled[i]), f32(-3)), f32(3))
            square = x * x
            above = ((square + f32(378)) * square + f32(17325)) * square + f32(135135)
            below = ((f32(28) * square + f32(3150)) * square + f32(62370)) * square + f32(135135)
            cells[i] = np.int32(x * above / below * f32(127.999) + f32(128))
        for byte in range(len(code) - HEADER_NBYTES):
            packed = 0
            for bit in range(8 * byte, 8 * byte + 8):
                packed = 2 * packed + ((cells[np.uint16(order[bit])] & steps[bit]) != 0)
            code[HEADER_NBYTES + byte] = packed


def dequantise(
    codes: np.ndarray,
    bands: np.ndarray,
    order: np.ndarray,
    steps: np.ndarray,
    levels: np.ndarray,
    spreads: np.ndarray,
    spectra: np.ndarray,
) -> None:
    """From each tile's code to its coefficients."""
    nodes, gains = np.empty(len(spreads), np.uint16), np.ones(BANDS + 1, np.float32)
    for tile in range(len(codes)):
        code, spectrum = codes[tile], spectra[tile]
        for byte in range(HEADER_NBYTES):
            gains[byte], gains[HEADER_NBYTES + byte] = (
                GAINS[code[byte] >> 4],
                GAINS[code[byte] & 15],
            )
        nodes[:] = ROOT
        for byte in range(len(code) - HEADER_NBYTES):
            packed = np.int64(code[HEADER_NBYTES + byte])
            for place in range(8):
                bit, sign = np.uint64(8 * byte + place), 2 * (packed >> (7 - place) & 1) - 1
                nodes[np.uint16(order[bit])] += sign * steps[bit]
        for i in range(len(nodes)):
            spectrum[i] = gains[bands[i]] * levels[nodes[i] & (2 * ROOT - 1)] * spreads[i]


def join_tiles(grid: np.ndarray, images: np.ndarray) -> None:
    """From planes of values about 0, by image and tile, to pixels. What overhangs is dropped."""
    count, down, across, channels, height, width = grid.shape
    line = np.empty(width, np.uint8)
    for n, a, b, channel in np.ndindex(count, down, across, channels):
        for y in range(min(height, images.shape[1] - a * height)):
            values, pixels = grid[n, a, b, channel, y], images[n, a * height + y, b * width :]
            for x in range(width):
                line[x] = np.int32(min(max(values[x] + np.float32(128.5), 0), 255))
            for x in range(min(width, len(pixels))):
                pixels[x, channel] = line[x]


def split_tiles(image: np.ndarray, grid: np.ndarray) -> None:
    """From pixels to values about 0, with the tiles last. What overhangs repeats the edge."""
    channels, height, width, down, across = grid.shape
    for a, b, channel in np.ndindex(down, across, channels):
        for y in range(height):
            pixels = image[min(a * height + y, len(image) - 1)]
            for x in range(width):
                value = pixels[np.uint64(min(b * width + x, len(pixels) - 1)), channel]
                grid[channel, y, x, a, b] = np.float32(value) - np.float32(128)
