"""The tokenizer of a stored run, for the commands that need no weights."""

from __future__ import annotations

from pipeline.data.store.reader import Run
from pipeline.errors import UsageError
from pipeline.model.files import locate
from pipeline.model.tokenizer import Tokenizer, load_tokenizer


def tokenizer_of(run: Run, model: str | None = None) -> Tokenizer:
    """`model` is a hub id or a folder to look in, if the run's own model has moved."""
    stored = run.manifest.model
    name, revision = (model, None) if model else (stored["name"], stored["revision"])
    try:
        return load_tokenizer(locate(name, revision, "--model" if model else "model.name")[0])
    except UsageError as error:
        raise UsageError(f"{error} The run's tokenizer is needed: --model names another place for it.") from None
