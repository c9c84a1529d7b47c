"""A prompt with images. It imports no torch, so that the name is there at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamcl.core.errors import InvalidTypeError


@dataclass(frozen=True, eq=False)
class Prompt:
    """A text with images, for a vision-language backbone. The images come before the text.

    Args:
        images: each a PIL image, a uint8 array or a C×H×W tensor.
    """

    text: str
    images: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InvalidTypeError(
                f"a prompt's text must be a string, not {type(self.text).__name__}"
            )
        if not isinstance(self.images, list | tuple):
            raise InvalidTypeError(
                f"a prompt's images must be a list, not {type(self.images).__name__}"
            )
        object.__setattr__(self, "images", tuple(self.images))

    @property
    def nbytes(self) -> int:
        """Roughly, once its images are arrays."""
        return len(self.text) + sum(getattr(image, "nbytes", 0) for image in self.images)
