"""Error types, and the argument checks that raise them."""

import math
import reprlib
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real


class StreamclError(Exception):
    """A refusal whose message names the cause. Any other exception is a fault in the library."""


class InvalidValueError(StreamclError, ValueError):
    pass


class InvalidTypeError(StreamclError, TypeError):
    pass


class BudgetError(InvalidValueError):
    """The budget is malformed, or too small for what is asked of it."""


class UnusedSettingError(InvalidValueError):
    """Its arguments are the method, and the reason for each setting that it would not read."""

    def __str__(self) -> str:
        method, reasons = self.args
        causes = (f"{name} has no effect on {method}, since {why}" for name, why in reasons.items())
        return f"{'; '.join(causes)}. Leave {'them' if len(reasons) > 1 else 'it'} out"


class CheckpointError(InvalidValueError):
    """The file is not a checkpoint that this release can load."""


class DataError(InvalidValueError):
    """A data set cannot be read."""


class SourceError(StreamclError):
    """A whole file fails when one of its samples is asked for. Skipping that one is no cure."""


class DownloadError(StreamclError, OSError):
    """A model cannot be fetched. It is no fault of the sample that asked for it."""


class DivergedError(StreamclError, ArithmeticError):
    """The network's numbers are no longer finite."""


def shown(value: object, maximum: int = 80) -> str:
    """The start of its `repr`, which itself raises for a huge integer or a very deep list."""
    short = reprlib.Repr()
    vars(short).update(maxlevel=3, maxlist=20, maxtuple=20, maxdict=min(maximum // 8, 100))
    vars(short).update(maxstring=2 * maximum, maxother=2 * maximum)
    try:
        return short.repr(value)[:maximum]
    except ValueError:
        return f"a {type(value).__name__} with a huge integer"


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    if isinstance(name, str) and name in choices:
        return
    close = get_close_matches((name if isinstance(name, str) else "")[:200].lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InvalidValueError(
        f"unknown {kind} {shown(name, 200)}.{hint} Choose from: {', '.join(choices)}"
    )


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
    if not minimum <= int(value) <= maximum:
        limits = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InvalidValueError(f"{name} must be {limits}, not {value}")
    return int(value)


def check_share(name: str, value: object) -> None:
    if not 0 <= _as_float(name, value) < 1:
        raise InvalidValueError(f"{name} must be at least 0 and below 1, not {value}")


def check_positive(name: str, value: object) -> None:
    if not 0 < _as_float(name, value) < math.inf:
        raise InvalidValueError(f"{name} must be positive and finite, not {value}")


def _as_float(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    return float(value)
