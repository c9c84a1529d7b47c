"""Compiling plain functions with numba, which is imported only when one is first called."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
#: Only a function of these packages is compiled along with its caller.
_PACKAGES = ("streamcl.rules.", "streamcl.compiled.kernels.")


class Translator:
    """Compiles a function with all that it calls, and leaves the originals as plain Python."""

    def __init__(
        self, inner: Callable[[Any], Any], substitutes: Mapping[Any, Any], salt: bytes = b""
    ) -> None:
        """`inner` compiles a function that only compiled code calls."""
        self.substitutes, self.salt = substitutes, salt
        self._inner = cache(lambda function: inner(self._relinked(function)))

    def entry(self, function: Any, **options: Any) -> Any:
        """For Python to call. It releases the GIL."""
        from numba import njit

        # numba renews its cache only when the function's own file changes.
        copy, digest = self._relinked(function), hashlib.sha256(self.salt + repr(options).encode())
        for part in self._sources(function, set()):
            digest.update(part)
        copy.__qualname__ += f"_{digest.hexdigest()[:10]}"
        options |= {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
        try:
            dispatcher = njit(copy, cache=True, **options)
        except RuntimeError:  # No folder can be written, so each process compiles it.
            dispatcher = njit(copy, **options)
        if dispatcher is not copy:  # As it is where numba is switched off.
            folder = dispatcher.stats.cache_path
            if not (folder and any(Path(folder).glob(f"*{copy.__qualname__}*"))):
                announce()
        return dispatcher

    def _uses(self, function: Any) -> dict[str, Any]:
        names, scope = function.__code__.co_names, function.__globals__
        found = {name: scope[name] for name in names if name in scope}
        return {n: self.substitutes.get(v, v) if _is_ours(v) else v for n, v in found.items()}

    def _relinked(self, function: Any) -> Any:
        uses = {n: self._inner(v) if _is_ours(v) else v for n, v in self._uses(function).items()}
        return FunctionType(function.__code__, function.__globals__ | uses)

    def _sources(self, function: Any, seen: set[Any]) -> Iterator[bytes]:
        seen.add(function)
        yield _source(function.__code__.co_filename)
        for value in self._uses(function).values():
            if _is_ours(value) and value not in seen:
                yield from self._sources(value, seen)
            elif isinstance(value, int | float | tuple | np.generic):
                yield repr(value).encode()


@cache
def announce() -> None:
    logging.getLogger("streamcl").warning(
        "streamcl is compiling its loops, which takes up to half a minute. They are cached."
    )


def _is_ours(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__module__.startswith(_PACKAGES)


@cache
def _source(path: str) -> bytes:
    return Path(path).read_bytes()


@cache
def _on_arrays() -> Translator:
    from numba import njit

    return Translator(njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True), {})


def mending(dispatcher: Any, call: Callable[..., Result], *arguments: Any) -> Result:
    """For the call that reads numba's cache, whose files a power cut can leave empty."""
    try:
        return call(*arguments)
    except (EOFError, pickle.UnpicklingError):
        dispatcher.recompile()  # It empties the cache's index first.
        return call(*arguments)


@cache
def compiled(
    function: Callable[Arguments, Result], reorders: bool = False
) -> Callable[Arguments, Result]:
    """For numpy's arrays. No index is checked, unless NUMBA_BOUNDSCHECK is set.

    One that `reorders` may take its values to be finite, and reduce them in any fixed order.
    """
    dispatcher = _on_arrays().entry(function, fastmath=reorders)
    return partial(mending, dispatcher, dispatcher)
