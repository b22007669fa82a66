"""GPTQ at 4 and 8 bits. An int32 holds consecutive inputs of one output, or zero points of consecutive outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError
from pipeline.model.quantization.format import Format, Part, Tensors, module_names, require_field
from pipeline.model.quantization.scheme import WHOLE, Scheme, group_width, integer_kind
from pipeline.model.tensor_files import FLOATS

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq(Format):
    method = "gptq"
    codes_suffix = (".qweight", ".weight")

    def __init__(self, config: Mapping[str, Any]) -> None:
        layouts = ("checkpoint_format", "format")
        for field in layouts:
            require_field(config, field, "gptq", "gptq_v2")
        require_field(config, "is_marlin_format", False)
        require_field(config, "pack_dtype", "int32")
        for field in ("adapter", "rotation"):
            if config.get(field) or (config.get("meta") or {}).get(field):
                raise UsageError(f"GPTQ's {field} is not implemented.")
        self._version_2 = any(str(config.get(field)).lower() == "gptq_v2" for field in layouts)
        # The first pattern that matches a module overrides the fields. One with "-:" left its modules unquantised.
        self._overrides = {
            re.compile(pattern.removeprefix("+:")): _scheme({**config, **fields})
            for pattern, fields in (config.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        }
        self.schemes = [_scheme(config), *self._overrides.values()]

    def scheme_of(self, name: str, tensors: Tensors) -> Scheme:
        modules = module_names(name)
        matching = (scheme for pattern, scheme in self._overrides.items() if any(map(pattern.match, modules)))
        return next(matching, self.schemes[0])

    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        module, (_, groups) = name.removesuffix(".weight"), scheme.blocks(rows, columns)
        parts = {
            "codes": Part(f"{module}.qweight", ["I32"], [(scheme.words(columns), rows)]),
            "scales": Part(f"{module}.scales", FLOATS, [(groups, rows)]),
            "zeros": Part(f"{module}.qzeros", ["I32"], [(groups, scheme.words(rows))]),
        }
        if scheme.ordered or f"{module}.g_idx" in tensors:
            parts["g_idx"] = Part(f"{module}.g_idx", ["I32", "I64"], [(columns,)])
        return parts

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        from pipeline.model.quantization.unpacking import integers, regrouped

        # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
        words = parts["zeros"] if self._version_2 else parts["zeros"] + _ONE_IN_EACH_FIELD[scheme.bits]
        zeros = integers(words, scheme.bits, rows).T
        if not scheme.zeros and zeros.any():
            raise UsageError(
                "config.json has sym=true, but the zero points are not the middle of their range. "
                "Its sym or its checkpoint_format is not that of these weights."
            )
        codes = integers(parts["codes"].T, scheme.bits, columns)
        return regrouped(codes, parts["scales"].T, scheme, zeros if scheme.zeros else None, parts.get("g_idx"))


def _scheme(fields: Mapping[str, Any]) -> Scheme:
    kind, width = integer_kind("bits", fields.get("bits")), group_width(fields.get("group_size", 128))
    ordered = bool(fields.get("desc_act")) and not fields.get("static_groups") and width != WHOLE
    return Scheme(kind, 1, width, zeros=not fields.get("sym", True), ordered=ordered)
