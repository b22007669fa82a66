"""The fields of a checkpoint's config.json, checked as they are read."""

from __future__ import annotations

import math
from typing import Any

from pipeline.errors import UsageError
from reprise_kernels.interface import Activation, Heads

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class ConfigJson(dict[str, Any]):
    def size(self, name: str, default: int | None = None) -> int:
        value = default if self.get(name) is None else self[name]
        if type(value) is not int or value < 1:
            raise UsageError(f"{name} must be a positive integer, not {value!r}.")
        return value

    def factor(self, name: str) -> float:
        value = self[name]
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise UsageError(f"{name} must be a positive number, not {value!r}.")
        return float(value)

    def activation(self, name: str) -> Activation:
        if self[name] not in _ACTIVATIONS:
            raise UsageError(f"the activation {self[name]!r} is not implemented; {', '.join(_ACTIVATIONS)} are.")
        return _ACTIVATIONS[self[name]]

    def heads(self) -> Heads:
        query = self.size("num_attention_heads")
        kv = self.size("num_key_value_heads", query)
        if query % kv:
            raise UsageError(f"num_attention_heads ({query}) is no multiple of num_key_value_heads ({kv}).")
        return Heads(query, kv, self.size("head_dim", self.size("hidden_size") // query))

    def experts(self, count_name: str, top_k_name: str = "num_experts_per_tok") -> tuple[int, int]:
        """How many a layer has, and how many a token goes through."""
        count, top_k = self.size(count_name), self.size(top_k_name)
        if top_k > count:
            raise UsageError(f"{top_k_name} ({top_k}) is more than {count_name} ({count}).")
        return count, top_k

    def context(self, max_context: int | None, stretched: int) -> int:
        limit = max(self.size("max_position_embeddings"), stretched)
        if max_context and max_context > limit:
            raise UsageError(f"its limit is {limit} tokens, so model.max_context cannot be {max_context}.")
        return max_context or limit
