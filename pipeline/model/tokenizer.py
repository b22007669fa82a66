"""The checkpoint's tokenizer, from transformers. None of the checkpoint's own code is run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pipeline.errors import UsageError

Tokenizer = Any


def load_tokenizer(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust library raises plain Exceptions
        raise UsageError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise UsageError(f"{folder} has no usable tokenizer. It needs a tokenizer.json, as transformers saves it.")
    return tokenizer
