"""Compiling many small functions as one. Every private interface of numba is in this module.

numba would optimise and emit each function with all that it calls, and then again for each caller.
That takes twice as long.
"""

from collections.abc import Callable
from typing import Any

from numba import njit, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unfinished(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ForCallers(Compiler):
    def compile_extra(self, function: Any) -> Any:
        state, handle = self.state, [0].copy  # A dispatcher tells its overloads by builtins.
        state.flags.no_compile = True
        state.library = _Unfinished(state.targetctx.codegen(), function.__name__)
        result = super().compile_extra(function)
        result.target_context.insert_user_function(handle, result.fndesc, [result.library])
        return result._replace(entry_point=handle)


def jit(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = njit(function, error_model="numpy", pipeline_class=_ForCallers, **options)
    typed = dispatcher.get_call_template
    # It would be compiled again for every constant that it is called with.
    dispatcher.get_call_template = lambda args, kws: typed(tuple(map(types.unliteral, args)), kws)
    return dispatcher
