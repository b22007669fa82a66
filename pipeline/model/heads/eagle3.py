"""An EAGLE-3 head in the layout of the `speculators` library.

It reads the target's residual stream at several layers, and may have logits for only some of the target's tokens.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture, read_text_model
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config_json import ConfigJson
from pipeline.model.files import Source, fetch_files, read_json, weight_files
from pipeline.model.heads.draft_head import DraftHead
from pipeline.model.heads.stored_head import StoredHead
from pipeline.model.layers.concat_linear import ConcatLinear
from pipeline.model.layers.layer import Layer
from pipeline.model.layers.parameters import Linear, RMSNorm
from pipeline.model.layers.self_attention import SelfAttention
from pipeline.model.layers.token_attention import TokenAttention
from pipeline.model.tensor_files import StoredTensor, list_tensors
from pipeline.model.weights import match_tensors, reader

_LAYER_TYPES = ("llama", "qwen3")
_EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_OFFSETS = "d2t"  # for each of the head's logits, the target's token id less the logit's index
_OFFSET_DTYPES = {"I32": "<i4", "I64": "<i8"}
# How the names begin of tensors that may go unused: those for training, and those that a config can do without.
_UNUSED = ("t2d", "verifier_", _OFFSETS, _EMBEDDING, "input_norm.")


def find_eagle3(target: Checkpoint, source: Source, key: str) -> StoredHead:
    """Raises UsageError if it does not fit the target. Its weights are fetched only if the target's have been."""
    config = read_json(source.folder / "config.json")
    try:
        head = read_eagle3(config, target.architecture)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"its config.json has a missing or malformed field: {error!r}.") from None
    if not target.fetched:
        return StoredHead(head, reader([]))
    files = fetch_files(source, weight_files(source.folder), key)
    tensors = list_tensors(files)
    vocabulary = target.architecture.vocabulary
    draft_vocabulary = head.output.outputs if head.output else vocabulary
    if _EMBEDDING not in tensors or _is_targets_embedding(tensors[_EMBEDDING], target):
        head = replace(head, embedding=None)
    if _OUTPUT not in tensors and draft_vocabulary == vocabulary:
        head = replace(head, output=None)
    match_tensors(tensors, head.shapes(), lambda name: name.startswith(_UNUSED), None, source.folder)
    token_ids = _token_ids(tensors, draft_vocabulary, vocabulary) if draft_vocabulary < vocabulary else None
    return StoredHead(head, reader(files), token_ids)


def verifier_of(source: Source) -> str | None:
    """The name of the model that it was trained for, if it says."""
    value: Any = read_json(source.folder / "config.json")
    for field in ("speculators_config", "verifier", "name_or_path"):
        value = value.get(field) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None


def read_eagle3(fields: Mapping[str, Any], target: Architecture) -> DraftHead:
    """From its config.json, as if it stored an embedding and an output head of its own."""
    config = ConfigJson(fields)
    _check_kind(config)
    model = _read_layers(ConfigJson(config["transformer_layer_config"]), target.max_context)
    _check_target(config, model, target)
    draft_vocabulary = config.size("draft_vocab_size", target.vocabulary)
    if draft_vocabulary > target.vocabulary:
        raise UsageError(
            f"its draft_vocab_size is {draft_vocabulary}, more than the target's {target.vocabulary} tokens."
        )
    aux_layers = _aux_layers(config, len(target.layers))
    return DraftHead(
        layers=(_first_layer(model.layers[0]), *model.layers[1:]),
        prefix="",
        final_norm=RMSNorm("norm", model.width),
        eps=model.eps,
        aux_layers=aux_layers,
        aux_projection=_aux_projection(config, len(aux_layers), model),
        norms_residual=bool(config.get("norm_before_residual")),
        feeds_back_normed=bool(config.get("norm_output")),
        embedding=Linear(model.width, {"embed_tokens": target.vocabulary}),
        output=Linear(model.width, {"lm_head": draft_vocabulary}),
    )


def _check_kind(config: ConfigJson) -> None:
    kind = config.get("speculators_model_type")
    if kind is None:
        raise UsageError(
            "its config.json has no speculators_model_type, so it is not in the layout of speculators. "
            "`speculators convert` rewrites an EAGLE-3 checkpoint of another layout."
        )
    if kind != "eagle3":
        raise UsageError(f"its speculators_model_type is {kind!r}, and only 'eagle3' is implemented.")
    if config.get("quantization_config"):
        raise UsageError("it is quantised, which is not implemented for a head. Use its 16-bit form.")


def _read_layers(config: ConfigJson, context: int) -> Architecture:
    """Its layers as a model of their own, with the target's context even if the head was trained on a shorter one."""
    if config.get("model_type") not in _LAYER_TYPES:
        kinds = " and ".join(_LAYER_TYPES)
        raise UsageError(f"its layers' model_type {config.get('model_type')!r} is not implemented; {kinds} are.")
    trained = config.size("max_position_embeddings", context)
    if trained < context:
        config = ConfigJson({"original_max_position_embeddings": trained, **config, "max_position_embeddings": context})
    return read_text_model({"max_position_embeddings": context} | config, context, ())


def _check_target(config: ConfigJson, model: Architecture, target: Architecture) -> None:
    sizes = (
        ("hidden size", config.size("target_hidden_size", model.width), target.width),
        ("vocabulary", model.vocabulary, target.vocabulary),
    )
    for name, expected, found in sizes:
        if expected != found:
            raise UsageError(f"it was made for a target with a {name} of {expected}, and this one has {found}.")
    if model.width != target.width:
        raise UsageError(
            f"its hidden_size ({model.width}) is not its target's ({target.width}), which is not implemented."
        )


def _aux_layers(config: ConfigJson, layers: int) -> tuple[int, ...]:
    """In ascending order, which is how vLLM hands them to training."""
    field = "eagle_aux_hidden_state_layer_ids"
    ids = config.get(field) or [2, layers // 2, layers - 3]
    if len(set(ids)) < len(ids) or not all(type(index) is int and 0 <= index <= layers for index in ids):
        raise UsageError(
            f"it reads the target's layers {ids} ({field}, or its default). They must differ, "
            f"and lie from 0 to {layers}, the number of layers that this target has."
        )
    return tuple(sorted(ids))


def _aux_projection(config: ConfigJson, count: int, model: Architecture) -> ConcatLinear:
    norms: tuple[RMSNorm | None, ...] = (None,)
    if config.get("norm_before_fc") and config.get("fc_norm"):
        raise UsageError("it sets both norm_before_fc and fc_norm, which exclude each other.")
    if config.get("norm_before_fc"):
        norms = (RMSNorm("input_norm", count * model.width),)
    elif config.get("fc_norm"):
        norms = tuple(RMSNorm(f"fc_norm.{index}", model.width) for index in range(count))
    return ConcatLinear(Linear(count * model.width, {"fc": model.width}), norms, model.eps)


def _first_layer(plain: Layer) -> Layer:
    """Its `input_layernorm` is for the token's embedding, and the hidden state has a norm of its own."""
    assert isinstance(plain.mixer, SelfAttention)
    hidden_norm = replace(plain.mixer_norm, name="hidden_norm")
    return replace(plain, mixer_norm=hidden_norm, mixer=TokenAttention(plain.mixer, plain.mixer_norm))


def _is_targets_embedding(stored: StoredTensor, target: Checkpoint) -> bool:
    """Most heads store a copy of it, which need not take memory twice."""
    (name,) = target.architecture.embedding.shapes()
    theirs = list_tensors(weight_files(target.model_folder)).get(name)
    return theirs is not None and stored.equals(theirs)


def _token_ids(tensors: Mapping[str, StoredTensor], count: int, vocabulary: int) -> np.ndarray:
    stored = tensors.get(_OFFSETS)
    if stored is None or stored.shape != (count,) or stored.dtype not in _OFFSET_DTYPES:
        raise UsageError(
            f"it needs a tensor {_OFFSETS} of {count} integers, one for each token of its draft vocabulary."
        )
    ids = np.arange(count) + np.frombuffer(b"".join(stored.chunks()), _OFFSET_DTYPES[stored.dtype])
    if ids.min() < 0 or ids.max() >= vocabulary or len(np.unique(ids)) < count:
        raise UsageError(f"its {_OFFSETS} does not lead to {count} different tokens among the target's {vocabulary}.")
    return ids
