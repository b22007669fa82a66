"""Conversion between float32 and the two 16-bit formats, 16 lanes at a time."""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from reprise_kernels.cpu.simd import FLOATS, LANES, has_avx512, host_features, read, shuffle, wide, write

_FLOATS, _WORDS, _SHORTS, _HALVES = map(wide, (ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.HalfType()))
LARGEST_HALF = 65504.0


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _floats(value: float) -> Any:
    return _FLOATS([value] * LANES)


def _has_halves() -> bool:
    """Without these instructions LLVM calls a library that is not there, so we convert with integers."""
    return "+f16c" in host_features() or platform.machine() in ("aarch64", "arm64")


def _upper_halves(builder: Any, kind: Any) -> Any:
    """A mask that LLVM cannot see into. It turns a constant one into a blend, and makes its zeros again at each use."""
    name = "reprise_upper_halves"
    if name not in builder.module.globals:
        mask = ir.GlobalVariable(builder.module, kind, name)
        mask.initializer, mask.linkage = kind([0xFFFF0000] * kind.count), "linkonce"
    value = builder.load(builder.module.globals[name])
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def read_bfloat16(builder: Any, pointer: Any) -> Any:
    """Word i holds lane i in its low half and lane i + 8 in its high half. The element before must be readable.

    Reading the words again two bytes earlier moves the low halves up, so each half of the line takes one masking
    instruction, which needs no multiplier's port. AVX-512 has one permutation for the whole line.
    """
    half = LANES // 2
    if has_avx512(host_features()):
        order = [index for lane in range(LANES) for index in (LANES, lane % half * 2 + lane // half)]
        return builder.bitcast(shuffle(builder, read(builder, pointer, _SHORTS), _SHORTS(None), order), _FLOATS)
    pairs = wide(ir.IntType(32), half)
    addresses = builder.gep(pointer, [ir.IntType(64)(-1)]), pointer
    low, high = (builder.and_(read(builder, address, pairs), _upper_halves(builder, pairs)) for address in addresses)
    return builder.bitcast(shuffle(builder, low, high, list(range(LANES))), _FLOATS)


def read_float16(builder: Any, pointer: Any) -> Any:
    return widen_float16(builder, read(builder, pointer, _SHORTS))


def widen_float16(builder: Any, shorts: Any) -> Any:
    if _has_halves():
        return builder.fpext(builder.bitcast(shorts, _HALVES), _FLOATS)
    bits = builder.zext(shorts, _WORDS)
    size = builder.and_(bits, _words(0x7FFF))
    normal = builder.add(builder.shl(size, _words(13)), _words(112 << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, _FLOATS), _floats(2.0**-24)), _WORDS)
    value = builder.select(builder.icmp_signed("<", size, _words(0x400)), tiny, normal)
    special = builder.icmp_signed(">", size, _words(0x7BFF))
    value = builder.select(special, builder.or_(normal, _words(0x7F800000)), value)
    sign = builder.shl(builder.and_(bits, _words(0x8000)), _words(16))
    return builder.bitcast(builder.or_(value, sign), _FLOATS)


def _round_with_integers(builder: Any, x: Any) -> Any:
    bits = builder.bitcast(x, _WORDS)
    size = builder.and_(bits, _words(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, _words(13)), _words(1))
    normal = builder.lshr(builder.add(builder.sub(size, _words((112 << 23) - 0xFFF)), odd), _words(13))
    # One unit in the last place of 0.5 is the smallest half, so the addition does the rounding.
    shifted = builder.fadd(builder.bitcast(size, _FLOATS), _floats(0.5))
    tiny = builder.sub(builder.bitcast(shifted, _WORDS), _words(0x3F000000))
    value = builder.select(builder.icmp_signed("<", size, _words(113 << 23)), tiny, normal)
    value = builder.select(builder.icmp_signed(">", size, _words(0x7F800000)), _words(0x7E00), value)
    sign = builder.and_(builder.lshr(bits, _words(16)), _words(0x8000))
    return builder.trunc(builder.or_(value, sign), _SHORTS)


@intrinsic
def store_float16(typing: Any, pointer: Any, offset: Any, x: Any) -> Any:
    """Round to nearest even, saturating. NaN stays NaN."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x = values[2]
        for test, bound in ((">", _floats(LARGEST_HALF)), ("<", _floats(-LARGEST_HALF))):
            x = builder.select(builder.fcmp_ordered(test, x, bound), bound, x)
        halves = builder.fptrunc(x, _HALVES) if _has_halves() else _round_with_integers(builder, x)
        write(builder, builder.gep(values[0], [values[1]]), halves)

    return types.void(pointer, types.int64, x), lower


@intrinsic
def load_float16(typing: Any, pointer: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return read_float16(builder, builder.gep(values[0], [values[1]]))

    return FLOATS(pointer, types.int64), lower


@intrinsic
def load_halves(typing: Any, pointer: Any, offset: Any, bfloat: Any) -> Any:
    """One line of a packed panel, in either format."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line = builder.gep(values[0], [values[1]])
        return builder.select(values[2], read_bfloat16(builder, line), read_float16(builder, line))

    return FLOATS(pointer, types.int64, types.boolean), lower
