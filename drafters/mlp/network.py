"""The speculator's weights and arithmetic: a chain of stages, each of which takes a state and a token."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from drafters.mlp.speculator_config import SpeculatorConfig
from drafters.protocol import DrafterError

_EPSILON = 1e-6


class Stage(NamedTuple):
    embedding: Tensor
    projection: Tensor
    gain: Tensor
    shift: Tensor
    head: Tensor


def _normed(states: Tensor) -> Tensor:
    return functional.rms_norm(states.float(), states.shape[-1:], eps=_EPSILON).to(states.dtype)


class Speculator:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.config = config = SpeculatorConfig.read(folder)
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        with ExitStack() as files:
            read = _open_weights(folder, files)

            @cache  # tied weights are held once
            def weight(name: str, *shape: int) -> Tensor:
                return read(name, shape).to(device, self.dtype)

            self.stages = []
            for i in range(config.stages):
                # The first projection takes the target's state, so tying leaves it apart.
                shared, projection = (0, min(i, 1)) if config.tied else (i, i)
                inner, before = config.inner_size, config.inner_size if i else config.hidden_size
                stage = Stage(
                    embedding=weight(f"emb.{shared}.weight", config.vocabulary, inner),
                    projection=weight(f"proj.{projection}.weight", inner, before),
                    gain=weight(f"ln.{shared}.weight", inner),
                    shift=weight(f"ln.{shared}.bias", inner),
                    head=weight(f"head.{shared}.weight", config.vocabulary, inner),
                )
                self.stages.append(stage)
        # As in training, the target's state keeps half of the variance after the last stage.
        kept = 0.5 ** (1 / config.stages)
        self._state_weight, self._token_weight = math.sqrt(kept), math.sqrt((1 - kept) * config.inner_size / 2)

    def first_state(self, hidden: Tensor) -> Tensor:
        return _normed(hidden) / math.sqrt(2) if self.config.scale_input else hidden

    def advance(self, stage: Stage, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The next states, and the logits of the tokens after `tokens`."""
        mixed = functional.linear(states, stage.projection) * self._state_weight
        mixed += stage.embedding[tokens] * self._token_weight
        states = functional.gelu(_normed(mixed) * stage.gain + stage.shift)
        return states, functional.linear(states, stage.head).float()


def _open_weights(folder: Path, files: ExitStack) -> Callable[[str, tuple[int, ...]], Tensor]:
    sources: dict[str, tuple[Any, str]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise DrafterError(f"Cannot read {path}: {error}. Fetch the speculator again.") from None
        sources |= {name.removeprefix("speculator."): (file, name) for name in file.keys()}  # noqa: SIM118
    if not sources:
        raise DrafterError(f"{folder} has no weights in a .safetensors file. Convert them: no other format is read.")

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in sources:
            raise DrafterError(f"The speculator in {folder} lacks {name}, which its config.json calls for.")
        file, stored = sources[name]
        tensor: Tensor = file.get_tensor(stored)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise DrafterError(
                f"{stored} in {folder} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                f"and config.json calls for floats of shape {shape}."
            )
        return tensor

    return read
