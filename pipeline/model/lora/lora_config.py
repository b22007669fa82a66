"""An adapter's adapter_config.json. Each option is followed, is known to change nothing, or is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UsageError, require

MERGE_IT_YOURSELF = "Merge it with PEFT's merge_and_unload(), and run the model that this saves."

# They say which modules have tensors in the file, or how those were trained. The tensors are all that a merge needs.
NO_EFFECT = frozenset(
    {
        "astra_config",
        "auto_mapping",
        "bias",
        "corda_config",
        "ensure_weight_tying",
        "eva_config",
        "fan_in_fan_out",  # PEFT turns it off for the nn.Linear that all our families have
        "inference_mode",
        "loftq_config",
        "lora_bias",
        "lora_dropout",
        "lora_ga_config",
        "layers_pattern",
        "megatron_core",
        "merge_weights",
        "peft_version",
        "qalora_group_size",
        "runtime_config",
    }
)
# The other values of `init_lora_weights`, such as pissa, olora and loftq, change the base's own weights too.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraConfig:
    base: str | None  # the hub id or folder that it was trained on
    base_revision: str | None
    rank: int
    alpha: float
    ranks: dict[str, int]  # by a pattern for a module's name; the first that matches counts
    alphas: dict[str, float]
    rank_stabilised: bool  # rsLoRA
    dora: bool
    saved_modules: list[str]  # how the names end of modules that were trained whole, each on a copy of its own
    parameters: list[str]  # how the names end of tensors that have LoRA though they are no module's, such as experts
    tokens: dict[str, list[int]]  # the rows that were trained, by how their module's name ends
    in_every_layer: list[str]  # how the names end of modules that have LoRA wherever the base has them

    def rank_of(self, target: str) -> int:
        return _by_pattern(self.ranks, target, self.rank)

    def scale_of(self, target: str) -> float:
        """The factor of B @ A."""
        rank = self.rank_of(target)
        return _by_pattern(self.alphas, target, self.alpha) / (math.sqrt(rank) if self.rank_stabilised else rank)


def _by_pattern(values: Mapping[str, Any], target: str, default: Any) -> Any:
    """As in PEFT, a pattern must match the end of the name, from its start or from a dot."""
    return next((value for pattern, value in values.items() if re.match(rf"(.*\.)?({pattern})$", target)), default)


def read_lora_config(config: Mapping[str, Any]) -> LoraConfig:
    """Raises UsageError, naming the field. One that is left out has PEFT's default."""
    fields = dict(config)  # each is taken out as it is read
    _check_kind(fields.pop("peft_type", None), fields.pop("task_type", None), fields.pop("init_lora_weights", None))
    targets = fields.pop("target_modules", None)
    excluded, layers = fields.pop("exclude_modules", None), fields.pop("layers_to_transform", None)
    everywhere = isinstance(targets, list) and not excluded and layers in (None, [])
    lora = LoraConfig(
        base=_text(fields, "base_model_name_or_path"),
        base_revision=_text(fields, "revision"),
        rank=_rank("r", fields.pop("r", 8)),
        alpha=_alpha("lora_alpha", fields.pop("lora_alpha", 8)),
        ranks={key: _rank("A rank_pattern", value) for key, value in _patterns(fields, "rank_pattern").items()},
        alphas={key: _alpha("An alpha_pattern", value) for key, value in _patterns(fields, "alpha_pattern").items()},
        rank_stabilised=bool(fields.pop("use_rslora", False)),
        dora=bool(fields.pop("use_dora", False)),
        saved_modules=_names("modules_to_save", fields.pop("modules_to_save", None)),
        parameters=_names("target_parameters", fields.pop("target_parameters", None)),
        tokens=_tokens(fields.pop("trainable_token_indices", None)),
        in_every_layer=_names("target_modules", targets) if everywhere else [],
    )
    for name, value in fields.items():
        if value and name not in NO_EFFECT:
            raise UsageError(f"{name}={value!r:.80} is not implemented. {MERGE_IT_YOURSELF}")
    return lora


def _check_kind(method: Any, task: Any, start: Any) -> None:
    if method != "LORA":
        raise UsageError(f"peft_type={method!r} is not implemented; 'LORA' is. {MERGE_IT_YOURSELF}")
    if task not in (None, "CAUSAL_LM"):
        raise UsageError(f"task_type={task!r} is not implemented; 'CAUSAL_LM' is.")
    if start not in _PLAIN_STARTS:
        raise UsageError(
            f"init_lora_weights={start!r} is not implemented, as it changes the base's weights. {MERGE_IT_YOURSELF}"
        )


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.pop(name, None)
    require(value is None or isinstance(value, str), name, value, "text")
    return value or None


def _rank(name: str, value: Any) -> int:
    require(type(value) is int and value > 0, name, value, "a positive integer")
    return int(value)


def _alpha(name: str, value: Any) -> float:
    require(type(value) in (int, float) and math.isfinite(value), name, value, "a number")
    return float(value)


def _names(name: str, value: Any) -> list[str]:
    """Sorted, since PEFT saves a set in any order."""
    names = value or []
    require(isinstance(names, list) and all(isinstance(one, str) for one in names), name, value, "a list of names")
    return sorted(names)


def _patterns(fields: dict[str, Any], name: str) -> dict[str, Any]:
    patterns = fields.pop(name, None) or {}
    require(isinstance(patterns, dict), name, patterns, "an object")
    for pattern in patterns:
        try:
            re.compile(f"({pattern})")
        except re.error as error:
            raise UsageError(f"{pattern!r} in {name} is no regular expression: {error}.") from None
    return patterns


def _tokens(value: Any) -> dict[str, list[int]]:
    """A plain list is the input embedding's."""
    tokens = value if isinstance(value, dict) else {"embed_tokens": value or []}
    for ids in tokens.values():
        are_ids = isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)
        require(are_ids and len(set(ids)) == len(ids), "trainable_token_indices", value, "lists of distinct token ids")
    return tokens
