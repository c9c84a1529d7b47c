"""What lies between the products, for numba. Each takes a row for each token."""

import numpy as np

from streamcl.rules.arrays import F32, I64, Array, decayed

LEVELS = 127
_F, _I, _SIGN = np.float32, np.int32, np.int32(-(2**31))
#: Abramowitz and Stegun's 26.2.19, for the normal's tail.
_TAIL = tuple(map(_F, (0.049867347, 0.0211410061, 0.0032776263, 3.80036e-5, 4.88906e-5, 5.383e-6)))


def quantise(rows: F32, centre: int, levels: Array, ranges: F32) -> None:
    """The levels lie around `centre`. `ranges` gets each row's step, and the value at level 0."""
    bits = rows.view(np.int32)  # They rise with a value's size, and are compared many at a time.
    for i in range(len(rows)):
        below = above = _I(0)
        for j in range(rows.shape[1]):
            below, above = max(below, _I(bits[i, j] ^ _SIGN)), max(above, bits[i, j])
        low, high = -_I(below).view(_F), _I(above).view(_F)
        step, middle = _F((high - low) / (2 * LEVELS) + 1e-30), _F((high + low) / 2)
        ranges[i, 0], ranges[i, 1], inverse = step, middle - centre * step, _F(1 / step)
        for j in range(rows.shape[1]):
            levels[i, j] = _I(_I(np.rint((rows[i, j] - middle) * inverse)) + _I(centre))


def dequantise(sums: Array, ranges: F32, terms: F32, out: F32) -> None:
    """`terms` has each output's scale, the sum of its weights, and its bias."""
    for i in range(len(out)):
        step, middle = ranges[i, 0], ranges[i, 1]
        for j in range(sums.shape[1]):
            out[i, j] = step * terms[0, j] * _F(sums[i, j]) + middle * terms[1, j] + terms[2, j]


def gelu(rows: F32) -> None:
    a, b, c, d, e, f = _TAIL
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            x = min(abs(rows[i, j]), _F(8))
            power = _F(1) + x * (a + x * (b + x * (c + x * (d + x * (e + x * f)))))
            for _ in range(4):
                power *= power
            rows[i, j] = max(rows[i, j], _F(0)) - _F(0.5) * x / power


def add_and_norm(states: F32, update: F32, terms: F32, epsilon: float, out: F32) -> None:
    """`terms` has the update's factors, and the layer norm's gains and shifts."""
    width = states.shape[1]
    for i in range(len(states)):
        total = squares = _F(0)
        for j in range(width):
            states[i, j] += terms[0, j] * update[i, j]
            total += states[i, j]
        mean = total / _F(width)
        for j in range(width):
            squares += (states[i, j] - mean) ** 2
        scale = _F(1 / np.sqrt(squares / width + epsilon))
        for j in range(width):
            out[i, j] = (states[i, j] - mean) * scale * terms[1, j] + terms[2, j]


def attend(projected: F32, spans: I64, heads: int, out: F32) -> None:
    """Within each span of rows. A row of `projected` has its queries, its keys and its values."""
    width = out.shape[1]
    size = width // heads
    for span in range(len(spans)):
        start, count = spans[span, 0], spans[span, 1] - spans[span, 0]
        own, scores = np.empty((3, count, size), _F), np.empty((count, count), _F)
        totals, flat = np.empty(count, _F), scores.reshape(-1)
        for head in range(heads):
            for part in range(3):
                for i in range(count):
                    row = projected[start + i, part * width + head * size :]
                    for j in range(size):
                        own[part, i, j] = row[j]
            np.dot(own[1], own[0].T, scores)  # A query's scores lie down a column.
            for j in range(count):
                totals[j] = scores[0, j]
            for i in range(count):
                for j in range(count):
                    totals[j] = scores[i, j] if scores[i, j] > totals[j] else totals[j]
            for i in range(count):
                for j in range(count):
                    scores[i, j] = totals[j] - scores[i, j]
            for i in range(len(flat)):
                flat[i] = decayed(flat[i] / np.sqrt(size), 24.0, 5)
            for j in range(count):
                totals[j] = 0
            for i in range(count):
                for j in range(count):
                    totals[j] += scores[i, j]
            np.dot(scores.T, own[2], own[0])
            for i in range(count):
                row = out[start + i, head * size :]
                for j in range(size):
                    row[j] = own[0, i, j] / totals[i]


def add_low_rank(rows: F32, up: F32, down: F32, scale: float, out: F32, start: int) -> None:
    """To the columns of `out` from `start` on. A library's product would round by the batch."""
    by_rank = np.ascontiguousarray(up.T)
    for i in range(len(rows)):
        own = out[i, start:]
        for rank in range(len(down)):
            low = _F(0)
            for j in range(rows.shape[1]):
                low += down[rank, j] * rows[i, j]
            low *= _F(scale)
            for j in range(len(up)):
                own[j] += low * by_rank[rank, j]
