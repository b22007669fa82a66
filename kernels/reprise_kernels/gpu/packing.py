"""Host weights into a device matrix, whichever way they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from reprise_kernels.gpu import quantized_storage, storage
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import WIDEST_QUANTIZED_TILE, WIDEST_TILE, Matrix, round_up
from reprise_kernels.overwriting import completed, is_kept
from reprise_kernels.quantized import Quantized, Weight, as_stored


class Packer(NamedTuple):
    gpu: Gpu
    dtype: torch.dtype  # the model's 16 bits
    exact: bool

    def stored(self, weight: Weight) -> Weight:
        """The weight as these numerics keep it. The other methods, but for `overwrite`, take only such weights."""
        return as_stored(weight, exact=self.exact)

    def empty(self, like: Weight, outputs: int, height: int) -> Matrix:
        """Zeros, with room for `height` outputs that are stored as `like` is."""
        if isinstance(like, Tensor):
            return storage.empty_matrix(self.gpu, self.dtype, outputs, like.shape[1], height)
        operand = torch.float16 if self.exact else self.dtype
        return quantized_storage.empty_matrix(self.gpu, operand, like, outputs, height)

    def fill(self, matrix: Matrix, rows: slice, parts: Sequence[Weight], *, alternate: bool = False) -> None:
        """Stack or alternate the parts in these rows, which are whole panels."""
        if matrix.quantization is None:
            storage.fill_panels(self.gpu, matrix.panels[rows], cast(Sequence[Tensor], parts), alternate=alternate)
        else:
            quantized_storage.fill(self.gpu, matrix, rows.start, cast(Sequence[Quantized], parts), alternate=alternate)

    def overwrite(self, matrix: Matrix, rows: slice, parts: Sequence[Weight], *, alternate: bool = False) -> None:
        """As `fill`, for rows that may be in use, and from host weights of which some may be kept."""
        if all(map(is_kept, parts)):
            return
        whole = completed(parts, self.stored, partial(_unpack, matrix, rows), alternate=alternate)
        matrix.panels[rows].zero_()  # `fill` does not write the padding, but moves it
        self.fill(matrix, rows, whole, alternate=alternate)

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, *, alternate: bool = False) -> Matrix:
        """Of parts that are stored alike."""
        outputs = sum(len(part) for part in parts)
        height = round_up(outputs, WIDEST_TILE if isinstance(parts[0], Tensor) else WIDEST_QUANTIZED_TILE)
        matrix = self.empty(parts[0], outputs, height)
        self.fill(matrix, slice(0, height), parts, alternate=alternate)
        return matrix if bias is None else matrix._replace(bias=storage.pad_bias(self.gpu, bias, height))


def _unpack(matrix: Matrix, rows: slice) -> Weight:
    if matrix.quantization is None:
        return storage.unpack_panels(matrix.panels[rows], matrix.inputs)
    return quantized_storage.unpack(matrix, rows)
