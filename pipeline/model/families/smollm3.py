"""SmolLM3: some layers have no rotary embedding, and only those may have a window."""

from typing import ClassVar

from pipeline.model.families import llama
from pipeline.model.layers.rotary import Rotary


class Family(llama.Family):
    defaults: ClassVar = {
        "rope_theta": 2e6,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }

    def rotary(self, index: int) -> Rotary | None:
        return super().rotary(index) if self._rotates(index) else None

    def slides(self, index: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and not self._rotates(index)

    def _rotates(self, index: int) -> bool:
        if listed := self.config.get("no_rope_layers"):  # despite the name, a 1 marks a layer that has rotary
            return bool(listed[index])
        return (index + 1) % self.config.get("no_rope_layer_interval", 4) != 0
