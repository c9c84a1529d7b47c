"""The words of a text as its writer would count them, and the text without some."""

import re
from collections.abc import Collection

from streamcl.samples.features import WORD_PATTERN

_WORD = re.compile(rf"(?:{WORD_PATTERN.pattern})(?:['\u2019](?:{WORD_PATTERN.pattern}))*")


def words_in(text: str) -> dict[str, str]:
    """Each one's first spelling, by its form without case."""
    words: dict[str, str] = {}
    for word in _WORD.findall(text):
        words.setdefault(word.casefold(), word)
    return words


def without(text: str, forms: Collection[str]) -> str:
    """A full stop stands for a text with nothing left."""
    left = _WORD.sub(lambda word: "" if word[0].casefold() in forms else word[0], text)
    return " ".join(left.split()) or "."
