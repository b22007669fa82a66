"""The `model` keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UsageError


@dataclass
class ModelConfig:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub id or a folder
    revision: str | None = None  # a branch, tag or commit on the hub
    dtype: str = "auto"  # of the weights: auto (the checkpoint's; bfloat16 for float32), bfloat16 or float16
    max_context: int | None = None  # prompt and output together; unset: the model's own limit
    template_args: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as enable_thinking

    def __post_init__(self) -> None:
        if self.dtype not in ("auto", "bfloat16", "float16"):
            raise UsageError(f"model.dtype must be auto, bfloat16 or float16, not {self.dtype!r}.")
        if self.max_context is not None and self.max_context < 2:
            raise UsageError(f"model.max_context must be at least 2, not {self.max_context}.")
