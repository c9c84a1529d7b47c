"""Texts as users give them, turned into token ids.

The memory and the engine see a text as an image one pixel wide: a column of ids, then padding.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

PADDING = -1
#: No tokenizer gets more characters than this for each token that is kept.
MOST_CHARACTERS_PER_TOKEN = 100
Tokens = TypeVar("Tokens", np.ndarray, Tensor)


class TextReader:
    def __init__(self, tokenizer_json: str, max_tokens: int) -> None:
        from tokenizers import Tokenizer

        self.max_tokens = max_tokens
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(max_tokens)
        self.tokenizer.encode_special_tokens = True  # A "</s>" in the text stays text.

    def read(self, text: object) -> tuple[np.ndarray, bool]:
        """The ids as max_tokens × 1 × 1, and whether the text's end was cut off."""
        if not isinstance(text, str):
            raise TypeError(f"this learner's backbone takes strings, not {type(text).__name__}")
        text = text.strip()
        start = text[: MOST_CHARACTERS_PER_TOKEN * self.max_tokens]
        # Half an emoji, as left by a careless cut, is a character that tokenizers refuses.
        encoding = self.tokenizer.encode(start.encode(errors="replace").decode())
        if not (text and encoding.ids):
            raise ValueError("the text is empty")
        ids = np.full((self.max_tokens, 1, 1), PADDING, np.int32)
        ids[: len(encoding.ids), 0, 0] = encoding.ids
        return ids, bool(encoding.overflowing) or len(start) < len(text)


def trimmed(batch: Tokens, step: int = 1) -> Tokens:
    """Padded only to its longest text, rounded up to `step`. It reads the device."""
    longest = int((batch != PADDING).any(0).sum())
    # Attention over one token takes other operators than those that were priced.
    return batch[:, : -(-max(longest, 2) // step) * step]
