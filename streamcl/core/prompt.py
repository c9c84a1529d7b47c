"""A prompt with images or earlier turns. It imports no torch, so that the name is there at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamcl.core.chat import CALL, Turn, as_turns
from streamcl.core.errors import InvalidTypeError, InvalidValueError

_TURN_NBYTES = 128


@dataclass(frozen=True, eq=False)
class Prompt:
    """A text with images, or with the turns of a chat before it.

    Args:
        images: each a PIL image, a uint8 array or a C×H×W tensor. They open the user's first turn.
        history: the earlier messages, each such as `{"role": "system", "content": "Be brief."}`.
        role: whose text it is.
    """

    text: str
    images: Sequence[Any] = ()
    history: Sequence[Any] = ()
    role: str = "user"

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
        object.__setattr__(self, "history", as_turns(self.history))
        object.__setattr__(self, "role", as_turns([(self.role, self.text or "text")])[0][0])
        if self.role in ("assistant", CALL):
            raise InvalidValueError(
                "the messages end with the assistant's turn; give that as the answer, y"
            )

    @classmethod
    def of(cls, x: "str | Prompt | Sequence[Any]", images: Sequence[Any] = ()) -> "Prompt":
        """From a text or a list of messages."""
        if isinstance(x, str | Prompt):
            return cls(x, images) if isinstance(x, str) else x
        *history, (role, text) = as_turns(x) or [("user", "")]
        return cls(text, images, history, role)

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Each role with its text, this one last."""
        return *self.history, (self.role, self.text)

    @property
    def nbytes(self) -> int:
        """Roughly, once its images are arrays."""
        texts = sum(len(text) for _, text in self.turns) + _TURN_NBYTES * len(self.history)
        return texts + sum(getattr(image, "nbytes", 0) for image in self.images)
