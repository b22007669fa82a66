"""compressed-tensors, as llm-compressor writes it: integers of 4 and 8 bits, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError
from pipeline.model.quantization.format import Format, Part, Tensors, grid_shapes, module_names, require_field
from pipeline.model.quantization.scheme import WHOLE, Scheme, block_size, group_width, integer_kind
from pipeline.model.tensor_files import FLOATS, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

_LAYOUTS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_NVFP4, _MXFP4 = Scheme("fp4", 1, 16), Scheme("fp4", 1, 32)


class CompressedTensors(Format):
    method = "compressed-tensors"
    codes_suffix = ("_packed", "")

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (sparse := (config.get("sparsity_config") or {}).get("format")) not in (None, "dense"):
            raise UsageError(f"sparsity_config with the format {sparse!r} is not implemented.")
        for field in ("transform_config", "moe_sparsity_config"):
            if config.get(field):
                raise UsageError(f"{field} is not implemented.")
        self.quantizes_activations = bool(config.get("kv_cache_scheme"))
        self._targets: dict[str, Scheme] = {}
        for name, group in (config.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise UsageError(f"the config group {name} only names a preset. Its weights' fields are needed.")
            self.quantizes_activations |= bool(group.get("input_activations") or group.get("output_activations"))
            if group.get("weights"):
                require_field({"format": group.get("format") or config.get("format")}, "format", *_LAYOUTS)
                self._targets |= dict.fromkeys(group["targets"], _scheme(group["weights"]))
        self.schemes = list(dict.fromkeys(self._targets.values()))
        self._patterns = {target: re.compile(target[3:]) for target in sorted(self._targets) if target[:3] == "re:"}

    def codes_of(self, name: str, tensors: Tensors) -> StoredTensor | None:
        unpacked = name in tensors and tensors[name].dtype not in FLOATS
        return tensors[name] if unpacked else super().codes_of(name, tensors)

    def scheme_of(self, name: str, tensors: Tensors) -> Scheme:
        """As in the library, a module's name counts before a pattern, and a pattern before its class."""
        if len(self.schemes) == 1:
            return self.schemes[0]
        modules = module_names(name)
        patterns = [target for target, pattern in self._patterns.items() if any(map(pattern.match, modules))]
        for target in (*modules, *patterns, "Embedding" if "embed_tokens" in name else "Linear"):
            if target in self._targets:
                return self._targets[target]
        raise UsageError(f"{name} is quantised, but is among the targets of none of config.json's config_groups.")

    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        down, across = scheme.blocks(rows, columns)
        if scheme.kind == "fp4":
            return _fp4_parts(name, scheme, rows, columns)
        parts = {"scales": Part(f"{name}_scale", FLOATS, grid_shapes(down, across))}
        if scheme.kind != "fp8" and f"{name}_packed" in tensors:
            parts["codes"] = Part(f"{name}_packed", ["I32"], [(rows, scheme.words(columns))])
        else:
            parts["codes"] = Part(name, ["F8_E4M3" if scheme.kind == "fp8" else "I8"], [(rows, columns)])
        if scheme.zeros:  # early versions did not pack them, and none packs a single one
            zeros = f"{name}_zero_point"
            if zeros in tensors and tensors[zeros].dtype == "I32":
                parts["zeros"] = Part(zeros, ["I32"], [(scheme.words(down), across)])
            else:
                parts["zeros"] = Part(zeros, ["I8"], grid_shapes(down, across))
        if scheme.ordered or (scheme.kind != "fp8" and f"{name}_g_idx" in tensors):
            parts["g_idx"] = Part(f"{name}_g_idx", ["I32", "I64"], [(columns,)])
        return parts

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        from pipeline.model.quantization.unpacking import fp4, integers, regrouped

        codes, zeros, g_idx = parts["codes"], parts.get("zeros"), parts.get("g_idx")
        if scheme.kind == "fp4":
            return fp4(codes, parts["scales"], scheme, parts.get("global_scale"))
        for unpacked in (codes, zeros) if scheme.kind == "int4" else ():
            if unpacked is not None and unpacked.itemsize == 1 and (unpacked.min() < -8 or unpacked.max() > 7):
                raise UsageError("config.json has num_bits=4, but the stored integers need more.")
        if codes.itemsize > 1:
            codes = integers(codes, scheme.bits, columns)
        if zeros is not None and zeros.itemsize > 1:
            zeros = integers(zeros.T, scheme.bits, scheme.blocks(rows, columns)[0]).T
        if g_idx is not None and (g_idx == -1).all():  # no order was ever set
            g_idx = None
        return regrouped(codes, parts["scales"], scheme, zeros, g_idx)


def _fp4_parts(name: str, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
    parts = {
        "codes": Part(f"{name}_packed", ["U8"], [(rows, columns // 2)]),
        "scales": Part(f"{name}_scale", ["F8_E4M3" if scheme == _NVFP4 else "U8"], [scheme.blocks(rows, columns)]),
    }
    if scheme == _NVFP4:
        parts["global_scale"] = Part(f"{name}_global_scale", FLOATS, grid_shapes(1, 1))
    return parts


def _scheme(weights: Mapping[str, Any]) -> Scheme:
    """From a config group's `weights`, with the library's defaults."""
    require_field(weights, "type", "int", "float")
    require_field(weights, "dynamic", False)
    require_field(weights, "actorder", False, True, "weight", "static", "group", "dynamic")
    height, width = _block(weights)
    bits, zeros = weights.get("num_bits", 8), not weights.get("symmetric", True)
    ordered = str(weights.get("actorder")).lower() in ("true", "group", "dynamic") and width != WHOLE
    if str(weights.get("type")).lower() != "float":
        return Scheme(integer_kind("num_bits", bits), height, width, zeros, ordered)
    if zeros or ordered:
        raise UsageError(f"float weights with {'symmetric=false' if zeros else 'actorder'} are not implemented.")
    if bits == 8:
        return Scheme("fp8", height, width)
    if bits != 4 or (height, width) not in ((1, _NVFP4.width), (1, _MXFP4.width)):
        raise UsageError(
            f"float weights with num_bits={bits!r} and group_size={weights.get('group_size')!r} are not implemented; "
            "FP8, NVFP4 and MXFP4 are."
        )
    return Scheme("fp4", height, width)


def _block(weights: Mapping[str, Any]) -> tuple[int, int]:
    require_field(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    size = weights.get("group_size")
    strategy = (weights.get("strategy") or ("tensor" if size is None else "group")).lower()
    if strategy == "block":
        return block_size("block_structure", weights.get("block_structure"))
    if strategy in ("tensor", "channel"):
        return (WHOLE if strategy == "tensor" else 1), WHOLE
    return 1, group_width(size)
