"""Mistral: a sliding window in every layer."""

from typing import ClassVar

from pipeline.model.families import llama


class Family(llama.Family):
    defaults: ClassVar = {"sliding_window": 4096, "max_position_embeddings": 131_072, "num_key_value_heads": 8}

    def has_bias(self, projection: str) -> bool:
        return False

    def slides(self, index: int) -> bool:
        return True
