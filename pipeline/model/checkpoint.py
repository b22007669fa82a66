"""A model on disk, checked and described, with no weights loaded."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture, read_architecture
from pipeline.model.files import TOOL_TEMPLATE, fetch_weights, hash_of, read_json, weight_files
from pipeline.model.layers.parameters import Shape
from pipeline.model.lora.adapter import Adapter, adapter_file_in, locate_base_and_adapter
from pipeline.model.lora.changes import PieceChange, with_vocabulary_of
from pipeline.model.model_config import ModelConfig
from pipeline.model.quantization.format import Format, StoredMatrix
from pipeline.model.quantization.methods import REMEDY, read_quantization
from pipeline.model.quantization.scheme import ROUNDED
from pipeline.model.tensor_files import list_tensors
from pipeline.model.tokenizer import end_token_of
from pipeline.model.weights import Weights, check_tensors, has_own_head, reader, stored_dtype
from pipeline.rules import CURRENT_RULES, Rules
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
MTP_PREFIX = "mtp."  # of the tensors of a multi-token prediction head
_MODELOPT_FILE = "hf_quant_config.json"  # where ModelOpt says what config.json may not


@dataclass(frozen=True)
class Checkpoint:
    name: str  # under an adapter, this and the revision are its base's
    revision: str | None  # the hub's commit; None for a folder
    folder: Path  # of its tokenizer and chat template: an adapter's, if that has them
    architecture: Architecture
    dtype: Dtype
    end_tokens: tuple[int, ...]
    rules: Rules = CURRENT_RULES  # that it was read under, and that its engine follows
    untied: bool = False  # its stored head is used, though config.json ties the head to the embedding
    ignored: tuple[str, ...] = ()  # in words, what today's rules would not ignore
    exact: bool = False  # it runs the numerics exact-1
    quantization: Format | None = None
    quantized: Mapping[str, StoredMatrix] = field(default_factory=dict, repr=False)  # by the weight's name
    adapter: Adapter | None = None
    adapter_changes: Mapping[str, PieceChange] = field(default_factory=dict, repr=False)  # by the weight's name
    base_folder: Path | None = None  # under an adapter
    fetched: bool = True  # its weights are here, and have been checked
    stores_mtp: bool = False  # they include a prediction head

    @property
    def model_folder(self) -> Path:
        """Of its config.json and its weights."""
        return self.base_folder or self.folder

    @property
    def max_context(self) -> int:
        return self.architecture.max_context

    @property
    def has_integers(self) -> bool:
        """Then it is `exact` whatever `model.quantize` says."""
        return self.quantization is not None and self.quantization.has_integers

    @property
    def weight_bytes(self) -> int:
        """Of the matrices, on a device."""
        return sum(self.bytes_of(name, shape) for name, shape in self.architecture.shapes().items() if len(shape) > 1)

    def bytes_of(self, name: str, shape: Shape) -> int:
        """Of one matrix or stack of experts, on a device."""
        matrix = self.quantized.get(name)
        if matrix and not (self.exact and matrix.scheme.kind == "fp8"):
            return matrix.device_bytes
        return ROUNDED.device_bytes(math.prod(shape[:-1]), shape[-1], 4) if self.exact else 2 * math.prod(shape)

    def describe_weights(self) -> str:
        return self._describe_storage() + (f", merged with {self.adapter}" if self.adapter else "")

    def _describe_storage(self) -> str:
        if self.has_integers:
            return f"{self.quantization} weights, and any that are not integers rounded to int8"
        stored = self.quantization if self.quantization and self.quantization.schemes else None
        if self.exact:
            return f"{stored or '16-bit'} weights rounded to int8"
        return f"{stored or self.dtype} weights"

    def reader(self) -> Weights:
        base = reader(weight_files(self.model_folder), self.quantization)
        if not self.adapter:
            return base
        from pipeline.model.lora.merging import merged  # it imports torch, which the driver does not

        return merged(base, self.adapter_changes)

    def fingerprint(self) -> dict[str, Any]:
        """All of the model that can change a completion. Where it is kept, and under what name, cannot."""
        templates = sorted(self.folder.glob("chat_template.*"))
        if self.rules.whole_chats:
            templates.append(self.folder / TOOL_TEMPLATE)
        return {
            "weights": hash_of(weight_files(self.model_folder)),
            "config": hash_of([self.model_folder / "config.json"]),
            "tokenizer": hash_of([self.folder / name for name in _TOKENIZER_FILES]),
            "chat_template": hash_of(templates),
            "dtype": self.dtype,
            "end_tokens": list(self.end_tokens),
            "max_context": self.max_context,
            **({"untied": True} if self.untied else {}),
            **({"quantize": "int8"} if self.exact and not self.has_integers else {}),
            **({"adapter": self.adapter.sha256()} if self.adapter else {}),
        }

    def warn_of_old_rules(self) -> None:
        if self.ignored:
            log.warning(
                "This run keeps the rules that it began under, which ignore %s of %s. A new output.dir does not.",
                " and ".join(self.ignored),
                self.name,
            )


def resolve(
    config: ModelConfig, key: str = "model.name", *, weights: bool = True, rules: Rules = CURRENT_RULES
) -> Checkpoint:
    """Find or download the model. What we cannot run is refused before its weights are fetched.

    Without `weights` they are not fetched or checked at all, and the result is good for the tokenizer and limits only.
    """
    base, adapter = locate_base_and_adapter(config, key, rules)
    name, folder, commit = base
    ignored = ["the adapter"] if adapter_file_in(folder) and not rules.refuse_adapters else []
    config_json = read_json(folder / "config.json")
    try:
        architecture = read_architecture(config_json, config.max_context)
        quantization = read_quantization(config_json, architecture)
    except UsageError as error:
        raise UsageError(f"Cannot run {key}={name}: by its config.json, {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"{folder / 'config.json'} has a missing or malformed field: {error!r}.") from None
    if not quantization:
        _refuse_modelopt(folder, f"{key}={name}")
    stored, untied, quantized, stores_mtp = "bfloat16", False, {}, False
    if weights:
        tensors = list_tensors(fetch_weights(name, folder, commit, key))
        names = quantization.weight_names(tensors) if quantization else tensors
        architecture = read_architecture(config_json, config.max_context, names)  # the names may choose a layout
        if architecture.tied and has_own_head(tensors, architecture, quantization):
            if rules.use_stored_head:
                architecture, untied = replace(architecture, tied=False), True
            else:
                ignored.append("the stored lm_head")
        quantized = check_tensors(tensors, architecture, quantization, folder)
        stored = stored_dtype(tensors, architecture)
        stores_mtp = any(name.startswith(MTP_PREFIX) for name in tensors)
    dtype = config.dtype
    if dtype == "auto":
        dtype = "float16" if stored == "float16" else "bfloat16"
    if weights and dtype != stored:
        log.warning("%s has %s weights, which are rounded to %s.", name, stored, dtype)
    changes: dict[str, PieceChange] = {}
    if adapter and weights:
        architecture, changes = adapter.fit(architecture, name, quantized)
        adapter.check_base(base)
    elif adapter:  # its tensors are fetched even so, as they may add tokens
        architecture = with_vocabulary_of(architecture, adapter.tensors())
    tokenizer_folder = adapter.source.folder if adapter and adapter.has_tokenizer else folder
    ends = _end_tokens(folder, config_json, architecture.vocabulary)
    own_end = end_token_of(tokenizer_folder)
    if own_end is not None and own_end not in ends and own_end < architecture.vocabulary:
        if rules.stop_at_tokenizer_end:
            ends = tuple(sorted([*ends, own_end]))
        else:
            ignored.append("the tokenizer's end token")
    return Checkpoint(
        name=name,
        revision=commit,
        folder=tokenizer_folder,
        architecture=architecture,
        dtype=cast(Dtype, dtype),
        end_tokens=ends,
        rules=rules,
        untied=untied,
        ignored=tuple(ignored),
        exact=config.quantize == "int8" or (quantization is not None and quantization.has_integers),
        quantization=quantization,
        quantized=quantized,
        adapter=adapter,
        adapter_changes=changes,
        base_folder=folder if adapter else None,
        fetched=weights,
        stores_mtp=stores_mtp,
    )


def _refuse_modelopt(folder: Path, model: str) -> None:
    fields = read_json(folder / _MODELOPT_FILE).get("quantization") if (folder / _MODELOPT_FILE).is_file() else None
    if isinstance(fields, dict) and (scheme := fields.get("quant_algo")):
        raise UsageError(
            f"Cannot run {model}: by its {_MODELOPT_FILE}, ModelOpt's {scheme} is not implemented. {REMEDY}"
        )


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
