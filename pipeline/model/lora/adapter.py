"""An adapter on disk, and the base model that goes with it."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.files import Source, fetch_files, hash_of, is_hub_id, locate, read_json, weight_files
from pipeline.model.lora.changes import PieceChange, plan_changes, with_vocabulary_of
from pipeline.model.lora.lora_config import LoraConfig, read_lora_config
from pipeline.model.model_config import ModelConfig
from pipeline.model.tensor_files import StoredTensor, list_tensors
from pipeline.rules import Rules

log = logging.getLogger(__name__)

_KEY = "model.adapter"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# What a copy of a hub model may add to its name: Meta's own prefix, and the forms that QLoRA trains on.
_NAME_OF_A_COPY = re.compile(r"^meta-|(-unsloth)?-bnb-[48]bit$|-bf16$")
_IF_IT_FITS = f"If it is meant for this model all the same, set base_model_name_or_path to null in its {_CONFIG}."


@dataclass(frozen=True)
class Adapter:
    source: Source
    config: LoraConfig

    def __str__(self) -> str:
        return f"the adapter {self.source.name}"

    @property
    def address(self) -> str:
        """The `model.adapter` that gives this same adapter at any later time, and from any working folder."""
        name, folder, commit = self.source
        return f"{name}@{commit}" if commit else str(folder)

    @property
    def has_tokenizer(self) -> bool:
        """A trainer saves it there, with any tokens and the chat template that it has added."""
        folder = self.source.folder
        return (folder / "tokenizer_config.json").is_file() and any((folder / name).is_file() for name in _VOCABULARIES)

    def tensors(self) -> list[StoredTensor]:
        """They are downloaded if they are not here yet."""
        return list(list_tensors(fetch_files(self.source, [self.source.folder / _WEIGHTS], _KEY)).values())

    def sha256(self) -> str:
        """Of its tensors, and of the options that say what they mean. Stored runs have it in their identity."""
        lora = self.config
        scales = [lora.rank, lora.alpha, lora.ranks, lora.alphas, lora.rank_stabilised]
        targets = [lora.saved_modules, lora.parameters, lora.tokens]
        tensors = hash_of([self.source.folder / _WEIGHTS])
        return hashlib.sha256(json.dumps([tensors, scales, targets]).encode()).hexdigest()

    def fit(
        self, base: Architecture, name: str, quantized: Collection[str]
    ) -> tuple[Architecture, dict[str, PieceChange]]:
        """The model as the adapter leaves it, which may have more tokens or a head of its own; and what changes."""
        tensors = self.tensors()
        try:
            model = with_vocabulary_of(base, tensors)
            changes, tied = plan_changes(tensors, self.config, model)
            model = replace(model, tied=tied)
            if model.vocabulary != base.vocabulary:
                self._check_resized(model, base, changes)
            if packed := next((piece.source for piece in changes.values() if piece.source in quantized), None):
                raise UsageError(
                    f"it changes {packed}, which is quantised. Use the base's 16-bit form; "
                    "model.quantize=int8 rounds the weights after the merge."
                )
        except UsageError as error:
            raise UsageError(f"Cannot apply {self} to {name}: {error}") from None
        return model, changes

    def _check_resized(self, model: Architecture, base: Architecture, changes: dict[str, PieceChange]) -> None:
        sizes = f"it has {model.vocabulary:,} tokens, and the model {base.vocabulary:,}"
        if not self.has_tokenizer:
            raise UsageError(f"{sizes}. If tokens were added in training, save that tokenizer beside the adapter.")
        if model.shared:
            raise UsageError(f"{sizes}, which is not implemented with per-layer embeddings.")
        for name in model.embedding.shapes() | ({} if model.tied else model.head.shapes()):
            if name not in changes or changes[name].change.values is None:
                raise UsageError(f"{sizes}, but it lacks {name}. Save it with save_embedding_layers=True.")

    def check_base(self, base: Source) -> None:
        """Refuse a base that is known to be another than the adapter's own. Its weights must have been fetched."""
        named = self.config.base
        if named is None:
            return
        folder = Path(named)
        problem = f"Cannot apply {self} to {base.name}: it was trained on {named}"
        if _has_weights(folder):
            if folder.resolve() != base.folder and hash_of(weight_files(folder)) != hash_of(weight_files(base.folder)):
                raise UsageError(f"{problem}, which has other weights. {_IF_IT_FITS}")
        elif _short_name(named) != _short_name(base.name):
            if base.commit and is_hub_id(named):
                raise UsageError(f"{problem}. Make that model.name. {_IF_IT_FITS}")
            log.warning("Only the shapes show that %s fits %s. It was trained on %s.", self, base.name, named)


def _short_name(name: str) -> str:
    return _NAME_OF_A_COPY.sub("", Path(name).name.casefold())


def _has_weights(folder: Path) -> bool:
    return folder.is_dir() and any(map(Path.is_file, weight_files(folder)))


def adapter_file_in(folder: Path) -> str | None:
    return next((name for name in (_WEIGHTS, "adapter_model.bin", _CONFIG) if (folder / name).is_file()), None)


def locate_base_and_adapter(config: ModelConfig, key: str, rules: Rules) -> tuple[Source, Adapter | None]:
    """`config.name` is the base, or else an adapter that names its base. `key` is what messages call it."""
    named = Source(config.name, *locate(config.name, config.revision, key))
    adapter = _read_adapter(_locate_adapter(config.adapter), _KEY) if config.adapter else None
    if not rules.refuse_adapters:
        return named, adapter
    # Whether a hub repository has weights too is not known before they are fetched, so there the adapter counts.
    if adapter is None and adapter_file_in(named.folder) and (named.commit or not _has_weights(named.folder)):
        adapter = _read_adapter(named, key)
        named = _locate_base(adapter)
    if found := adapter_file_in(named.folder):
        is_its_own_base = adapter and adapter.source.folder == named.folder and (named.folder / "config.json").is_file()
        if not is_its_own_base:
            raise UsageError(
                f"{named.name} has {found}, so it cannot be taken for a base model. Set {key} to one that has no "
                f"adapter in it. If it has the base's weights too, and not merged ones, set {_KEY} to it as well."
            )
    return named, adapter


def _locate_adapter(address: str) -> Source:
    """A folder, a hub id, or a hub id and a revision after an @."""
    name, _, revision = (address, "", "") if Path(address).expanduser().is_dir() else address.partition("@")
    return Source(name, *locate(name, revision or None, _KEY))


def _read_adapter(source: Source, key: str) -> Adapter:
    if not (source.folder / _CONFIG).is_file():
        raise UsageError(f"{key}={source.name} has no {_CONFIG}. Name what a PEFT model's save_pretrained() wrote.")
    fields = read_json(source.folder / _CONFIG)
    try:
        return Adapter(source, read_lora_config(fields))
    except UsageError as error:
        raise UsageError(f"Cannot apply {key}={source.name}: in its {_CONFIG}, {error}") from None


def _locate_base(adapter: Adapter) -> Source:
    name, revision = adapter.config.base, adapter.config.base_revision
    remedy = f"Set model.name to its base, and {_KEY}={adapter.source.name}."
    if name is None:
        raise UsageError(f"The {_CONFIG} of {adapter} names no base_model_name_or_path. {remedy}")
    try:
        is_folder = Path(name).expanduser().is_dir()
        return Source(name, *locate(name, None if is_folder else revision, "base_model_name_or_path"))
    except UsageError as error:
        raise UsageError(f"Cannot find the base of {adapter}: {error} {remedy}") from None


def moved_to(config: ModelConfig, place: str, key: str) -> ModelConfig:
    """A run's model, of which the base or the adapter is now at `place`: whichever of the two is found there."""
    if config.adapter:
        folder, _ = locate(place, None, key)
        if adapter_file_in(folder) and not _has_weights(folder):
            return replace(config, adapter=place)
    return replace(config, name=place, revision=None)


def tokenizer_folder(config: ModelConfig) -> Path:
    """Of a run's model, without the checks that running it needs."""
    if config.adapter and (adapter := _read_adapter(_locate_adapter(config.adapter), _KEY)).has_tokenizer:
        return adapter.source.folder
    return locate(config.name, config.revision, "model.name")[0]
