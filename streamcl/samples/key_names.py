"""The names of a dict's keys, so that a renamed or a missing column can be told."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import compress
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError
from streamcl.core.state import Part, State

#: The bytes that it may take for each of the network's inputs, and in all; and a name's counts.
COLUMN_NBYTES, MAX_NBYTES, COUNT_NBYTES = 16, 2**15, 12
#: A column is a key that this share of the samples have had, since it first came.
USUAL_SHARE = 1 / 2
#: A column has stopped once so many samples in a row lack it. After the second number it is gone.
STOPPED_AFTER, GONE_AFTER = 100, 10_000
#: Two names nearly match at this similarity, once case and punctuation are left out.
NEAR = 0.8
#: Of a question's keys, this many are compared with the known ones.
MAX_COMPARED = 32
_LONGEST = 200


class RenamedKeyError(InvalidValueError):
    def __init__(self, given: str, known: str) -> None:
        super().__init__(given, known)

    def __str__(self) -> str:
        given, known = self.args
        return f"this sample has {given!r}, and the learner knows {known!r}; rename that key"


class KeyNames(Part):
    """Samples with the same keys in a row are counted together, and so cost next to nothing."""

    def __init__(self, width: int) -> None:
        self.max_nbytes = min(MAX_NBYTES, COLUMN_NBYTES * width)
        #: By name: how many samples had it, and the numbers of the first and the last of them.
        self._counts: dict[str, list[int]] = {}
        self._free, self.samples = self.max_nbytes, 0
        #: The latest samples' keys, and how many samples came before those.
        self._run: tuple[Any, ...] = ()
        self._counted = 0

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    @property
    def is_empty(self) -> bool:
        return not self._counts

    def allow(self, nbytes: float) -> None:
        """Before any sample."""
        self._free = self.max_nbytes = min(MAX_NBYTES, max(self.max_nbytes, int(nbytes)))

    def names(self) -> list[str]:
        return sorted(self._counts)

    def see(self, names: tuple[Any, ...]) -> None:
        if names is not self._run and names != self._run:
            self._count()
            self._admit(names)
        self._run = names
        self.samples += 1

    def see_rows(self, names: tuple[Any, ...], present: np.ndarray) -> None:
        """As `see` for each row, with the names that it has a value for."""
        if len(present) == 1:
            self.see(tuple(compress(names, present[0].tolist())))
            return
        self._count()
        start, firsts = self.samples, present.argmax(0).tolist()
        ends = (len(present) - present[::-1].argmax(0)).tolist()
        for name, count, first, end in zip(
            names, present.sum(0).tolist(), firsts, ends, strict=True
        ):
            if count and name not in self._counts:
                self.samples = start + first
                self._admit((name,))
            if count and (counts := self._counts.get(name)):
                counts[0], counts[2] = counts[0] + count, start + end
        self.samples = self._counted = start + len(present)

    def columns(self) -> dict[str, int]:
        """Each with the number of samples since it last came."""
        self._count()
        return {
            name: self.samples - last
            for name, (count, first, last) in self._counts.items()
            if count >= USUAL_SHARE * (last - first + 1)
            and count >= min(STOPPED_AFTER // 4, self.samples * USUAL_SHARE)
            and self.samples - last <= GONE_AFTER
        }

    def forget(self, samples: int, kept: int | None) -> None:
        """A name stays only if some other sample must have had it.

        With `kept`, any sample but so many may be among the forgotten ones.
        """
        self._count()
        most = samples if kept is None else self.samples - kept
        left = ((name, counts) for name, counts in self._counts.items() if counts[0] > most)
        self._keep({name: [count - samples, *span] for name, (count, *span) in left})
        self._run = ()

    def nbytes(self, class_rows: int) -> int:
        return self.max_nbytes

    def state_dict(self) -> State:
        self._count()
        counts = sorted([name, *counts] for name, counts in self._counts.items())
        return {"samples": self.samples, "counts": counts, "max_nbytes": self.max_nbytes}

    def load_state_dict(self, state: State) -> None:
        self.samples = self._counted = state["samples"]
        self.max_nbytes = state["max_nbytes"]
        self._keep({name: counts for name, *counts in state["counts"]})

    def _count(self) -> None:
        if more := self.samples - self._counted:
            for counts in filter(None, map(self._counts.get, self._run)):
                counts[0], counts[2] = counts[0] + more, self.samples
        self._counted = self.samples

    def _admit(self, names: tuple[Any, ...]) -> None:
        new = [name for name in names if isinstance(name, str) and name not in self._counts]
        if new and self._free < _LONGEST and not self.samples % STOPPED_AFTER:
            self._keep({name: self._counts[name] for name in self.columns()})
        for name in sorted(new) if self._free > COUNT_NBYTES else ():
            if _nbytes(name) <= min(self._free, _LONGEST):
                self._counts[name] = [0, self.samples + 1, self.samples]
                self._free -= _nbytes(name)

    def _keep(self, counts: dict[str, list[int]]) -> None:
        self._counts, self._free = counts, self.max_nbytes - sum(map(_nbytes, counts))


def near_match(given: Iterable[Any], known: Collection[str]) -> tuple[str, str] | None:
    """The first of the given names that is like a known one, with that one."""
    forms = {_bare(name): name for name in known}
    for name in given:
        if isinstance(name, str) and len(name) <= _LONGEST and (bare := _bare(name)):
            # Names such as x1 and x2 are different columns, and no slip.
            alike = [form for form in forms if _digits(form) == _digits(bare)]
            last = _bare(name.rpartition(".")[2])
            if found := [last] * (last in alike) or get_close_matches(bare, alike, 1, NEAR):
                return name, forms[found[0]]
    return None


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _digits(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _nbytes(name: str) -> int:
    return len(name.encode(errors="replace")) + COUNT_NBYTES
