"""The job's model as the driver needs it: its files and its tokenizer. Only workers load the weights."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.data.chat import Renderer
from pipeline.data.sample import Sample
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from pipeline.rules import Rules

log = logging.getLogger(__name__)


class JobModel:
    """Each part is loaded on first use, so that a fault in the input is reported before a long download."""

    def __init__(self, config: ModelConfig, rules: Rules, *, fetch_weights: bool) -> None:
        self._config = config
        self._rules = rules
        self._fetch_weights = fetch_weights

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return resolve(self._config, weights=self._fetch_weights, rules=self._rules)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint.folder)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self._config.template_args, self._rules, self.checkpoint.max_context)

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.tokenizer, self._config.template_args, self._rules)

    @cached_property
    def params_compiler(self) -> ParamsCompiler:
        return ParamsCompiler(self.checkpoint, self.tokenizer)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return self.checkpoint.fingerprint() if self._fetch_weights else {}

    def pinned(self) -> ModelConfig:
        """The keys that load this same checkpoint at any later time, and from any working folder."""
        checkpoint = self.checkpoint
        name = checkpoint.name if checkpoint.revision else os.path.abspath(checkpoint.model_folder)
        adapter = checkpoint.adapter.address if checkpoint.adapter else None
        return replace(self._config, name=name, revision=checkpoint.revision, adapter=adapter)

    def note_unused_scales(self) -> None:
        if (quantization := self.checkpoint.quantization) and quantization.quantizes_activations:
            log.info(
                "Only the weights of %s are taken as it quantises them. Its scheme and scales for activations and the "
                "KV cache are not used: both keep more bits here.",
                self._config.name,
            )

    def warn_of_special_tokens(self, samples: Iterable[Sample]) -> None:
        """In a message they can end its turn and begin another. A raw prompt is meant to hold them."""
        rows, example = 0, ""
        for sample in samples:
            if token := self.renderer.splitter.first_in([sample.turns, sample.template_args]):
                rows += 1
                example = example or f"{token!r} in id {sample.id!r:.80}"
        if rows:
            log.warning(
                "Some chats hold special tokens (rows: %s), such as %s. The model takes them for the chat's own "
                "structure. dataset.split_special_tokens=true keeps them as text.",
                f"{rows:,}",
                example,
            )

    def warn_of_other_models(self, requested: Iterable[str]) -> None:
        """The requests of an OpenAI batch file each name a model, which does not choose the job's."""
        name = self._config.name
        names = [one.casefold() for one in (name, self._config.adapter) if one]
        own = {*names, *(os.path.basename(one.rstrip("/")) for one in names)}
        if others := [other for other in requested if other.casefold() not in own]:
            log.warning("The requests name %s, but the job's model answers them: %s.", ", ".join(others), name)
