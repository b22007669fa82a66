"""The `model` keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import require


@dataclass
class ModelConfig:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub id or a folder; an adapter's finds its base
    revision: str | None = None  # a branch, tag or commit on the hub
    dtype: str = "auto"  # of the weights: auto (the checkpoint's; bfloat16 for float32), bfloat16 or float16
    max_context: int | None = None  # prompt and output together; unset: the model's own limit
    template_args: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as enable_thinking
    quantize: str = "none"  # none, or int8: round the weights as they load, and give the same bits on every device
    adapter: str | None = None  # a PEFT LoRA adapter, as a folder, a hub id or ID@REVISION

    def __post_init__(self) -> None:
        require(self.dtype in ("auto", "bfloat16", "float16"), "model.dtype", self.dtype, "auto, bfloat16 or float16")
        require(self.quantize in ("none", "int8"), "model.quantize", self.quantize, "none or int8")
        require(self.adapter != "", "model.adapter", self.adapter, "a hub id, a folder or null")
        require(self.max_context is None or self.max_context >= 2, "model.max_context", self.max_context, "at least 2")
