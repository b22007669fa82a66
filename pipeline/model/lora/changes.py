"""What an adapter's tensors do to each of a checkpoint's. It needs no torch, and refuses what does not fit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.layers.parameters import Index, Linear, Shape
from pipeline.model.lora.lora_config import MERGE_IT_YOURSELF, LoraConfig
from pipeline.model.state_dict import Entry, entries_of
from pipeline.model.tensor_files import FLOATS, StoredTensor, text_model_name

# What PEFT wrapped, which decides how the factors lie. "parameter" is one of `target_parameters`.
Kind = Literal["linear", "embedding", "parameter"]

_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
    "lora_B.bias": "added_bias",
    "token_adapter.trainable_tokens_delta": "token_rows",
}
_PREFIX, _WRAPPER = "base_model.model.", ".base_layer"
_COPY = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
_LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d+")
_ANOTHER_BASE = "It was made for another model, or is damaged."


@dataclass(frozen=True)
class Change:
    """To a tensor as transformers holds it: new values or new rows, and then what is added."""

    values: StoredTensor | None = None  # in place of the base's
    token_rows: StoredTensor | None = None  # in place of those of `tokens`
    tokens: tuple[int, ...] = ()
    a: StoredTensor | None = None  # [experts * rank, inputs]; an embedding's inputs are its tokens
    b: StoredTensor | None = None  # [outputs, rank * experts]
    added_bias: StoredTensor | None = None
    scale: float = 1.0  # of B @ A, and of the added bias
    magnitudes: StoredTensor | None = None  # DoRA's: the length of each row afterwards
    kind: Kind = "linear"


class PieceChange(NamedTuple):
    """A change, as it touches one of the checkpoint's tensors."""

    change: Change
    entry: Entry  # of the tensor that `change` describes
    where: Index  # which of that tensor's elements this one is
    source: str  # the checkpoint's tensor that it starts from: its own, or for a tied head the embedding


def with_vocabulary_of(model: Architecture, tensors: Iterable[StoredTensor]) -> Architecture:
    """A trainer that adds tokens resizes the embedding and the head, and PEFT then saves both whole."""
    (embedding,), (head,) = model.embedding.parts, model.head.parts
    for tensor in tensors:
        if _plain_name(tensor.name) in (f"{embedding}.weight", f"{head}.weight") and len(tensor.shape) == 2:
            rows = tensor.shape[0]
            return replace(
                model, embedding=Linear(model.width, {embedding: rows}), head=Linear(model.width, {head: rows})
            )
    return model


def plan_changes(
    tensors: Iterable[StoredTensor], config: LoraConfig, model: Architecture
) -> tuple[dict[str, PieceChange], bool]:
    """By the checkpoint's names; and whether the embedding can still serve as the head."""
    entries = entries_of(replace(model, tied=False))
    changes: dict[str, Change] = {}
    for tensor in _without_copies(tensors):
        if not model.passes_over(_plain_name(tensor.name)):
            name, fields = _place(tensor, config, entries)
            changes[name] = replace(changes.get(name, Change()), **fields)
    if not changes:
        raise UsageError("it has no tensor for the text model.")
    for name, change in changes.items():
        _check_complete(name, change, config)
    _check_every_layer(changes, config, entries)
    tied = model.tied and _follow_tying(changes, config, model)
    pieces = {
        piece: PieceChange(change, entries[name], index, piece)
        for name, change in changes.items()
        for piece, index in entries[name].pieces.items()
        if change != Change()
    }
    if model.tied and not tied:
        (head,), (embedding,) = model.head.shapes(), model.embedding.shapes()
        pieces[head] = PieceChange(changes[head], entries[head], (), embedding)
    return pieces, tied


def _without_copies(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    """Beside a resized embedding of `modules_to_save`, PEFT saves two more forms of it that it never reads."""
    by_name = {tensor.name: tensor for tensor in tensors}
    return [tensor for name, tensor in by_name.items() if not (_COPY.search(name) and _COPY.sub("", name) in by_name)]


def _plain_name(stored: str) -> str:
    """Without what PEFT's wrappers add to it."""
    name = stored.removeprefix(_PREFIX).replace(f".token_adapter{_WRAPPER}", "").replace(_WRAPPER, "")
    return text_model_name(name)


def _place(tensor: StoredTensor, config: LoraConfig, entries: dict[str, Entry]) -> tuple[str, dict[str, Any]]:
    """The entry that one of the adapter's tensors changes, and the fields of its `Change` that this gives."""
    suffix = next((suffix for suffix in _ROLES if tensor.name.endswith(f".{suffix}")), None)
    if suffix is None:
        name = _plain_name(tensor.name)
        _check_shape(tensor, _entry(name, tensor, entries).shape)
        return name, {"values": tensor}

    role, wrapped = _ROLES[suffix], tensor.name.removeprefix(_PREFIX).removesuffix(f".{suffix}")
    module = wrapped.replace(_WRAPPER, "")  # by PEFT's name, which the config's patterns are for
    parameter = _wrapped_parameter(module, wrapped.count(_WRAPPER), config, entries)
    name = f"{text_model_name(module)}.{parameter or ('bias' if role == 'added_bias' else 'weight')}"
    entry = _entry(name, tensor, entries)
    if role == "token_rows":
        tokens = next((ids for end, ids in config.tokens.items() if module.endswith(end)), [])
        _check_shape(tensor, (len(tokens), entry.shape[-1]))
        if any(token >= entry.shape[0] for token in tokens):
            raise UsageError(f"trainable_token_indices has ids beyond the {entry.shape[0]:,} tokens. {_ANOTHER_BASE}")
        return name, {role: tensor, "tokens": tuple(tokens)}

    target = f"{module}.{parameter}" if parameter else module
    kind: Kind = "parameter" if parameter else "embedding" if "embedding" in suffix else "linear"
    if role in ("a", "b"):
        _check_shape(tensor, _factor_shapes(name, entry, kind, config.rank_of(target))[role])
        return name, {role: tensor, "scale": config.scale_of(target), "kind": kind}
    if role == "magnitudes" and "embed_tokens" in name:
        raise UsageError(f"use_dora is not implemented for an embedding, such as {module}. {MERGE_IT_YOURSELF}")
    _check_shape(tensor, entry.shape[:1])
    return name, {role: tensor, "scale": config.scale_of(target)}


def _wrapped_parameter(module: str, depth: int, config: LoraConfig, entries: dict[str, Entry]) -> str | None:
    """The file does not name a target parameter. PEFT wraps the module once for each, the first innermost."""
    targeted = [
        parameter
        for parameter in ("weight", "gate_up_proj", "down_proj")  # in transformers' order
        if f"{text_model_name(module)}.{parameter}" in entries and _is_among(f"{module}.{parameter}", config.parameters)
    ]
    return targeted[-1 - depth] if depth < len(targeted) else None


def _is_among(name: str, ends: Iterable[str]) -> bool:
    return any(name == end or name.endswith(f".{end}") for end in ends)


def _entry(name: str, tensor: StoredTensor, entries: dict[str, Entry]) -> Entry:
    if name not in entries:
        raise UsageError(f"it has {tensor.name}, and the model has no {name}. {_ANOTHER_BASE}")
    return entries[name]


def _factor_shapes(name: str, entry: Entry, kind: Kind, rank: int) -> dict[str, Shape]:
    if len(entry.shape) != 2 and (kind, len(entry.shape)) != ("parameter", 3):
        raise UsageError(f"LoRA is not implemented for {name}, which is no matrix. {MERGE_IT_YOURSELF}")
    experts, outputs, inputs = (1, *entry.shape)[-3:]
    if entry.inputs_first or kind == "embedding":
        outputs, inputs = inputs, outputs
    return {"a": (experts * rank, inputs), "b": (outputs, rank * experts)}


def _check_shape(tensor: StoredTensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise UsageError(f"{tensor.name} has the shape {tensor.shape}, where {shape} is needed. {_ANOTHER_BASE}")
    if tensor.dtype not in FLOATS:
        raise UsageError(f"{tensor.name} is {tensor.dtype}, not {', '.join(FLOATS)}.")


def _check_complete(name: str, change: Change, config: LoraConfig) -> None:
    parts = {"lora_A": change.a, "lora_B": change.b}
    if config.dora:
        parts["lora_magnitude_vector"] = change.magnitudes
    elif change.magnitudes:
        raise UsageError(f"it has {change.magnitudes.name}, though use_dora is off. It is damaged.")
    missing = [part for part, tensor in parts.items() if tensor is None]
    if 0 < len(missing) < len(parts):
        raise UsageError(f"it lacks the {missing[0]} of {name}. It is damaged.")


def _check_every_layer(changes: dict[str, Change], config: LoraConfig, entries: dict[str, Entry]) -> None:
    """An adapter for a model of the same width and fewer layers has no tensor that does not fit."""
    targets = [target for target in config.in_every_layer if not re.search(r"\d\.", target)]  # of no one layer
    adapted = {_LAYER_NUMBER.sub("N", name) for name, change in changes.items() if change.a}
    for name in entries:
        module = name.removesuffix(".weight")
        if name not in changes and _LAYER_NUMBER.sub("N", name) in adapted and _is_among(module, targets):
            raise UsageError(f"its target_modules include {module}, for which it has no tensors. {_ANOTHER_BASE}")


def _follow_tying(changes: dict[str, Change], config: LoraConfig, model: Architecture) -> bool:
    """Give the head and the embedding of a tied model what they share in PEFT. Returns whether they stay equal."""
    pair = (*model.embedding.shapes(), *model.head.shapes())
    embedding, head = (changes.get(name, Change()) for name in pair)
    if embedding.a or head.a or head.token_rows:
        raise UsageError(
            f"it has LoRA on {pair[0] if embedding.a else pair[1]}, and the model ties its head to its embedding. "
            "That is not implemented: PEFT's merge then changes both, and is not the model that was trained. "
            "Apply it to a copy of the base with a head of its own and tie_word_embeddings=false."
        )
    # One of `modules_to_save` was trained on a copy. All else was done to the tensor that the two share.
    own = {name: changes.pop(name) for name in pair if name in changes and _is_own_copy(name, config)}
    on_embedding, on_head = (changes.get(name, Change()) for name in pair)
    shared = replace(on_embedding, values=on_embedding.values or on_head.values)
    embedding, head = (own.get(name, shared) for name in pair)
    changes.update(zip(pair, (embedding, head), strict=True))
    if embedding.values and head.values and embedding.tokens == head.tokens:
        return embedding.values.equals(head.values)
    return embedding == head


def _is_own_copy(name: str, config: LoraConfig) -> bool:
    return any(name.removesuffix(".weight").endswith(text_model_name(end)) for end in config.saved_modules)
