"""Quantised weights as they lie in memory, in the lines of `group_tile.py`, and the lookup of their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu import quantized_matmul
from reprise_kernels.cpu.group_tile import BFLOAT16, FLOAT16, FLOAT32, PIECE, PIECE_BYTES, Format
from reprise_kernels.cpu.halves import load_float16
from reprise_kernels.cpu.program import Count, Program, kernel
from reprise_kernels.cpu.simd import F32, I8, LANES, address_of, at, retyped, store
from reprise_kernels.cpu.storage import Activations, Arena, round_up, table
from reprise_kernels.cpu.tile import PANELS, PLANES
from reprise_kernels.cpu.units import UNIT_PANELS, Product, block_rows
from reprise_kernels.quantized import FP4_INTEGERS, Quantized, nibbles, stacked

_STRETCH = PLANES * PIECE  # values of k, to which the depth is padded
_PACKED_AT_ONCE = 64  # panels
_SCALE_TYPES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_FP8 = Format.FP8.value


class Lookup(NamedTuple):
    form: int
    inputs: int
    depth: int
    plane: int
    codes: I8
    group: int
    scales: I8
    scale_type: int
    zeros: I8
    row_scales: F32
    values: F32  # of each code
    scale: float
    out: F32
    out_stride: int


@inlined
def _place(token: int, index: int, count: int) -> int:
    """Where one of the `count` pieces or groups of the token's panel lies, among those of all panels."""
    panel = token // LANES
    return (panel // PANELS * count + index) * PANELS + panel % PANELS


@inlined
def _code(op: Any, token: int, k: int) -> int:
    size, lane, within = PIECE_BYTES[op.form], token % LANES, k % PIECE
    place = _place(token, k // _STRETCH, op.depth // _STRETCH)
    piece = at(op.codes, k // PIECE % PLANES * op.plane + place * size)
    if op.form == _FP8:
        return piece[within * LANES + lane] & 255
    if size == PIECE * LANES:
        return piece[(within // 2 * LANES + lane) * 2 + within % 2] & 255
    return piece[(within // 4 * LANES + lane) * 2 + within % 2] >> (within & 2) * 2 & 15


@inlined
def _scale(op: Any, index: int, scratch: F32) -> np.float32:
    if op.scale_type == FLOAT32:
        return retyped(op.scales, np.float32)[index]
    halves = retyped(op.scales, np.uint16)
    if op.scale_type == BFLOAT16:
        return np.uint32(halves[index] << 16).view(np.float32)
    store(scratch, 0, load_float16(halves, index))
    return scratch[0]


@kernel(Lookup)
def embed(arguments: Any, view: Any, row: int, scratch: F32) -> None:
    op, token = arguments[0], view[0].tokens[row]
    out, groups = at(op.out, row * op.out_stride), op.depth // op.group
    for group in range(groups):
        index = _place(token, group, groups) * LANES + token % LANES
        scale, zero = _scale(op, index, scratch), np.float32(op.zeros[index] if address_of(op.zeros) else 0)
        if address_of(op.row_scales):
            scale *= op.row_scales[token]
        for k in range(group * op.group, min((group + 1) * op.group, op.inputs)):
            out[k] = (op.values[_code(op, token, k)] - zero) * scale * np.float32(op.scale)


def _padded(values: np.ndarray, columns: int) -> np.ndarray:
    """To whole panels, as [panels, 16, columns]."""
    padding = [(0, -len(values) % LANES), (0, columns - values.shape[1])]
    whole = np.pad(values, padding) if any(after for _, after in padding) else np.ascontiguousarray(values)
    return whole.reshape(-1, LANES, columns)


def _without_nan_codes(weight: Quantized) -> Tensor:
    """The scales. The tile would read fp8's NaN as a number, so a row that has one gets NaN for its scales."""
    if weight.kind != "fp8":
        return weight.scales
    has_nan = (weight.codes.view(torch.uint8) & 127).amax(1, keepdim=True) == 127
    return weight.scales.masked_fill(has_nan, torch.nan)


class PackedCodes:
    """Implements `Packed`."""

    def __init__(self, arena: Arena, like: Quantized, panels: int) -> None:
        self._kind, self._group, self._inputs = like.kind, like.group, like.shape[1]
        self._form = Format[like.kind.upper() + ("" if like.zeros is None else "_ZEROS")]
        self._depth, self._scale_type = round_up(self._inputs, _STRETCH), _SCALE_TYPES[like.scales.dtype]
        # The panels of one tile lie side by side, so that it reads one stream from each plane.
        self._panels, by_group = panels, (panels // PANELS, self._depth // like.group, PANELS, LANES)
        by_piece = (panels // PANELS, self._depth // _STRETCH, PANELS, PIECE_BYTES[self._form])
        self._codes = arena.take((PLANES, *by_piece), np.uint8)
        self._scales = arena.take(by_group, np.int32 if self._scale_type == FLOAT32 else np.int16)
        self._zeros = None if like.zeros is None else arena.take(by_group, np.int8)
        self._row_scales = None if like.row_scales is None else arena.take((panels, LANES), np.float32)
        self._order = None if like.order is None else like.order.numpy().astype(np.int32)
        arrays = self._codes, self._scales, self._zeros, self._row_scales, self._order
        self.nbytes = sum(array.nbytes for array in arrays if array is not None)
        self.kernel, self.units = quantized_matmul.product_kernel(self._form), panels // UNIT_PANELS

    def fill(self, parts: Sequence[Quantized], panels: slice) -> None:
        """A few panels at a time, so as not to hold another copy."""
        weight, targets = stacked(parts), np.arange(self._panels)[panels]
        for first in range(0, -(-len(weight) // LANES), _PACKED_AT_ONCE):
            rows = weight[first * LANES : (first + _PACKED_AT_ONCE) * LANES]
            self._fill(rows, targets[first : first + -(-len(rows) // LANES)])

    def _fill(self, rows: Quantized, panels: np.ndarray) -> None:
        groups, (tiles, sides) = self._scales.shape[1], divmod(panels, PANELS)
        self._codes[:, tiles, :, sides] = self._pieces(rows.codes)
        scale_bits = _without_nan_codes(rows).view(torch.int32 if self._scale_type == FLOAT32 else torch.int16)
        self._scales[tiles, :, sides] = _padded(scale_bits.numpy(), groups).swapaxes(1, 2)
        if self._zeros is not None and rows.zeros is not None:
            self._zeros[tiles, :, sides] = _padded(rows.zeros.numpy(), groups).swapaxes(1, 2)
        if self._row_scales is not None and rows.row_scales is not None:
            self._row_scales[panels] = _padded(rows.row_scales.numpy()[:, None], 1)[:, :, 0]

    def _pieces(self, codes: Tensor) -> np.ndarray:
        """[panels, planes, stretches, bytes]."""
        if self._kind in ("int4", "fp4"):
            pairs = _padded(nibbles(self._kind, codes).numpy(), self._depth).view(np.uint16)
            lanes = pairs[:, :, 0::2] | (pairs[:, :, 1::2] << 4)
        else:
            lanes = _padded(codes.view(torch.uint8).numpy(), self._depth)
            lanes = lanes if self._kind == "fp8" else lanes.view(np.uint16)
        # Each element is now what one column has in one line.
        lines = lanes.reshape(len(lanes), LANES, self._depth // _STRETCH, PLANES, -1).transpose(0, 3, 2, 4, 1)
        return np.ascontiguousarray(lines).view(np.uint8).reshape(*lines.shape[:3], -1)

    def unpack(self) -> Quantized:
        """Only of the form that `as_integers` rounds to, since no other is ever overwritten."""
        assert (self._form, self._scale_type) == (Format.INT8, FLOAT32)
        rows, groups = self._panels * LANES, -(-self._inputs // self._group)
        # [planes, tiles, stretches, panels, lines, lanes], where an element is the codes of two inputs.
        pairs = self._codes.view(np.uint16).reshape(*self._codes.shape[:-1], -1, LANES)
        codes = np.ascontiguousarray(pairs.transpose(1, 3, 5, 2, 0, 4)).view(np.int8).reshape(rows, -1)
        scales = self._scales.transpose(0, 2, 3, 1).copy().view(np.float32).reshape(rows, -1)
        return Quantized(
            "int8", torch.from_numpy(codes[:, : self._inputs]), self._group, torch.from_numpy(scales[:, :groups])
        )

    def fields(self) -> dict[str, Any]:
        row_bytes = self._depth * (4 if self._kind == "fp8" else 2)
        return {**self._layout(), "order": 0 if self._order is None else self._order, "grain": block_rows(row_bytes)}

    def scratch_floats(self, op: Product) -> int:
        return quantized_matmul.scratch_floats(op)

    def record_embed(self, program: Program, scale: float, out: Activations) -> None:
        lookup = Lookup(
            **self._layout(),
            form=self._form,
            inputs=self._inputs,
            values=table(self._values_of_codes()),
            scale=float(scale),
            out=out.data,
            out_stride=out.stride,
        )
        program.add(embed, lookup, Count.TOKENS, 1, scratch=LANES)

    def _values_of_codes(self) -> np.ndarray:
        if self._kind == "fp4":
            return np.array(FP4_INTEGERS)
        if self._kind == "int4":
            return np.array([*range(8), *range(-8, 0)])
        every_byte = torch.arange(256, dtype=torch.uint8)
        return every_byte.view(torch.float8_e4m3fn if self._kind == "fp8" else torch.int8).float().numpy()

    def _layout(self) -> dict[str, Any]:
        return {
            "depth": self._depth,
            "plane": self._codes[0].size,
            "codes": self._codes,
            "group": self._group,
            "scales": self._scales,
            "scale_type": self._scale_type,
            "zeros": 0 if self._zeros is None else self._zeros,
            "row_scales": 0 if self._row_scales is None else self._row_scales,
        }
