"""`quant_method: fp8`: E4M3 weights, with a scale for each block or one for the matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.model.quantization.format import Format, Part, Tensors, grid_shapes, require_field
from pipeline.model.quantization.scheme import WHOLE, Scheme, block_size
from pipeline.model.tensor_files import FLOATS, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

_PER_TENSOR = Scheme("fp8", WHOLE, WHOLE)
_DEFAULT_BLOCK = [128, 128]


class Fp8(Format):
    method = "fp8"
    quantizes_activations = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        require_field(config, "fmt", "e4m3")
        for field in ("expert_dtype", "store_dtype"):
            require_field(config, field, "fp8")
        self._names_block = "weight_block_size" in config
        block = config.get("weight_block_size", _DEFAULT_BLOCK)
        self.schemes = [_PER_TENSOR if block is None else Scheme("fp8", *block_size("weight_block_size", block))]

    def codes_of(self, name: str, tensors: Tensors) -> StoredTensor | None:
        return tensors[name] if name in tensors and tensors[name].dtype not in FLOATS else None

    def scheme_of(self, name: str, tensors: Tensors) -> Scheme:
        """With no `weight_block_size`, transformers means its default and AutoFP8 means one scale. The scales tell."""
        scales = tensors.get(_scales_name(name, tensors))
        one_scale = scales is not None and math.prod(scales.shape) == math.prod(tensors[name].shape[:-2])
        return _PER_TENSOR if one_scale and not self._names_block else self.schemes[0]

    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        grid = grid_shapes(*scheme.blocks(rows, columns))
        return {
            "codes": Part(name, ["F8_E4M3"], [(rows, columns)]),
            "scales": Part(_scales_name(name, tensors), [*FLOATS, "F8_E8M0"], grid),
        }

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        from pipeline.model.quantization.unpacking import regrouped

        return regrouped(parts["codes"], parts["scales"], scheme)


def _scales_name(name: str, tensors: Tensors) -> str:
    """Under either name they multiply the codes."""
    return f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
