"""The multi-token prediction head that Qwen3.5 checkpoints carry under `mtp.`.

It is one layer of the model's own kind, with full attention, and shares the model's embedding and output head.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pipeline.errors import UsageError
from pipeline.model import multimodal
from pipeline.model.architecture import read_text_model
from pipeline.model.checkpoint import MTP_PREFIX, Checkpoint
from pipeline.model.families import find_family
from pipeline.model.families.llama import FULL
from pipeline.model.files import read_json, weight_files
from pipeline.model.heads.draft_head import DraftHead
from pipeline.model.heads.stored_head import StoredHead
from pipeline.model.layers.concat_linear import ConcatLinear
from pipeline.model.layers.parameters import Linear
from pipeline.model.tensor_files import list_tensors
from pipeline.model.weights import match_tensors, reader

_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")


def find_mtp(target: Checkpoint) -> StoredHead:
    """Raises UsageError if it has none. Before its weights are fetched, only its config.json is checked."""
    folder, quantization = target.model_folder, target.quantization
    config = read_json(folder / "config.json")
    head = read_mtp(config, target.max_context)
    if not target.fetched:
        return StoredHead(head, reader([]))
    if not target.stores_mtp:
        raise UsageError(
            f"its weights have no prediction head: no tensor's name begins with {MTP_PREFIX!r}. "
            "transformers leaves the head out when it saves a model, and so do many quantisers."
        )
    files = weight_files(folder)
    tensors = {name: stored for name, stored in list_tensors(files).items() if name.startswith(MTP_PREFIX)}
    head = read_mtp(config, target.max_context, quantization.weight_names(tensors) if quantization else tensors)
    match_tensors(tensors, head.shapes(), lambda name: False, quantization, folder)
    return StoredHead(head, reader(files, quantization))


def read_mtp(config: Mapping[str, Any], max_context: int | None, tensors: Collection[str] = ()) -> DraftHead:
    """From the target's config.json. The names of its tensors say how the head's experts are stored."""
    family = find_family(config["model_type"])(config, max_context)
    text = family.text_config() if isinstance(family, multimodal.Family) else dict(config)
    if text["model_type"] not in _MODEL_TYPES:
        raise UsageError(f"its model_type is {config['model_type']}, and only Qwen3.5 has a prediction head.")
    if (layers := text.get("mtp_num_hidden_layers", 1)) != 1:
        raise UsageError(f"it has mtp_num_hidden_layers={layers!r}, and a prediction head needs exactly 1.")
    # The head's experts may be stored otherwise than the model's.
    own_names = [f"model.{name.removeprefix(MTP_PREFIX)}" for name in tensors if name.startswith(MTP_PREFIX)]
    model = read_text_model(text | {"num_hidden_layers": 1, "layer_types": [FULL]}, max_context, own_names)
    final_norm, embedding_norm, hidden_norm = (
        replace(model.final_norm, name=MTP_PREFIX + name)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    )
    fc = Linear(2 * model.width, {f"{MTP_PREFIX}fc": model.width})
    return DraftHead(
        layers=model.layers,
        prefix=MTP_PREFIX,
        final_norm=final_norm,
        eps=model.eps,
        entry=ConcatLinear(fc, (embedding_norm, hidden_norm), model.eps),
    )
