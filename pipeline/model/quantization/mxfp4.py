"""gpt-oss's experts in MXFP4: blocks of 32 E2M1 values, each with a power of two as its scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError
from pipeline.model.layers.parameters import Shape
from pipeline.model.quantization.format import Format, Part, Tensors
from pipeline.model.quantization.scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

_BLOCK = 32


class Mxfp4(Format):
    method = "mxfp4"
    codes_suffix = ("_blocks", "")

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.schemes = [Scheme("fp4", 1, _BLOCK)]

    def stored_shape(self, name: str, shape: Shape) -> Shape:
        """In 16 bits these experts have their inputs first."""
        if len(shape) != 3 or shape[1] % _BLOCK:
            raise UsageError(f"{name} of the shape {shape} cannot be MXFP4, which is for experts in whole blocks.")
        return shape[0], shape[2], shape[1]

    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        blocks = scheme.blocks(rows, columns)
        return {
            "codes": Part(f"{name}_blocks", ["U8"], [(*blocks, _BLOCK // 2)]),
            "scales": Part(f"{name}_scales", ["U8"], [blocks]),
        }

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        from pipeline.model.quantization.unpacking import fp4

        return fp4(parts["codes"].flatten(1), parts["scales"], scheme)
