"""A speculator's config.json."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from drafters.protocol import DrafterError


@dataclass(frozen=True)
class SpeculatorConfig:
    vocabulary: int
    hidden_size: int  # the target's
    inner_size: int
    stages: int
    tied: bool
    scale_input: bool

    @staticmethod
    def read(folder: Path) -> SpeculatorConfig:
        path = folder / "config.json"
        remedy = "Set drafter.name to an MLP speculator, such as ibm-fms/llama3-8b-accelerator."
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise DrafterError(f"Cannot read {path}: {error}. {remedy}") from None
        kind = values.get("model_type") if isinstance(values, dict) else None
        if kind != "mlp_speculator":
            raise DrafterError(f"{path} has the model_type {kind!r}, not 'mlp_speculator'. {remedy}")

        def size(key: str, default: int | None = None) -> int:
            value = values.get(key) or default
            if type(value) is not int or value < 1:
                raise DrafterError(f"{key} in {path} must be a positive integer, not {values.get(key)!r}.")
            return value

        def flag(key: str) -> bool:
            value = values.get(key, False)
            if not isinstance(value, bool):
                raise DrafterError(f"{key} in {path} must be true or false, not {value!r}.")
            return value

        hidden_size = size("emb_dim")
        return SpeculatorConfig(
            vocabulary=size("vocab_size"),
            hidden_size=hidden_size,
            inner_size=size("inner_dim", hidden_size),
            stages=size("n_predict"),
            tied=flag("tie_weights"),
            scale_input=flag("scale_input"),
        )


def check(folder: Path, hidden_size: int, vocabulary: int) -> None:
    """Raise DrafterError unless the speculator in `folder` was made for a model of these sizes."""
    config = SpeculatorConfig.read(folder)
    for what, its, models in (
        ("hidden size", config.hidden_size, hidden_size),
        ("vocabulary", config.vocabulary, vocabulary),
    ):
        if its != models:
            raise DrafterError(
                f"The speculator in {folder} is for a {what} of {its}, and the model's is {models}. "
                "Set drafter.name to a speculator that was trained for this model."
            )
