"""AWQ in the GEMM layout: 4 bits with zero points. An int32 holds eight outputs of one input, shuffled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.model.quantization.format import Format, Part, Tensors, require_field
from pipeline.model.quantization.scheme import Scheme, group_width
from pipeline.model.tensor_files import FLOATS

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Format):
    method = "awq"
    codes_suffix = (".qweight", ".weight")

    def __init__(self, config: Mapping[str, Any]) -> None:
        for field in ("version", "format", "checkpoint_format"):
            require_field(config, field, "gemm")
        for field in ("bits", "w_bit"):
            require_field(config, field, 4)
        require_field(config, "zero_point", True)
        width = group_width(config.get("group_size", config.get("q_group_size", 128)))
        self.schemes = [Scheme("int4", 1, width, zeros=True)]

    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        module, (_, groups) = name.removesuffix(".weight"), scheme.blocks(rows, columns)
        return {
            "codes": Part(f"{module}.qweight", ["I32"], [(columns, scheme.words(rows))]),
            "scales": Part(f"{module}.scales", FLOATS, [(groups, rows)]),
            "zeros": Part(f"{module}.qzeros", ["I32"], [(groups, scheme.words(rows))]),
        }

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        from pipeline.model.quantization.unpacking import integers, regrouped

        def by_output(words: Tensor) -> Tensor:
            fields = integers(words, 4, 8 * words.shape[1]).T.unflatten(0, (-1, 8))
            return fields[:, _FIELD_OF_OUTPUT].flatten(0, 1)[:rows]

        return regrouped(by_output(parts["codes"]), parts["scales"].T, scheme, by_output(parts["zeros"]))
