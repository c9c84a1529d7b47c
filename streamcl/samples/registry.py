"""Every kind of input and of target."""

from collections.abc import Sequence

from streamcl.samples.answers import Answers
from streamcl.samples.classes import Classes
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind, TargetKind
from streamcl.samples.numbers import Numbers
from streamcl.samples.prompts import Prompts
from streamcl.samples.texts import Texts
from streamcl.samples.vectors import Dicts, Vectors

INPUT_KINDS: tuple[type[InputKind], ...] = (Images, Texts, Vectors, Dicts, Prompts)
TARGET_KINDS: dict[str, type[TargetKind]] = {"class": Classes, "text": Answers, "number": Numbers}


def kind_of(x: object, kinds: Sequence[type[InputKind]] = INPUT_KINDS) -> type[InputKind]:
    """What none recognises goes to the first, whose `read` then says what is wrong with it."""
    return next((kind for kind in kinds if kind.recognises(x)), kinds[0])
