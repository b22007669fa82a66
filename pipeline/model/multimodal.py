"""The text model of a checkpoint that also reads images or sound. Its other parts are never loaded."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture, read_text_model


class Family:
    text_types: ClassVar[tuple[str, ...]]  # what `text_config.model_type` may be. The first is its default.
    towers: ClassVar[tuple[str, ...]]  # how the names of the other parts' tensors begin, after any "model."
    implements: ClassVar[tuple[str, ...]] = ()
    ties_by_default = True

    def __init__(self, config: Mapping[str, Any], max_context: int | None, tensors: Collection[str] = ()) -> None:
        self.config, self.max_context, self.tensors = config, max_context, tensors

    def architecture(self) -> Architecture:
        text = read_text_model(self.text_config(), self.max_context, self.tensors)
        towers = [start + tower for tower in self.towers for start in ("", "model.")]
        tied = text.tied or bool(self.config.get("tie_word_embeddings", self.ties_by_default))
        return replace(text, tied=tied, unused=(*text.unused, *towers))

    def text_config(self) -> dict[str, Any]:
        if not isinstance(self.config.get("text_config"), dict):
            raise UsageError(f"a checkpoint of the model_type {self.config['model_type']} needs a text_config.")
        config = {"model_type": self.text_types[0], **self.config["text_config"]}
        if config["model_type"] not in self.text_types:
            kinds = " or ".join(self.text_types)
            raise UsageError(f"text_config.model_type {config['model_type']!r} is not implemented; {kinds} is.")
        return config
