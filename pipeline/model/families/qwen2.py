"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the later layers."""

from typing import ClassVar

from pipeline.model.families import llama


class Family(llama.Family):
    defaults: ClassVar = {"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 32}

    def has_bias(self, projection: str) -> bool:
        return projection == "qkv"

    def slides(self, index: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and index >= self.config.get("max_window_layers", 28)
