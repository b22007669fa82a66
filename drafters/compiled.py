"""How the model-free drafters are compiled. Compiled code allocates nothing, so it does without reference counts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from reprise_kernels.compiling import cached, linked

PAIRS = 16
_FOLDERS = (Path(__file__).parent, Path(__file__).parent / "suffix")
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# numba compiles a function anew for each type of its arguments, and each literal is a type. Integers that pass
# through this share one compilation.
as_intp = cast(Callable[[Any], int], np.intp)


def entry(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep it on disk."""
    return cached(njit(**_OPTIONS)(function), _FOLDERS)


def long_entry(function: Callable[..., Any]) -> Any:
    """As `entry`, for a function that runs long enough to leave the GIL to other threads."""
    return cached(njit(nogil=True, **_OPTIONS)(function), _FOLDERS)


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return linked(function, forceinline=True, _nrt=False)


@intrinsic
def ints_at(_: Any, address: Any, rows: Any, columns: Any) -> Any:
    """The int32 matrix at an address. Its owner must keep it alive."""
    matrix = types.Array(types.int32, 2, "C")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array, four = context.make_array(matrix)(context, builder), context.get_constant(types.intp, 4)
        data, strides = builder.inttoptr(arguments[0], array.data.type), [builder.mul(arguments[2], four), four]
        context.populate_array(
            array, data=data, shape=list(arguments[1:]), strides=strides, itemsize=four, meminfo=None
        )
        return array._getvalue()

    return matrix(types.int64, types.intp, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, byte: Any) -> Any:
    """Start loading the cache line at a byte of an array."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        data = builder.bitcast(context.make_array(array)(context, builder, arguments[0]).data, pointer)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        )
        builder.call(hint, [builder.gep(data, [arguments[1]]), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


@intrinsic
def first_of_pairs(_: Any, pairs: Any, start: Any, value: Any) -> Any:
    """Among PAIRS rows of an [n, 2] int32 array from `start`, how many come before one that begins with `value`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lanes = 2 * PAIRS
        vector, mask = ir.VectorType(ir.IntType(32), lanes), ir.IntType(lanes)
        data = context.make_array(pairs)(context, builder, arguments[0]).data
        address = builder.gep(data, [builder.add(arguments[1], arguments[1])])
        loaded = builder.load(builder.bitcast(address, vector.as_pointer()), align=4)
        wanted = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        equal = builder.icmp_signed("==", loaded, builder.shuffle_vector(wanted, wanted, vector([0] * lanes)))
        even_lanes = mask(int("01" * PAIRS, 2))
        firsts = builder.and_(builder.bitcast(equal, mask), even_lanes)
        return builder.zext(builder.lshr(builder.cttz(firsts, ir.IntType(1)(0)), mask(1)), ir.IntType(64))

    return types.int64(pairs, types.int64, types.int32), generate
