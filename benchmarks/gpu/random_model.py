"""A model of any shape that needs neither the disk nor the network."""

from __future__ import annotations

import gc
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from pipeline.engine.build import assemble
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.model.architecture import read_architecture
from pipeline.model.checkpoint import Checkpoint
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu.device import Gpu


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
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=self._device)
        return values.mul_(0.1).add_(1) if "norm" in name else values.mul_(shape[-1] ** -0.5)

    def engine(self, gpu: Gpu, config: EngineConfig, drafter: DrafterConfig) -> Engine:
        """The last engine must be out of reach by now, as each takes all free memory."""
        gc.collect()
        with standing_in(gpu):
            return assemble(self.checkpoint, self.weights, self.tokenizer, config, drafter)

    def in_transformers(self) -> Any:
        gc.collect()
        with self._device:
            config = transformers.AutoConfig.for_model(**self._config)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.copy_(self.weights(name, tuple(weight.shape)))
        return model.eval()
