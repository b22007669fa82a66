"""Vectors of 16 lanes and raw pointers, for numba.

LLVM splits a vector to fit the processor. Each operation is IEEE's, lane by lane, and none is fused or
reordered, so the processor cannot change a bit. Scalars in vector arithmetic are converted and repeated.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
CACHE_LINE = 64  # bytes

Vec = Any
F32 = Annotated[Any, types.CPointer(types.float32)]
I8 = Annotated[Any, types.CPointer(types.int8)]
I32 = Annotated[Any, types.CPointer(types.int32)]
I64 = Annotated[Any, types.CPointer(types.int64)]
U16 = Annotated[Any, types.CPointer(types.uint16)]


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


FLOATS, WORDS, FLAGS = Vector(types.float32), Vector(types.uint32), Vector(types.boolean)


def host_features() -> str:
    """Of the processor that numba compiles for, as LLVM names them."""
    return str(cpu_target.target_context.codegen().magic_tuple()[2])


def has_avx512(features: str) -> bool:
    return "+avx512bw" in features


def wide(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, wide(manager.lookup(kind.element).get_value_type()))


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, wide(ir.IntType(32), len(order))(order))


def repeat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(wide(scalar.type)(ir.Undefined), scalar, ir.IntType(32)(0))
    return shuffle(builder, one, one, [0] * LANES)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", a.type, a, b, c)


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def prefetch_line(builder: Any, pointer: Any, level: int = 2) -> None:
    """Ask for a line in this level of the cache. The address need not be valid."""
    byte, word = builder.bitcast(pointer, ir.IntType(8).as_pointer()), ir.IntType(32)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, word(0), word(4 - level), word(1))


def _as_vectors(context: Any, builder: Any, kind: Vector, kinds: Any, values: Any) -> list[Any]:
    return [
        value if isinstance(given, Vector) else repeat(builder, context.cast(builder, value, given, kind.element))
        for given, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, on_floats: str, on_words: str, *, compares: bool = False) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            kind = a if isinstance(a, Vector) else b
            return None if not isinstance(kind, Vector) else FLAGS if compares else kind

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = next(given for given in signature.args if isinstance(given, Vector))
        a, b = _as_vectors(context, builder, kind, signature.args, values)
        if compares:
            return builder.fcmp_ordered(on_floats, a, b) if kind == FLOATS else builder.icmp_signed(on_words, a, b)
        return getattr(builder, on_floats if kind == FLOATS else on_words)(a, b)

    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pair)(lower)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "")
_define(operator.and_, "", "and_")
_define(operator.or_, "", "or_")
_define(operator.xor, "", "xor")
_define(operator.lshift, "", "shl")
_define(operator.rshift, "", "lshr")
_define(operator.lt, "<", "<", compares=True)
_define(operator.gt, ">", ">", compares=True)
_define(operator.ge, ">=", ">=", compares=True)
_define(operator.eq, "==", "==", compares=True)


def _lanewise(result: Any, operands: Vector, emit: Callable[..., Any], *kinds: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, operands, signature.args, values))

    return result(*kinds), lower


@intrinsic
def floats(typing: Any, value: Any) -> Any:
    """A number in every lane."""
    return _lanewise(FLOATS, FLOATS, lambda builder, x: x, value)


@intrinsic
def words(typing: Any, value: Any) -> Any:
    """An integer's low 32 bits in every lane. Words compare as signed."""
    return _lanewise(WORDS, WORDS, lambda builder, x: x, value)


@intrinsic
def lanes(typing: Any) -> Any:
    """The words 0 to 15."""
    return _lanewise(WORDS, WORDS, lambda builder: wide(ir.IntType(32))(list(range(LANES))))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(FLOATS, FLOATS, fused, a, b, c)


@intrinsic
def where(typing: Any, flags: Any, a: Any, b: Any) -> Any:
    return _lanewise(FLOATS, FLOATS, lambda builder, *values: builder.select(*values), flags, a, b)


@intrinsic
def any_of(typing: Any, flags: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return builder.icmp_unsigned("!=", builder.bitcast(x, ir.IntType(LANES)), ir.IntType(LANES)(0))

    return _lanewise(types.boolean, FLAGS, emit, flags)


@intrinsic
def bits_of(typing: Any, x: Any) -> Any:
    return _lanewise(WORDS, FLOATS, lambda builder, x: builder.bitcast(x, wide(ir.IntType(32))), x)


@intrinsic
def from_bits(typing: Any, x: Any) -> Any:
    return _lanewise(FLOATS, WORDS, lambda builder, x: builder.bitcast(x, wide(ir.FloatType())), x)


@intrinsic
def to_floats(typing: Any, x: Any) -> Any:
    """Unsigned words, rounded to nearest."""
    return _lanewise(FLOATS, WORDS, lambda builder, x: builder.uitofp(x, wide(ir.FloatType())), x)


@intrinsic
def high_product(typing: Any, a: Any, b: Any) -> Any:
    """The upper word of each unsigned product."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        long = wide(ir.IntType(64))
        product = builder.mul(builder.zext(a, long), builder.zext(b, long))
        return builder.trunc(builder.lshr(product, long([32] * LANES)), a.type)

    return _lanewise(WORDS, WORDS, emit, a, b)


def _fold(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine lane i with lane i + 8, then with i + 4, i + 2 and i + 1."""
    while (half := x.type.count // 2) >= 1:
        x = combine(shuffle(builder, x, x, list(range(half))), shuffle(builder, x, x, list(range(half, 2 * half))))
    return builder.extract_element(x, ir.IntType(32)(0))


@intrinsic
def total(typing: Any, x: Any) -> Any:
    return _lanewise(types.float32, FLOATS, lambda builder, x: _fold(builder, x, builder.fadd), x)


@intrinsic
def greatest(typing: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return _fold(builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return _lanewise(types.float32, FLOATS, emit, x)


@intrinsic
def larger_size(typing: Any, x: Any, size: Any) -> Any:
    """The larger of |x| and a size. Sizes are compared by their bits, so NaN is the largest."""

    def emit(builder: Any, x: Any, size: Any) -> Any:
        kind = wide(ir.IntType(32))
        own = builder.and_(builder.bitcast(x, kind), kind([0x7FFFFFFF] * LANES))
        larger = call(builder, f"llvm.smax.v{LANES}i32", kind, own, builder.bitcast(size, kind))
        return builder.bitcast(larger, x.type)

    return _lanewise(FLOATS, FLOATS, emit, x, size)


@intrinsic
def largest_size(typing: Any, sizes: Any) -> Any:
    """Of the lanes, compared as in `larger_size`."""

    def emit(builder: Any, sizes: Any) -> Any:
        bits = builder.bitcast(sizes, wide(ir.IntType(32)))
        largest = call(builder, f"llvm.vector.reduce.smax.v{LANES}i32", ir.IntType(32), bits)
        return builder.bitcast(largest, ir.FloatType())

    return _lanewise(types.float32, FLOATS, emit, sizes)


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Any:
    """The pointer, moved on by so many elements."""
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(values[0], [values[1]])


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(values[0], ir.IntType(64))


@intrinsic
def retyped(typing: Any, pointer: Any, element: Any) -> Any:
    """A pointer to the same address, for elements of another type."""
    kind = types.CPointer(element.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(pointer, element), lower


@intrinsic
def data_of(typing: Any, array: Any) -> Any:
    """A pointer to an array's first element."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), lower


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        prefetch_line(builder, builder.gep(values[0], [values[1]]))

    return types.void(pointer, types.int64), lower


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return read(builder, builder.gep(values[0], [values[1]]), wide(ir.FloatType()))

    return FLOATS(pointer, types.int64), lower


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, x: Any) -> Any:
    """The fence keeps LLVM from making a `where` into a masked store, which takes AMD's processors dozens of steps."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        fenced = call(builder, f"llvm.arithmetic.fence.v{LANES}f32", values[2].type, values[2])
        write(builder, builder.gep(values[0], [values[1]]), fenced)

    return types.void(pointer, types.int64, x), lower


@intrinsic
def store_low_halves(typing: Any, pointer: Any, offset: Any, x: Any) -> Any:
    """The low 16 bits of each word."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write(builder, builder.gep(values[0], [values[1]]), builder.trunc(values[2], wide(ir.IntType(16))))

    return types.void(pointer, types.int64, x), lower
