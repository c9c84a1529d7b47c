"""The size of one input. A text or a vector is a column: its length is the height."""

from typing import NamedTuple


class Shape(NamedTuple):
    height: int
    width: int
    channels: int

    def __str__(self) -> str:
        return f"{self.height}×{self.width} {'grey' if self.channels == 1 else 'colour'}"

    def within(self, limit: "Shape") -> "Shape":
        return Shape(*map(min, self, limit))

    def covering(self, other: "Shape") -> "Shape":
        return Shape(*map(max, self, other))
