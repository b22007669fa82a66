"""The tokenizer of a stored run, for the commands that need no weights."""

from __future__ import annotations

from pipeline.data.store.reader import Run
from pipeline.errors import UsageError
from pipeline.model.files import locate
from pipeline.model.lora.adapter import tokenizer_folder
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import Tokenizer, load_tokenizer


def tokenizer_of(run: Run, model: str | None = None) -> Tokenizer:
    """`model` is a hub id or a folder to look in, if the run's own model has moved."""
    try:
        folder = locate(model, None, "--model")[0] if model else tokenizer_folder(ModelConfig(**run.manifest.model))
        return load_tokenizer(folder)
    except UsageError as error:
        raise UsageError(f"{error} The run's tokenizer is needed: --model names another place for it.") from None
