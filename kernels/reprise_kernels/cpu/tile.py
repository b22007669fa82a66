"""The register tile under every matrix product: a few float32 rows times 16-bit panels of 16 columns.

Each output is one chain of fused multiply-adds over k, in ascending order. The lanes run across outputs, so
neither the tile's shape nor the processor's vector width can change a bit.

The rows come in strips: 16 values of k for the first row, then the same for the next row. So a tile reads one
stream at constant offsets, which matters most when another hardware thread shares the core.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from reprise_kernels.cpu.halves import read_float16
from reprise_kernels.cpu.simd import LANES, fused, has_avx512, host_features, prefetch_line, read, repeat, wide, write

STREAMS = 4  # regions of memory that a thread reads from at once: one alone gets two thirds of the bandwidth
PLANES = STREAMS  # of a matrix
PLANE_LINES = LANES // PLANES  # values of k from each strip in one plane
_LONG, _SUMS = ir.IntType(64), wide(ir.FloatType())
_CACHE_LINE, _SQUARE = 32, LANES * LANES  # 16-bit elements
PLANE_STRIP = PLANE_LINES * LANES  # elements of a strip's weights in one plane
# How far ahead a lone tile prefetches. Much further, and our prefetches wait for memory instead of the processor's own.
_NEAR = 6 * _CACHE_LINE


class Shape(NamedTuple):
    height: int
    panels: int
    spreads: bool = False  # whether prefetches go between the sums: it helps with AVX2, and spills with NEON


def shape_for(features: str) -> Shape:
    """Three quarters of the registers hold sums: 24 of AVX-512's 32, 12 of AVX2's 16, or 24 of NEON's 32."""
    return Shape(12, 2) if has_avx512(features) else Shape(6, 1, spreads="+avx2" in features)


SHAPE = shape_for(host_features())
HEIGHT, PANELS = SHAPE.height, SHAPE.panels
# Attention has few rows when it decodes. With AVX-512 a row is one register, and so few chains would wait for each
# other. So up to this many rows take two panels at once.
PAIRED_HEIGHT = 6 if PANELS == 2 else 0


def keep_loads_here(builder: Any) -> None:
    """Or LLVM moves later loads up, until the sums no longer fit in the registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


class _Tile:
    """Emits the code for a tile of one shape."""

    def __init__(self, builder: Any, shape: Shape, out: Any, out_stride: Any, to_next_panel: Any = LANES) -> None:
        self.builder, self.shape = builder, shape
        rows = [self.moved(out, out_stride, row) for row in range(shape.height)]
        self.outputs = [self.moved(row, to_next_panel, panel) for row in rows for panel in range(shape.panels)]
        self.sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in self.outputs]

    def moved(self, pointer: Any, count: Any, unit: Any = 1) -> Any:
        count, unit = (_LONG(value) if isinstance(value, int) else value for value in (count, unit))
        return self.builder.gep(pointer, [self.builder.mul(count, unit)])

    def resume(self) -> None:
        for output, held in zip(self.outputs, self.sums, strict=True):
            self.builder.store(read(self.builder, output, _SUMS), held)

    def add(self, x: Any, lines: list[Any]) -> None:
        """One value of k: `x` points to the first row's, and there is a line of weights for each panel."""
        builder, sums = self.builder, iter(self.sums)
        for row in range(self.shape.height):
            factor = repeat(builder, builder.load(self.moved(x, row, LANES)))
            for line, held in zip(lines, sums, strict=False):
                builder.store(fused(builder, factor, line, builder.load(held)), held)
            keep_loads_here(builder)

    def prefetch(self, first: Any, plane: Any, lines: int, level: int) -> None:
        """So many cache lines from `first` on, and from the same offset in the other planes."""
        for which, line in itertools.product(range(PLANES), range(lines)):
            prefetch_line(self.builder, self.moved(self.moved(first, line, _CACHE_LINE), plane, which), level)

    def add_squares(self, strip: Any, squares: list[Any], group: Any, quarter: Any, quarter_step: Any) -> None:
        """A strip times 16 lines of float16 for each panel.

        Unless `quarter` is negative, as much is prefetched from the four pages whose addresses are at `group`:
        the quarter of a square with that number from each. The next panel's is `quarter_step` further on.
        """
        builder = self.builder
        with builder.if_else(builder.icmp_signed(">=", quarter, _LONG(0))) as branches:
            for branch, streams in zip(branches, (STREAMS, 0), strict=True):
                with branch:
                    kind = squares[0].type
                    pages = [builder.inttoptr(builder.load(self.moved(group, i)), kind) for i in range(streams)]
                    addresses = [self.moved(page, quarter, _SQUARE // STREAMS) for page in pages]
                    to_next_panel = builder.mul(quarter_step, _LONG(_SQUARE // STREAMS))
                    for k in range(LANES):
                        if addresses and k % 2 < len(squares):  # spread out, so that the sums go on while they wait
                            line, page = divmod(k // 2, STREAMS)
                            own = self.moved(addresses[page], to_next_panel, k % 2)
                            prefetch_line(builder, self.moved(own, line, _CACHE_LINE))
                        self.add_line(strip, squares, _LONG(k))

    def add_line(self, strip: Any, squares: list[Any], k: Any) -> None:
        self.add(self.moved(strip, k), [read_float16(self.builder, self.moved(one, k, LANES)) for one in squares])

    def finish(self) -> None:
        for output, held in zip(self.outputs, self.sums, strict=True):
            write(self.builder, output, self.builder.load(held))


def _for_each_height(
    builder: Any, largest: Shape, values: Any, emit: Callable[[_Tile], None], to_next_panel: Any = LANES
) -> None:
    rows, out, out_stride = values[:3]
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, largest.height + 1):
        case = builder.append_basic_block()
        switch.add_case(height, case)
        builder.position_at_end(case)
        tile = _Tile(builder, largest._replace(height=height), out, out_stride, to_next_panel)
        emit(tile)
        tile.finish()
        builder.branch(done)
    builder.position_at_end(done)


def panel_product(read_line: Callable[[Any, Any], Any], shape: Shape = SHAPE) -> Any:
    @intrinsic
    def multiply(
        typing: Any,
        rows: Any,
        out: Any,
        out_stride: Any,
        x: Any,
        strips: Any,
        panel: Any,
        plane: Any,
        ahead: Any,
        pace: Any,
    ) -> Any:
        """out = x @ the shape's panels, for `strips` * 16 values of k. The planes are `plane` elements apart.

        For each strip it prefetches `pace` elements further on from `ahead`, in every plane. A `pace` of 0 is for a
        tile that is alone, and so waits for memory: it prefetches just ahead of its own reads.
        """

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            x, strips, panel, plane, ahead, pace = values[3:]
            alone = builder.icmp_signed("==", pace, _LONG(0))

            def add_strips(tile: _Tile, *, spread: bool) -> None:
                panels = [tile.moved(panel, strips, each * PLANE_STRIP) for each in range(shape.panels)]
                with cgutils.for_range(builder, strips) as loop:
                    strip = tile.moved(x, loop.index, tile.shape.height * LANES)
                    starts = [tile.moved(each, loop.index, PLANE_STRIP) for each in panels]
                    if not spread:
                        with builder.if_else(alone) as (near, far):
                            with near:
                                for start in starts:
                                    tile.prefetch(tile.moved(start, _NEAR), plane, PLANE_STRIP // _CACHE_LINE, level=1)
                            with far:
                                tile.prefetch(tile.moved(ahead, loop.index, pace), plane, shape.panels, level=2)
                    for k in range(LANES):
                        which, line = divmod(k, PLANE_LINES)
                        addresses = [tile.moved(tile.moved(start, plane, which), line, LANES) for start in starts]
                        for address in addresses if spread and k % 2 == 0 else ():
                            prefetch_line(builder, tile.moved(address, _NEAR), level=1)
                        tile.add(tile.moved(strip, k), [read_line(builder, address) for address in addresses])

            def emit(tile: _Tile) -> None:
                if tile.shape == shape or not shape.spreads:  # a full tile would spill too
                    add_strips(tile, spread=False)
                    return
                with builder.if_else(alone) as branches:
                    for branch, spread in zip(branches, (True, False), strict=True):
                        with branch:
                            add_strips(tile, spread=spread)

            _for_each_height(builder, shape, values, emit)

        long = types.int64
        return types.void(long, out, long, x, long, panel, long, ahead, long), lower

    return multiply


def _attention_shape(panels: Any) -> Shape:
    return Shape(HEIGHT, 1) if panels.literal_value == 1 else Shape(PAIRED_HEIGHT, 2)


@intrinsic(prefer_literal=True)
def multiply_keys(
    typing: Any,
    panels: Any,
    rows: Any,
    out: Any,
    x: Any,
    x_step: Any,
    strips: Any,
    keys: Any,
    next_keys: Any,
    group: Any,
    quarter: Any,
) -> Any:
    """A strip of scores = x @ a page's keys. It prefetches as `add_squares` does, from `quarter` on.

    `panels` is a constant. With 2, the scores of `next_keys` are the next strip, `x_step` further on.
    """
    shape = _attention_shape(panels)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _, rows, out, x, x_step, strips, *pages, group, quarter = values

        def emit(tile: _Tile) -> None:
            with cgutils.for_range(builder, strips) as loop:
                squares = [tile.moved(keys, loop.index, _SQUARE) for keys in pages[: shape.panels]]
                strip = tile.moved(x, loop.index, x_step)
                tile.add_squares(strip, squares, group, builder.add(quarter, loop.index), strips)

        _for_each_height(builder, shape, [rows, out, _LONG(LANES)], emit, x_step)

    long = types.int64
    return types.void(panels, long, out, x, long, long, keys, keys, group, long), lower


@intrinsic(prefer_literal=True)
def add_paged(
    typing: Any,
    panels: Any,
    rows: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_step: Any,
    pages: Any,
    blocks: Any,
    block_stride: Any,
    first: Any,
    stop: Any,
    next_pages: Any,
    quarter: Any,
) -> Any:
    """Continue the chains in out[rows, 16 * panels] for k in [first, stop), with line k in `blocks[k // 16]`.

    `panels` is a constant, 1 or 2. Each four blocks prefetch from their four entries of `next_pages`, as `add_squares`
    does, from `quarter` on.
    """
    shape = _attention_shape(panels)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x, x_step, pages, blocks, block_stride, first, stop, next_pages, quarter = values[4:]
        size = _LONG(LANES)

        def emit(tile: _Tile) -> None:
            tile.resume()
            after = builder.udiv(builder.add(stop, _LONG(LANES - 1)), size)
            with cgutils.for_range_slice(builder, builder.udiv(first, size), after, _LONG(1)) as (index, _):
                block = builder.sext(builder.load(tile.moved(blocks, index)), _LONG)
                strip, page = tile.moved(x, index, x_step), tile.moved(pages, block, block_stride)
                squares = [tile.moved(page, panel, _SQUARE) for panel in range(shape.panels)]
                begin, end = (builder.sub(bound, builder.mul(index, size)) for bound in (first, stop))
                from_top, to_foot = builder.icmp_signed("<=", begin, _LONG(0)), builder.icmp_signed(">=", end, size)
                with builder.if_else(builder.and_(from_top, to_foot)) as (whole, part):
                    with whole:
                        member = builder.urem(index, _LONG(STREAMS))
                        group = tile.moved(next_pages, builder.sub(index, member))
                        tile.add_squares(strip, squares, group, builder.add(quarter, member), _LONG(STREAMS))
                    with part:
                        lines = builder.select(from_top, _LONG(0), begin), builder.select(to_foot, size, end)
                        with cgutils.for_range_slice(builder, *lines, _LONG(1)) as (k, _):
                            tile.add_line(strip, squares, k)

        _for_each_height(builder, shape, values[1:], emit)

    long = types.int64
    return types.void(panels, long, out, long, x, long, pages, blocks, long, long, long, next_pages, long), lower
