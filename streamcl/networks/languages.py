"""Telling the texts that an English encoder would misread."""

from functools import cache
from typing import Any

#: A text is judged by this many characters.
JUDGED_CHARACTERS = 400
#: Another language must be this many times as likely. One English text in a thousand then fails.
MIN_ODDS = 30
#: English, a pidgin of it, and no language at all, as in codes and numbers.
_READABLE = "en", "pcm", "zxx"


def is_foreign(text: str) -> bool:
    chances = dict(_identifier().rank(text[:JUDGED_CHARACTERS]))
    return max(chances.values()) > MIN_ODDS * max(map(chances.__getitem__, _READABLE))


@cache
def _identifier() -> Any:
    """One of our own, since a user may restrict the languages of the library's."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
