"""The register tile under every matrix product: up to six float32 rows times a 16-bit panel of 16 columns.

Each output is one chain of fused multiply-adds over k, in ascending order. The lanes run across outputs, so
neither the tile's height nor the processor's vector width can change a bit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from reprise_kernels.cpu.halves import read_bfloat16, read_float16
from reprise_kernels.cpu.simd import LANES, call, fused, read, repeat, wide, write

HEIGHT = 6  # 12 of AVX2's 16 registers hold sums
UNROLL = 4  # a panel's depth is padded to a multiple of this
_LONG, _INT, _SUMS = ir.IntType(64), ir.IntType(32), wide(ir.FloatType())


class _Tile:
    """Emits the code for a tile of one height."""

    def __init__(self, builder: Any, height: int, x: Any, x_stride: Any, out: Any, out_stride: Any) -> None:
        self.builder = builder
        self.inputs = [builder.gep(x, [builder.mul(x_stride, _LONG(row))]) for row in range(height)]
        self.outputs = [builder.gep(out, [builder.mul(out_stride, _LONG(row))]) for row in range(height)]
        self.sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(height)]

    def resume(self) -> None:
        for output, held in zip(self.outputs, self.sums, strict=True):
            self.builder.store(read(self.builder, output, _SUMS), held)

    def add(self, k: Any, line: Any) -> None:
        builder = self.builder
        for row, held in zip(self.inputs, self.sums, strict=True):
            factor = repeat(builder, builder.load(builder.gep(row, [k])))
            builder.store(fused(builder, factor, line, builder.load(held)), held)

    def finish(self) -> None:
        for output, held in zip(self.outputs, self.sums, strict=True):
            write(self.builder, output, self.builder.load(held))


def _for_each_height(builder: Any, values: Any, emit: Callable[[_Tile], None]) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(values[0], done)
    for height in range(1, HEIGHT + 1):
        case = builder.append_basic_block()
        switch.add_case(height, case)
        builder.position_at_end(case)
        tile = _Tile(builder, height, *values[1:5])
        emit(tile)
        tile.finish()
        builder.branch(done)
    builder.position_at_end(done)


def _prefetch(builder: Any, address: Any) -> None:
    byte = builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _INT(0), _INT(2), _INT(1))


def _panel_product(read_line: Callable[[Any, Any, Any], Any], fetch_every: int) -> Any:
    @intrinsic
    def multiply(
        typing: Any,
        rows: Any,
        x: Any,
        x_stride: Any,
        out: Any,
        out_stride: Any,
        panel: Any,
        depth: Any,
        ahead: Any,
        pace: Any,
    ) -> Any:
        """out[rows, 16] = x[rows, depth] @ panel[depth, 16], while prefetching `pace` elements of `ahead` per k."""

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            panel, depth, ahead, pace = values[5:]

            def emit(tile: _Tile) -> None:
                with cgutils.for_range_slice(builder, _LONG(0), depth, _LONG(UNROLL)) as (first, _):
                    for offset in range(UNROLL):
                        k = builder.add(first, _LONG(offset))
                        if offset % fetch_every == 0:
                            _prefetch(builder, builder.gep(ahead, [builder.mul(k, pace)]))
                        tile.add(k, read_line(context, builder, builder.gep(panel, [builder.mul(k, _LONG(LANES))])))

            _for_each_height(builder, values, emit)

        long = types.int64
        return types.void(long, x, long, out, long, panel, long, ahead, long), lower

    return multiply


multiply_bfloat16 = _panel_product(read_bfloat16, 2)
multiply_float16 = _panel_product(read_float16, 2)
multiply_keys = _panel_product(read_float16, 1)  # fetches twice what it reads: a block's keys and its values


@intrinsic
def add_paged(
    typing: Any,
    rows: Any,
    x: Any,
    x_stride: Any,
    out: Any,
    out_stride: Any,
    panels: Any,
    blocks: Any,
    block_stride: Any,
    first: Any,
    stop: Any,
) -> Any:
    """Continue the chains in out[rows, 16] for k in [first, stop), with line k in the panel of `blocks[k // 16]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        panels, blocks, block_stride, first, stop = values[5:]

        def emit(tile: _Tile) -> None:
            tile.resume()
            with cgutils.for_range_slice(builder, first, stop, _LONG(1)) as (k, _):
                block = builder.sext(builder.load(builder.gep(blocks, [builder.udiv(k, _LONG(LANES))])), _LONG)
                within = builder.mul(builder.urem(k, _LONG(LANES)), _LONG(LANES))
                line = builder.gep(panels, [builder.add(builder.mul(block, block_stride), within)])
                tile.add(k, read_float16(context, builder, line))

        _for_each_height(builder, values, emit)

    long = types.int64
    return types.void(long, x, long, out, long, panels, blocks, long, long, long), lower
