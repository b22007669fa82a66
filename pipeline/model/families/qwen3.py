"""Qwen3: Qwen2's windows, Llama's biases, and a norm on each query and key head."""

from typing import ClassVar

from pipeline.model.families import llama, qwen2


class Family(qwen2.Family):
    defaults: ClassVar = {**qwen2.Family.defaults, "head_dim": 128}
    has_head_norms = True
    has_bias = llama.Family.has_bias
