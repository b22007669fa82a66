"""A model on disk, checked and described, with no weights loaded."""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture, read_architecture
from pipeline.model.files import fetch_weights, locate, read_json, sha256, weight_files
from pipeline.model.model_config import ModelConfig
from pipeline.model.weights import check_tensors, list_tensors
from reprise_kernels.interface import Dtype

log = logging.getLogger(__name__)

_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # the hub's commit; None for a folder
    folder: Path
    architecture: Architecture
    dtype: Dtype
    end_tokens: tuple[int, ...]

    @property
    def max_context(self) -> int:
        return self.architecture.max_context

    def fingerprint(self) -> dict[str, Any]:
        """All of the model that can change a completion. Where it is kept, and under what name, cannot."""
        return {
            "weights": _hash_of(weight_files(self.folder)),
            "config": _hash_of([self.folder / "config.json"]),
            "tokenizer": _hash_of([self.folder / name for name in _TOKENIZER_FILES]),
            "chat_template": _hash_of(sorted(self.folder.glob("chat_template.*"))),
            "dtype": self.dtype,
            "end_tokens": list(self.end_tokens),
            "max_context": self.max_context,
        }


def _hash_of(files: list[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(" ".join(pool.map(sha256, filter(Path.is_file, files))).encode()).hexdigest()


def resolve(config: ModelConfig, key: str = "model.name", *, weights: bool = True) -> Checkpoint:
    """Find or download the model. What we cannot run is refused before its weights are fetched.

    Without `weights` they are not fetched or checked at all, and the result is good for the tokenizer and limits only.
    """
    folder, commit = locate(config.name, config.revision, key)
    config_json = read_json(folder / "config.json")
    try:
        architecture = read_architecture(config_json, config.max_context)
    except UsageError as error:
        raise UsageError(f"Cannot run {key}={config.name}: by its config.json, {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"{folder / 'config.json'} has a missing or malformed field: {error!r}.") from None
    stored = "bfloat16"
    if weights:
        tensors = list_tensors(fetch_weights(config.name, folder, commit, key))
        architecture = read_architecture(config_json, config.max_context, tensors)  # the names may choose a layout
        stored = check_tensors(tensors, architecture, folder)
    dtype = config.dtype
    if dtype == "auto":
        dtype = "float16" if stored == "float16" else "bfloat16"
    if weights and dtype != stored:
        log.warning("%s has %s weights, which are rounded to %s.", config.name, stored, dtype)
    ends = _end_tokens(folder, config_json, architecture.vocabulary)
    return Checkpoint(config.name, commit, folder, architecture, cast(Dtype, dtype), ends)


def _end_tokens(folder: Path, config_json: dict[str, Any], vocabulary: int) -> tuple[int, ...]:
    """Those of config.json, its text_config and generation_config.json. Nothing else is taken from the last."""
    generation = folder / "generation_config.json"
    ends = []
    text_config = config_json.get("text_config") or {}
    for source in (config_json, text_config, read_json(generation) if generation.is_file() else {}):
        if (listed := source.get("eos_token_id")) is not None:
            ends += listed if isinstance(listed, list) else [listed]
    if any(type(token) is not int or not 0 <= token < vocabulary for token in ends):
        raise UsageError(f"The eos_token_id of {folder} must be token ids below {vocabulary}, not {ends}.")
    return tuple(sorted(set(ends)))
