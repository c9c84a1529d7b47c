"""What numba lacks: a state behind one address, pointers, and vectors of 16 lanes.

Every private interface of numba is in this module. Where it fails, the general engine works.
"""

import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from streamcl.compiled.layout import FIELDS, TENSORS, Layout, layout_of
from streamcl.core.jit import Translator, announce, mending

LANES = 16
_WORD, _INDEX = ir.IntType(64), ir.IntType(32)
#: The state, a pointer, and 16 numbers. They exist only in compiled code.
State: TypeAlias = Any
Pointer: TypeAlias = Any
Lanes: TypeAlias = Any


class _Pointer(types.CPointer):
    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"streamcl.{dtype}*"


class _State(types.Type):
    def __init__(self, name: str, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"streamcl.{name}")

    def field(self, name: str) -> Any:
        _, kind = self.layout[name]
        if kind == TENSORS:
            return _Pointer(_Pointer(types.float32))
        if isinstance(kind, str):
            return _Pointer(getattr(types, kind))
        numbers = {int: types.int64, float: types.float64}
        return numbers.get(kind) or _State(kind.__name__, layout_of(kind))


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"streamcl.{dtype}x{LANES}")


register_model(_Pointer)(models.PointerModel)
register_model(_State)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _WORD.as_pointer())
)
register_model(_Lanes)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES)
    )
)
_STATE = _State("State", FIELDS)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _State

    def generic_resolve(self, state: _State, name: str) -> Any:
        return state.field(name) if name in state.layout else None


@lower_getattr_generic(_State)
def _get(context: Any, builder: Any, kind: _State, state: Any, name: str) -> Any:
    word, field = builder.gep(state, [_WORD(kind.layout[name][0])]), kind.field(name)
    if isinstance(field, _State):
        return word
    return builder.load(builder.bitcast(word, context.get_value_type(field).as_pointer()))


@lower_setattr_generic(_State)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    """Only whole numbers are ever set."""
    kind, given = signature.args
    word = builder.gep(args[0], [_WORD(kind.layout[name][0])])
    builder.store(context.cast(builder, args[1], given, types.int64), word)


def _primitive(function: Any, result: Callable[..., Any], *kinds: Any) -> Callable[..., Any]:
    """Make `function` an instruction, which the decorated one emits from a builder and values."""

    def typer(*given: Any) -> Any:
        fits = len(given) == len(kinds) and all(map(isinstance, given, kinds))
        return result(*given) if fits else None

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        by_count = lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)
        type_callable(function)(lambda _: by_count[len(kinds) - 1])

        @lower_builtin(function, *kinds)
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            wanted = signature.return_type
            if (
                isinstance(wanted, _Lanes) and function is not load_first
            ):  # A plain number goes to every lane.
                args = [
                    _spread(context, builder, value, kind, wanted)
                    for value, kind in zip(args, signature.args, strict=True)
                ]
            return emit(builder, context.get_value_type(wanted), *args)

        return emit

    return define


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: _Lanes) -> Any:
    if not isinstance(kind, types.Number):
        return value
    empty = context.get_value_type(lanes)(ir.Undefined)
    one = builder.insert_element(empty, context.cast(builder, value, kind, lanes.dtype), _INDEX(0))
    return builder.shuffle_vector(one, empty, ir.VectorType(_INDEX, LANES)([0] * LANES))


def _suffix(kind: Any) -> str:
    return f"v{LANES}f{32 if kind.element == ir.FloatType() else 64}"


def _called(name: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Any, *args: Any) -> Any:
        signature = ir.FunctionType(kind, [kind] * len(args))
        found = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.{_suffix(kind)}"
        )
        return builder.call(found, args)

    return emit


def _instruction(name: str) -> Callable[..., Any]:
    return lambda builder, _, *args: getattr(builder, name)(*args)


def _compiled_only(doc: str) -> Any:
    def function(*_: Any) -> Any:
        raise TypeError("only compiled code can call this")

    function.__doc__ = doc
    return function


load = _compiled_only("The 16 numbers at a pointer.")
store = _compiled_only("Write 16 numbers at a pointer.")
load_first = _compiled_only("At most this many numbers at a pointer, and then zeros.")
store_first = _compiled_only("Write at most this many lanes at a pointer.")
within = _compiled_only(
    "Each lane whose magnitude is above the one and at most the other, or else 0."
)
filled = _compiled_only("16 lanes of a pointer's type, all with one number.")
lane_sum = _compiled_only("In a fixed order.")
multiply_add = _compiled_only("The first two's product, plus the third.")
root, magnitude, with_sign = map(_compiled_only, ("sqrt", "abs", "copysign"))
_EITHER = _Lanes, types.Number


def _first_lanes(*given: Any) -> Any:
    return next(kind for kind in given if isinstance(kind, _Lanes))


for _name in ("add", "sub", "mul", "truediv"):
    for _kinds in ((_Lanes, _Lanes), _EITHER, _EITHER[::-1]):
        for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
            _primitive(_function, _first_lanes, *_kinds)(_instruction(f"f{_name[-3:]}"))
for _kind in _EITHER:
    _primitive(multiply_add, _first_lanes, _kind, _Lanes, _Lanes)(_called("fmuladd"))
_primitive(root, _first_lanes, _Lanes)(_called("sqrt"))
_primitive(magnitude, _first_lanes, _Lanes)(_called("fabs"))
_primitive(with_sign, _first_lanes, _Lanes, _Lanes)(_called("copysign"))
_primitive(min, _first_lanes, *_EITHER)(
    lambda builder, _, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a)
)
_primitive(operator.add, lambda pointer, _: pointer, _Pointer, types.Integer)(
    lambda builder, _, pointer, offset: builder.gep(pointer, [offset])
)
_primitive(operator.getitem, lambda pointer, _: pointer, _Pointer, types.SliceType)(
    lambda builder, _, pointer, span: builder.gep(pointer, [builder.extract_value(span, 0)])
)
_primitive(filled, lambda pointer, _: _Lanes(pointer.dtype), _Pointer, types.Number)(
    lambda _, __, ___, lanes: lanes
)
_primitive(load, lambda pointer: _Lanes(pointer.dtype), _Pointer)(
    lambda builder, kind, pointer: builder.load(
        builder.bitcast(pointer, kind.as_pointer()), align=4
    )
)


@_primitive(store, lambda *_: types.int64, _Pointer, _Lanes)
def _store(builder: Any, _: Any, pointer: Any, lanes: Any) -> Any:
    builder.store(lanes, builder.bitcast(pointer, lanes.type.as_pointer()), align=4)
    return _WORD(0)


def _masked(builder: Any, name: str, returns: Any, kind: Any, args: list[Any], count: Any) -> Any:
    """The mask goes after the pointer, which is the last of `args`, and its alignment."""
    words = ir.VectorType(_WORD, LANES)
    counts = builder.insert_element(words(ir.Undefined), count, _INDEX(0))
    counts = builder.shuffle_vector(counts, counts, ir.VectorType(_INDEX, LANES)([0] * LANES))
    args[-1] = builder.bitcast(args[-1], kind.as_pointer())
    args += [_INDEX(4), builder.icmp_signed("<", words(list(range(LANES))), counts)]
    args += [kind(None)] * (name == "load")
    signature = ir.FunctionType(returns, [value.type for value in args])
    name = f"llvm.masked.{name}.{_suffix(kind)}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@_primitive(load_first, lambda pointer, _: _Lanes(pointer.dtype), _Pointer, types.Integer)
def _load_first(builder: Any, kind: Any, pointer: Any, count: Any) -> Any:
    return _masked(builder, "load", kind, kind, [pointer], count)


@_primitive(store_first, lambda *_: types.int64, _Pointer, _Lanes, types.Integer)
def _store_first(builder: Any, _: Any, pointer: Any, lanes: Any, count: Any) -> Any:
    _masked(builder, "store", ir.VoidType(), lanes.type, [lanes, pointer], count)
    return _WORD(0)


@_primitive(within, _first_lanes, _Lanes, types.Number, types.Number)
def _within(builder: Any, kind: Any, lanes: Any, low: Any, high: Any) -> Any:
    size = _called("fabs")(builder, kind, lanes)
    fits = builder.and_(
        builder.fcmp_ordered(">", size, low), builder.fcmp_ordered("<=", size, high)
    )
    return builder.select(fits, lanes, kind(None))


@_primitive(lane_sum, lambda lanes: lanes.dtype, _Lanes)
def _lane_sum(builder: Any, _: Any, lanes: Any) -> Any:
    for half in (8, 4, 2, 1):
        order = ir.VectorType(_INDEX, LANES)([(lane + half) % LANES for lane in range(LANES)])
        lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, order))
    return builder.extract_element(lanes, _INDEX(0))


@intrinsic
def state_at(_: Any, address: Any) -> Any:
    return _STATE(address), lambda _, builder, __, args: builder.inttoptr(
        args[0], _WORD.as_pointer()
    )


@intrinsic
def viewed(_: Any, source: Any, like: Any) -> Any:
    """An address or a pointer, as a pointer to numbers such as `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.bitcast if isinstance(source, _Pointer) else builder.inttoptr
        return cast(args[0], context.get_value_type(signature.return_type))

    return _Pointer(like.dtype)(source, like), emit


@intrinsic
def drawn(_: Any, function: Any, generator: Any, like: Any) -> Any:
    """Calls one of a bit generator's C functions, by the addresses that its `ctypes` gives."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(context.get_value_type(like.dtype), [_WORD])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1]])

    return like.dtype(function, generator, like), emit


class _Unfinished(JITCodeLibrary):
    """numba would optimise and emit each function with all that it calls, in twice the time."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ForCallers(Compiler):
    def compile_extra(self, function: Any) -> Any:
        announce()  # Only a miss of the cache comes here.
        state, handle = self.state, [0].copy  # A dispatcher tells its overloads by builtins.
        state.flags.no_compile = True
        state.library = _Unfinished(state.targetctx.codegen(), function.__name__)
        result = super().compile_extra(function)
        result.target_context.insert_user_function(handle, result.fndesc, [result.library])
        return result._replace(entry_point=handle)


def _for_callers(function: Callable[..., Any]) -> Any:
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = njit(function, error_model="numpy", pipeline_class=_ForCallers, **options)
    typed = dispatcher.get_call_template
    # It would be compiled again for every constant that it is called with.
    dispatcher.get_call_template = lambda args, kws: typed(tuple(map(types.unliteral, args)), kws)
    return dispatcher


def fused(run: Callable[..., int], substitutes: Mapping[Any, Any]) -> Callable[..., int]:
    """A function of five whole numbers, compiled as one with all that it calls."""
    parts = [layout_of(kind) for _, kind in FIELDS.values() if hasattr(kind, "_fields")]
    salt = Path(__file__).read_bytes() + repr((FIELDS, parts)).encode()
    entry = Translator(_for_callers, substitutes, salt).entry(run)
    return mending(entry, entry.compile, "int64(int64, int64, int64, int64, int64)")
