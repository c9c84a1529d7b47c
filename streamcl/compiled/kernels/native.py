"""What numba lacks: a state behind one address, pointers that add, and vectors of 16 lanes."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from streamcl.compiled.layout import ARRAYS, FLOATS, INTEGERS, PLACES, TENSOR_LISTS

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
    pass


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
_STATE = _State("streamcl.State")
_FIELDS = {
    **dict.fromkeys(INTEGERS, types.int64),
    **dict.fromkeys(FLOATS, types.float64),
    **{name: _Pointer(getattr(types, dtype)) for name, dtype in ARRAYS.items()},
    **dict.fromkeys(TENSOR_LISTS, _Pointer(_Pointer(types.float32))),
}


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _State

    def generic_resolve(self, _: Any, name: str) -> Any:
        return _FIELDS.get(name)


def _field(context: Any, builder: Any, state: Any, name: str) -> Any:
    word = builder.gep(state, [_WORD(PLACES[name])])
    return builder.bitcast(word, context.get_value_type(_FIELDS[name]).as_pointer())


@lower_getattr_generic(_State)
def _get(context: Any, builder: Any, _: Any, state: Any, name: str) -> Any:
    return builder.load(_field(context, builder, state, name))


@lower_setattr_generic(_State)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    value = context.cast(builder, args[1], signature.args[1], _FIELDS[name])
    builder.store(value, _field(context, builder, args[0], name))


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
root, magnitude, with_sign, at_most = map(_compiled_only, ("sqrt", "abs", "copysign", "min"))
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
_primitive(at_most, _first_lanes, *_EITHER)(
    lambda builder, _, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a)
)
_primitive(operator.add, lambda pointer, _: pointer, _Pointer, types.Integer)(
    lambda builder, _, pointer, offset: builder.gep(pointer, [offset])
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


def _foreign(returns: Any) -> Any:
    """Calls a C function by its address, with a tuple of arguments."""

    @intrinsic
    def call(_: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, __: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[1])
            kind = ir.FunctionType(
                context.get_value_type(returns), [value.type for value in values]
            )
            return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

        return returns(address, arguments), emit

    return call


integer_from, float_from = _foreign(types.int64), _foreign(types.float64)
