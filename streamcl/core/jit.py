"""Compiling a function with numba, which is imported only when one is first called."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

Arguments = ParamSpec("Arguments")


@cache
def dispatcher_of(function: Callable[..., Any]) -> Any:
    """Its calls release the GIL. numba renews its cache only when the function's file changes."""
    from numba import njit

    options = {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    try:
        return njit(function, cache=True, **options)
    except RuntimeError:  # No folder can be written, so each process compiles it.
        return njit(function, **options)


def compiled_loop(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """For loops over arrays, which write their result into the last. No index is checked."""

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        dispatcher_of(function)(*arguments, **named)

    return call
