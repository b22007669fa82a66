"""The job's model as the driver needs it: its files and its tokenizer. Only workers load the weights."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.data.chat import Renderer
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


class JobModel:
    """Each part is loaded on first use, so that a fault in the input is reported before a long download."""

    def __init__(self, config: ModelConfig, *, fetch_weights: bool) -> None:
        self._config = config
        self._fetch_weights = fetch_weights

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return resolve(self._config, weights=self._fetch_weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint.folder)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self._config.template_args)

    @cached_property
    def params_compiler(self) -> ParamsCompiler:
        return ParamsCompiler(self.checkpoint, self.tokenizer)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return self.checkpoint.fingerprint() if self._fetch_weights else {}

    def pinned(self) -> ModelConfig:
        """The keys that load this same checkpoint at any later time, and from any working folder."""
        checkpoint = self.checkpoint
        name = checkpoint.name if checkpoint.revision else os.path.abspath(checkpoint.folder)
        return replace(self._config, name=name, revision=checkpoint.revision)

    def warn_of_other_models(self, requested: Iterable[str]) -> None:
        """The requests of an OpenAI batch file each name a model, which does not choose the job's."""
        name = self._config.name
        own = {name.casefold(), os.path.basename(name.rstrip("/")).casefold()}
        if others := [other for other in requested if other.casefold() not in own]:
            log.warning("The requests name %s, but the job's model answers them: %s.", ", ".join(others), name)
