"""Granite: Llama with multipliers on the embedding, the attention scores, the residual branches and the logits."""

from dataclasses import replace
from typing import ClassVar

from pipeline.model.architecture import Architecture
from pipeline.model.families import llama


class Family(llama.Family):
    defaults: ClassVar = {
        "embedding_multiplier": 1,
        "attention_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    }

    def architecture(self) -> Architecture:
        # Granite computes x += r * f(norm(x)). We keep y = x / r in its place, so that y += f(norm(x)), as in Llama.
        # Only norms read the stream, and the RMSNorm of x with eps equals that of y with eps / r^2.
        r = self.config.factor("residual_multiplier")
        return replace(
            super().architecture(),
            embedding_scale=self.config.factor("embedding_multiplier") / r,
            eps=self.eps / (r * r),
            logits_divisor=self.config.factor("logits_scaling"),
        )

    def attention_scale(self) -> float:
        return self.config.factor("attention_multiplier")
