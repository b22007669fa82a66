"""Products with quantised weights. `exact/products.py` specifies those of integers, and `group_tile.py` sums them."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import ROUNDER
from reprise_kernels.cpu.group_tile import FLOAT32, PIECE, PIECE_BYTES, Format, TileArguments, multiply_groups
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    I8,
    LANES,
    address_of,
    at,
    bits_of,
    floats,
    larger_size,
    largest_size,
    load,
    prefetch,
    retyped,
    store_low_halves,
)
from reprise_kernels.cpu.tile import HEIGHT, PANELS, PLANES
from reprise_kernels.cpu.units import (
    UNIT_PANELS,
    Product,
    Unit,
    begin_unit,
    finish_unit,
    input_row,
    interleave,
    unit_scratch_floats,
    units_of,
)
from reprise_kernels.quantized import LARGEST_ACTIVATION, SMALLEST_SCALE

_START_BYTES = 2048
_FP8 = Format.FP8.value


def scratch_floats(op: Product) -> int:
    """After the unit's own: one row that is being rounded, the strips, and the rows' scales."""
    return unit_scratch_floats(op) + op.depth + op.grain * (op.depth + op.depth // op.group)


@inlined
def _strips(op: Any, unit: Unit) -> F32:
    return at(unit.spare, op.depth)


@inlined
def _x_scales(op: Any, unit: Unit) -> F32:
    return at(unit.spare, (1 + op.grain) * op.depth)


@inlined
def _in_weights_order(op: Any, x: F32, spare: F32) -> F32:
    """A row whose groups are whole, and are those of the weights."""
    is_ordered = address_of(op.order) != 0
    if not is_ordered and op.inputs == op.depth:
        return x
    for k in range(op.inputs):
        spare[k] = x[op.order[k] if is_ordered else k]
    for k in range(op.inputs, op.depth):
        spare[k] = 0
    return spare


@inlined
def _round_row(op: Any, x: F32, height: int, integers: Any, scales: F32) -> None:
    """Write a row's integers into its place in a tile's strips, and its scales into theirs."""
    for first in range(0, op.depth, op.group):
        sizes = floats(0)
        for k in range(first, first + op.group, LANES):
            sizes = larger_size(load(x, k), sizes)
        scale, inverse = largest_size(sizes) / np.float32(LARGEST_ACTIVATION), np.float32(0)
        if scale < np.float32(SMALLEST_SCALE):
            scale = np.float32(0)
        elif scale < np.float32(np.inf):
            inverse = np.float32(1) / scale
        else:
            scale = np.float32(np.nan)
        scales[0] = scale
        scales = at(scales, height)
        for k in range(first, first + op.group, LANES):
            store_low_halves(integers, k * height, bits_of(load(x, k) * inverse + ROUNDER))


@called
def _round_block(op: Any, unit: Unit) -> None:
    """The tiles are of even height, as a short one is bound by latency."""
    integers, groups = retyped(_strips(op, unit), np.int16), op.depth // op.group
    tiles = (unit.rows + HEIGHT - 1) // HEIGHT
    for tile in range(tiles):
        first, stop = unit.rows * tile // tiles, unit.rows * (tile + 1) // tiles
        for row in range(stop - first):
            x = _in_weights_order(op, input_row(op, unit.first_row + first + row), unit.spare)
            own_integers = at(integers, first * op.depth + row * PIECE)
            _round_row(op, x, stop - first, own_integers, at(_x_scales(op, unit), first * groups + row))


@inlined
def _codes(form: int, op: Any, panel: int) -> I8:
    return at(op.codes, panel * (op.depth // (PIECE * PLANES)) * PIECE_BYTES[form])


@inlined
def _multiply_panels(form: int, op: Any, unit: Unit, index: int) -> None:
    """The unit's rows times PANELS of its panels, from `index`. Together, the tiles prefetch those that come next."""
    panel, groups, pieces_in_plane = unit.panel + index, op.depth // op.group, op.depth // (PIECE * PLANES)
    codes = _codes(form, op, panel)
    scales = at(op.scales, panel * groups * LANES * (4 if op.scale_type == FLOAT32 else 2))
    row_scales = at(op.row_scales, panel * LANES if address_of(op.row_scales) else 0)
    row_floats = op.depth if form == _FP8 else op.depth // 2
    tiles, length = (unit.rows + HEIGHT - 1) // HEIGHT, PANELS * PIECE_BYTES[form]
    pace = 0 if tiles == 1 else (length + tiles - 1) // tiles
    ahead, first = at(codes, pieces_in_plane * length), 0
    for tile in range(tiles):
        stop = unit.rows * (tile + 1) // tiles
        arguments = TileArguments(
            rows=stop - first,
            out=at(unit.sums, first * unit.sums_stride + index * LANES),
            out_stride=unit.sums_stride,
            strips=at(_strips(op, unit), first * row_floats),
            x_scales=at(_x_scales(op, unit), first * groups),
            groups=groups,
            pieces=op.group // PIECE,
            codes=codes,
            plane=op.plane,
            scales=scales,
            scale_type=op.scale_type,
            zeros=at(op.zeros, panel * groups * LANES),
            row_scales=row_scales,
            ahead=ahead,
            pace=pace,
        )
        multiply_groups(form, arguments)
        first, ahead = stop, at(ahead, pieces_in_plane * pace)


@inlined
def _prefetch_start(op: Any, codes: I8) -> None:
    """No earlier tile has asked for a thread's first weights. They arrive while it prepares its rows."""
    for offset in range(0, _START_BYTES, CACHE_LINE):
        for plane in range(PLANES):
            prefetch(codes, plane * op.plane + offset)


@cache
def product_kernel(weights: Format) -> Any:
    """It is compiled when a model first needs it."""
    form = weights.value

    def product(arguments: Any, view: Any, task: int, scratch: F32) -> None:
        op = arguments[0]
        for number in units_of(op, task):
            unit = begin_unit(op, number, view[0].counts[op.rows], scratch)
            if unit.is_new_block:
                _prefetch_start(op, _codes(form, op, unit.panel))
                if form == _FP8:
                    interleave(op, unit, _strips(op, unit))
                else:
                    _round_block(op, unit)
            for index in range(0, UNIT_PANELS, PANELS):
                _multiply_panels(form, op, unit, index)
            finish_unit(op, unit)

    product.__qualname__ = f"product_{weights.name}"  # the name of its machine code, which must be its own
    return kernel(Product)(product)
