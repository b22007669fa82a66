"""The register tile of products with quantised weights: a few rows times panels of 16 columns, group by group.

The registers hold one group's sums. At the group's end each is folded into its output in memory, as
`fma(sum, row's scale * column's scale, output)`. Sums of integers are exact, so any instruction may make them.
With fp8 the rows are float32, have no scale, and a sum is one chain of fused multiply-adds over ascending k.

A piece is 16 values of k. The rows come in strips, a piece for each row in turn, and a panel's pieces are dealt out
to the planes. A piece of weights is a series of lines, each with all 16 columns:

- int8: 32 bytes, a pair of k for each column.
- int4 and fp4: 32 bytes hold two such lines, the first in the low halves.
- fp8: 16 bytes, one k for each column.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from reprise_kernels.cpu.halves import widen_float16
from reprise_kernels.cpu.multiply_add import multiply_add_for
from reprise_kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    fused,
    has_avx512,
    host_features,
    prefetch_line,
    read,
    repeat,
    shuffle,
    wide,
    write,
)
from reprise_kernels.cpu.tile import PLANES, keep_loads_here, shape_for

PIECE = LANES
FLOAT32, FLOAT16, BFLOAT16 = range(3)  # the types of scales

_BYTE, _SHORT, _WORD, _LONG = map(ir.IntType, (8, 16, 32, 64))
_FLOATS, _WORDS, _PAIRS = wide(ir.FloatType()), wide(_WORD), wide(_SHORT, 2 * LANES)
_SCALES_AHEAD = 12 * CACHE_LINE
_CHAINS = 8  # independent sums that keep the multipliers busy


class Format(IntEnum):
    """Each has a kernel of its own."""

    INT8 = 0
    INT8_ZEROS = 1
    INT4 = 2
    INT4_ZEROS = 3
    FP4 = 4
    FP8 = 5


PIECE_BYTES = (256, 256, 128, 128, 128, 256)  # by format


class TileArguments(NamedTuple):
    rows: Any
    out: Any
    out_stride: Any
    strips: Any
    x_scales: Any  # [groups, rows]
    groups: Any
    pieces: Any  # in a group
    codes: Any  # [pieces / PLANES, panels, bytes] in the first plane
    plane: Any
    scales: Any  # [groups, panels, 16]
    scale_type: Any
    zeros: Any  # likewise
    row_scales: Any  # may be null
    ahead: Any  # the codes to prefetch
    pace: Any  # bytes of those for each piece. 0 is for a tile that is alone: it prefetches just ahead of its reads.


def _shorts(value: int) -> Any:
    return _PAIRS([value] * 2 * LANES)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def _fp4_integers(builder: Any, code: Any) -> Any:
    """From a sign and three bits, given as a signed number. Those bits mean 0, 1, 2, 3, 4, 6, 8 and 12."""
    index, sign = builder.and_(code, _shorts(7)), builder.ashr(code, _shorts(15))
    steep = builder.sub(builder.shl(index, _shorts(1)), _shorts(4))
    steeper = builder.sub(builder.shl(index, _shorts(2)), _shorts(16))
    return builder.sub(builder.xor(_larger(builder, _larger(builder, index, steep), steeper), sign), sign)


class _Tile:
    """Emits the code for a tile of one height."""

    def __init__(self, builder: Any, features: str, form: Format, height: int, arguments: TileArguments) -> None:
        self.builder, self.form, self.height, self.given = builder, form, height, arguments
        self.near = (32 if has_avx512(features) else 8) * CACHE_LINE  # how far a lone tile prefetches in each plane
        self.multiply_add = multiply_add_for(features)
        self.panels = range(shape_for(features).panels)
        self.cells = [(row, panel) for row in range(height) for panel in self.panels]
        self.zero = (_FLOATS if form == Format.FP8 else _WORDS)(None)
        # Integers may be summed in any order, so a short tile hides the multiplier's latency with several sums.
        ways = min(max(_CHAINS // len(self.cells), 1), 4) if has_avx512(features) and form != Format.FP8 else 1
        self.sums = {cell: [cgutils.alloca_once(builder, self.zero.type) for _ in range(ways)] for cell in self.cells}

    def moved(self, pointer: Any, count: Any, unit: Any = 1) -> Any:
        count, unit = (_LONG(value) if isinstance(value, int) else value for value in (count, unit))
        return self.builder.gep(pointer, [self.builder.mul(count, unit)])

    def output(self, row: int, panel: int) -> Any:
        return self.moved(self.moved(self.given.out, row, self.given.out_stride), panel, LANES)

    def emit(self) -> None:
        builder, given = self.builder, self.given
        for cell in self.cells:
            write(builder, self.output(*cell), _FLOATS(None))
        with cgutils.for_range(builder, given.groups) as group:
            first = builder.mul(group.index, _LONG(len(self.panels)))
            indices = [builder.add(first, _LONG(panel)) for panel in self.panels]  # of lines of scales and zeros
            zeros = [self.read_zeros(index) for index in indices]
            for ways in self.sums.values():
                for held in ways:
                    builder.store(self.zero, held)
            with cgutils.for_range(builder, given.pieces) as piece:
                self.add_piece(builder.add(builder.mul(group.index, given.pieces), piece.index), zeros)
            self.fold(group.index, [self.read_scales(panel, index) for panel, index in enumerate(indices)])

    def read_zeros(self, index: Any) -> Any:
        if self.form not in (Format.INT8_ZEROS, Format.INT4_ZEROS):
            return None
        zeros = read(self.builder, self.moved(self.given.zeros, index, LANES), wide(_BYTE))
        return self.builder.sext(shuffle(self.builder, zeros, zeros, [lane // 2 for lane in range(2 * LANES)]), _PAIRS)

    def read_scales(self, panel: int, index: Any) -> Any:
        builder, given = self.builder, self.given
        scales = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed("==", given.scale_type, _LONG(FLOAT32))) as (long, short):
            with long:
                address = self.moved(given.scales, index, 4 * LANES)
                prefetch_line(builder, self.moved(address, _SCALES_AHEAD), level=1)
                builder.store(read(builder, address, _FLOATS), scales)
            with short:
                address = self.moved(given.scales, index, 2 * LANES)
                prefetch_line(builder, self.moved(address, _SCALES_AHEAD), level=1)
                bits = read(builder, address, wide(_SHORT))
                as_bfloat16 = builder.bitcast(builder.shl(builder.zext(bits, _WORDS), _WORDS([16] * LANES)), _FLOATS)
                is_bfloat16 = builder.icmp_signed("==", given.scale_type, _LONG(BFLOAT16))
                builder.store(builder.select(is_bfloat16, as_bfloat16, widen_float16(builder, bits)), scales)
        with builder.if_then(cgutils.is_not_null(builder, given.row_scales)):
            row_scales = read(builder, self.moved(given.row_scales, panel, LANES), _FLOATS)
            builder.store(builder.fmul(builder.load(scales), row_scales), scales)
        return builder.load(scales)

    def read_line(self, piece: Any, k: int, zeros: Any) -> Any:
        builder = self.builder
        if self.form == Format.FP8:  # with its sign and its other bits moved so, it is a float16 of 1/256 its value
            codes = builder.sext(read(builder, self.moved(piece, k, LANES), wide(_BYTE)), wide(_SHORT))
            bits = builder.and_(builder.shl(codes, wide(_SHORT)([7] * LANES)), wide(_SHORT)([0xBFFF] * LANES))
            return widen_float16(builder, bits)
        four_bits = PIECE_BYTES[self.form] < PIECE * LANES
        address = self.moved(piece, k // (4 if four_bits else 2), 2 * LANES)
        line = builder.sext(read(builder, address, wide(_BYTE, 2 * LANES)), _PAIRS)
        if four_bits:
            line = builder.ashr(builder.shl(line, _shorts(8 if k % 4 >= 2 else 12)), _shorts(12))
        if self.form == Format.FP4:
            line = _fp4_integers(builder, line)
        return self.multiply_add.weights(builder, line if zeros is None else builder.sub(line, zeros), k)

    def add_piece(self, index: Any, zeros: list[Any]) -> None:
        builder, given, size = self.builder, self.given, PIECE_BYTES[self.form]
        plane, place = builder.urem(index, _LONG(PLANES)), builder.udiv(index, _LONG(PLANES))
        first = self.moved(self.moved(given.codes, plane, given.plane), place, len(self.panels) * size)
        pieces = [self.moved(first, panel, size) for panel in self.panels]
        self.prefetch(pieces, self.moved(self.moved(given.ahead, plane, given.plane), place, given.pace))

        floats = self.form == Format.FP8
        strip = builder.bitcast(given.strips, (ir.FloatType() if floats else _SHORT).as_pointer())
        strip = self.moved(strip, index, self.height * PIECE)
        for turn, k in enumerate(range(0, PIECE, 1 if floats else self.multiply_add.k_at_once)):
            lines = [self.read_line(pieces[panel], k, zeros[panel]) for panel in self.panels]
            for row in range(self.height):
                x = self.moved(strip, row * PIECE + k)
                factor = repeat(builder, builder.load(x)) if floats else self.multiply_add.factor(builder, x)
                for panel, line in enumerate(lines):
                    ways = self.sums[row, panel]
                    held = ways[turn % len(ways)]
                    if floats:
                        builder.store(fused(builder, factor, line, builder.load(held)), held)
                    else:
                        builder.store(self.multiply_add.add(builder, builder.load(held), line, factor), held)
                keep_loads_here(builder)

    def prefetch(self, pieces: list[Any], ahead: Any) -> None:
        builder, size = self.builder, PIECE_BYTES[self.form]
        with builder.if_else(builder.icmp_signed("==", self.given.pace, _LONG(0))) as (alone, together):
            with alone:
                for piece in pieces:
                    for offset in range(0, size, CACHE_LINE):
                        prefetch_line(builder, self.moved(piece, self.near + offset), level=1)
            with together:  # there are at least two tiles, so half is enough
                for offset in range(0, len(pieces) * size // 2, CACHE_LINE):
                    prefetch_line(builder, self.moved(ahead, offset), level=2)

    def fold(self, group: Any, scales: list[Any]) -> None:
        builder, x_scales = self.builder, self.moved(self.given.x_scales, group, self.height)
        for row, panel in self.cells:
            total, *others = (builder.load(held) for held in self.sums[row, panel])
            for other in others:
                total = builder.add(total, other)
            if self.form == Format.FP8:
                total, scale = builder.fmul(total, _FLOATS([256.0] * LANES)), scales[panel]
            else:
                x_scale = repeat(builder, builder.load(self.moved(x_scales, row)))
                total, scale = builder.sitofp(total, _FLOATS), builder.fmul(x_scale, scales[panel])
            output = self.output(row, panel)
            write(builder, output, fused(builder, total, scale, read(builder, output, _FLOATS)))


def emit_tiles(builder: Any, features: str, form: Format, arguments: TileArguments) -> None:
    """The code of every height, for a processor with these features."""
    done = builder.append_basic_block()
    switch = builder.switch(arguments.rows, done)
    for height in range(1, shape_for(features).height + 1):
        case = builder.append_basic_block()
        switch.add_case(height, case)
        builder.position_at_end(case)
        _Tile(builder, features, form, height, arguments).emit()
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic(prefer_literal=True)
def multiply_groups(typing: Any, form: Any, arguments: Any) -> tuple[Any, Callable[..., None]]:
    """Compute one tile. `form` is a constant, the value of a `Format`, and the arguments are a `TileArguments`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = TileArguments._make(cgutils.unpack_tuple(builder, values[1]))
        emit_tiles(builder, host_features(), Format(form.literal_value), given)

    return types.void(form, arguments), lower
