"""From a checkpoint's config.json to its format."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.quantization.awq import Awq
from pipeline.model.quantization.compressed_tensors import CompressedTensors
from pipeline.model.quantization.format import Format
from pipeline.model.quantization.fp8 import Fp8
from pipeline.model.quantization.gptq import Gptq
from pipeline.model.quantization.mxfp4 import Mxfp4

_FORMATS: dict[str, type[Format]] = {one.method: one for one in (Awq, CompressedTensors, Fp8, Gptq, Mxfp4)}
REMEDY = "Choose another form of the model; model.quantize=int8 rounds its 16-bit one."


def read_quantization(config: Mapping[str, Any], model: Architecture) -> Format | None:
    """None for plain weights. Raises UsageError, naming the scheme, for what is not implemented."""
    fields = _fields(config) or _fields(config.get("text_config") or {})
    if not fields:
        return None
    method = str(fields.get("quant_method") or "unnamed").lower()
    if method not in _FORMATS:
        raise UsageError(f"the quant_method {method!r} is not implemented; {', '.join(_FORMATS)} are. {REMEDY}")
    try:
        found = _FORMATS[method](fields)
        _check_experts(found, config["model_type"], model)
    except UsageError as error:
        raise UsageError(f"in its {method} quantization_config, {error} {REMEDY}") from None
    except re.error as error:
        raise UsageError(f"{error.pattern!r} in its quantization_config is no regular expression: {error}.") from None
    return found


def _fields(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """`quantization` is MLX's field, and `compression_config` was that of compressed-tensors until 2024."""
    early = config.get("compression_config") and {"quant_method": "compressed-tensors", **config["compression_config"]}
    return config.get("quantization_config") or config.get("quantization") or early


def _check_experts(found: Format, model_type: str, model: Architecture) -> None:
    if isinstance(found, Mxfp4) and model_type != "gpt_oss":
        raise UsageError(f"the layout is gpt-oss's, and is not implemented for {model_type}.")
    if model_type == "gpt_oss" and found.schemes and not isinstance(found, Mxfp4):
        raise UsageError("gpt-oss is implemented in 16 bits and with the quant_method mxfp4 only.")
    if model.has_experts and found.schemes and all(scheme.ordered for scheme in found.schemes):
        raise UsageError("act-order (desc_act or actorder) is not implemented for a model with experts.")
