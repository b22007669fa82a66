"""A model of any shape that needs neither the disk nor the network."""

from __future__ import annotations

import gc
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.gpu.random_quantized import STORAGES, random_quantized
from pipeline.engine.build import assemble
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.model.architecture import read_architecture
from pipeline.model.checkpoint import Checkpoint
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.quantized import Quantized, Weight


class RandomModel:
    """Its weights are drawn on the device, each from its name, and its tokens are the words w0, w1 and so on."""

    def __init__(self, config: dict[str, Any], device: torch.device, context: int) -> None:
        self._config, self._device = config, device
        self.architecture = read_architecture(config, context)
        self.checkpoint = Checkpoint("random weights", None, Path(), self.architecture, "bfloat16", (0,))
        words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(self.architecture.vocabulary)}, "w1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    def weights(self, name: str, shape: tuple[int, ...]) -> Tensor:
        seed = zlib.crc32(name.encode())
        generator = None if self._device.type == "meta" else torch.Generator(self._device).manual_seed(seed)
        values = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=self._device)
        return values.mul_(0.1).add_(1) if "norm" in name else values.mul_(shape[-1] ** -0.5)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight | Iterator[Quantized]:
        return self.weights(name, shape)

    def engine(self, gpu: Gpu, config: EngineConfig, drafter: DrafterConfig) -> Engine:
        """The last engine must be out of reach by now, as each takes all free memory."""
        gc.collect()
        with standing_in(gpu):
            return assemble(self.checkpoint, self._read, self.tokenizer, config, drafter)

    def in_transformers(self) -> Any:
        gc.collect()
        with self._device:
            config = transformers.AutoConfig.for_model(**self._config)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.copy_(self.weights(name, tuple(weight.shape)))
        return model.eval()


def _on_host(weight: Weight) -> Any:
    if isinstance(weight, Tensor):
        return weight.cpu()
    moved: dict[str, Any] = {name: field.cpu() for name, field in vars(weight).items() if isinstance(field, Tensor)}
    return replace(weight, **moved)


class ExactModel(RandomModel):
    """Under exact-1, on either device. `storage` is a key of STORAGES, or None for 16-bit weights that are rounded."""

    def __init__(self, config: dict[str, Any], device: torch.device, context: int, storage: str | None) -> None:
        super().__init__(config, device, context)
        self.checkpoint = replace(self.checkpoint, exact=True)
        self._storage = STORAGES[storage] if storage else None

    def draw(self, name: str, shape: tuple[int, ...]) -> Weight | Iterator[Quantized]:
        """On the device. As in real checkpoints, experts and embeddings have no order."""
        stacked = len(shape) == 3 and name.endswith("_proj")
        if self._storage is None or not (stacked or (len(shape) == 2 and name.endswith(".weight"))):
            return self.weights(name, shape)
        seed = zlib.crc32(name.encode())
        storage = self._storage._replace(order=False) if "experts" in name or "embed" in name else self._storage
        if stacked:
            return (random_quantized(storage, seed + index, shape[1:], self._device) for index in range(shape[0]))
        return random_quantized(storage, seed, shape, self._device)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight | Iterator[Quantized]:
        weight = self.draw(name, shape)
        return _on_host(weight) if isinstance(weight, Tensor | Quantized) else map(_on_host, weight)
