"""Products with 16-bit weights, and the lookup of their rows.

A matrix [N, K] is stored as panels of 16 outputs, and every 16 values of k are dealt out to four planes:
[4, N / 16, K / 4, 16]. Output n of a row is the chain `fma(x[K-1], w[n, K-1], ... fma(x[0], w[n, 0], 0))`, to
which any bias is added.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprise_kernels.compiling import called
from reprise_kernels.cpu.halves import load_halves, read_bfloat16, read_float16
from reprise_kernels.cpu.program import Count, Program, kernel
from reprise_kernels.cpu.simd import F32, LANES, U16, at, store
from reprise_kernels.cpu.storage import Activations, Arena, pack, unpack
from reprise_kernels.cpu.tile import HEIGHT, PANELS, PLANE_LINES, PLANE_STRIP, PLANES, panel_product
from reprise_kernels.cpu.units import (
    UNIT_PANELS,
    Product,
    begin_unit,
    block_rows,
    finish_unit,
    interleave,
    unit_scratch_floats,
    units_of,
)

_LOOKUP_GRAIN = 3  # rows in a task
_multiply_bfloat16, _multiply_float16 = panel_product(read_bfloat16), panel_product(read_float16)


@called
def _multiply_panels(op: Any, strips: F32, rows: int, panel: U16, out: F32, out_stride: int) -> None:
    """Together, the tiles prefetch the panels that come next."""
    tiles, count = (rows + HEIGHT - 1) // HEIGHT, op.depth // LANES
    length = PANELS * PLANE_STRIP
    pace = 0 if tiles == 1 else (length + tiles - 1) // tiles
    ahead, first = at(panel, count * length), 0
    for tile in range(tiles):
        stop = rows * (tile + 1) // tiles
        x, target = at(strips, first * op.depth), at(out, first * out_stride)
        if op.bfloat:
            _multiply_bfloat16(stop - first, target, out_stride, x, count, panel, op.plane, ahead, pace)
        else:
            _multiply_float16(stop - first, target, out_stride, x, count, panel, op.plane, ahead, pace)
        first, ahead = stop, at(ahead, count * pace)


@kernel(Product)
def product(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for number in units_of(op, task):
        unit = begin_unit(op, number, view[0].counts[op.rows], scratch)
        if unit.is_new_block:
            interleave(op, unit, unit.spare)
        for index in range(0, UNIT_PANELS, PANELS):
            panel = at(op.panels, (unit.panel + index) * LANES * op.depth // PLANES)
            _multiply_panels(op, unit.spare, unit.rows, panel, at(unit.sums, index * LANES), unit.sums_stride)
        finish_unit(op, unit)


class Lookup(NamedTuple):
    panels: U16
    plane: int
    depth: int
    bfloat: int
    scale: float
    out: F32
    out_stride: int


@kernel(Lookup)
def embed(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    for row in range(task * _LOOKUP_GRAIN, min((task + 1) * _LOOKUP_GRAIN, step.counts[Count.TOKENS.value])):
        token, out = step.tokens[row], at(op.out, row * op.out_stride)
        panel = at(op.panels, token // LANES * LANES * op.depth // PLANES)
        for k in range(op.depth):
            line = k % LANES // PLANE_LINES * op.plane + (k // LANES * PLANE_LINES + k % PLANE_LINES) * LANES
            store(scratch, 0, load_halves(panel, line, op.bfloat != 0) * op.scale)
            out[k] = scratch[token % LANES]


class PackedHalves:
    """Implements `Packed`."""

    def __init__(self, arena: Arena, like: Tensor, panels: int) -> None:
        self._panels, self._bfloat = arena.panels(panels, like.shape[1]), like.dtype == torch.bfloat16
        self._inputs, self._depth = like.shape[1], self._panels.shape[2] * LANES
        self.kernel, self.units, self.nbytes = product, panels // UNIT_PANELS, self._panels.nbytes

    def fill(self, parts: Sequence[Any], panels: slice) -> None:
        pack(parts, self._panels[:, panels])

    def unpack(self) -> Tensor:
        return unpack(self._panels, torch.bfloat16 if self._bfloat else torch.float16)[:, : self._inputs]

    def fields(self) -> dict[str, Any]:
        return {**self._layout(), "grain": block_rows(4 * self._depth)}

    def scratch_floats(self, op: Product) -> int:
        return unit_scratch_floats(op) + op.grain * op.depth

    def record_embed(self, program: Program, scale: float, out: Activations) -> None:
        lookup = Lookup(**self._layout(), scale=float(scale), out=out.data, out_stride=out.stride)
        program.add(embed, lookup, Count.TOKENS, _LOOKUP_GRAIN, scratch=LANES)

    def _layout(self) -> dict[str, Any]:
        return {"panels": self._panels, "plane": self._panels[0].size, "depth": self._depth, "bfloat": self._bfloat}
