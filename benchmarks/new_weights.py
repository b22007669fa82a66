"""The time to replace a loaded model's weights, and to merge an adapter: `python -m benchmarks.new_weights [MODEL]`."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial

import psutil
import torch
from torch import Tensor

from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.engine.weight_updater import WeightUpdater
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer

ROUNDS = 3
RANK = 16


def main() -> None:
    import peft
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=ModelConfig().name)
    name = parser.parse_args().model

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    halves = model.state_dict()
    floats = {key: tensor.float() for key, tensor in halves.items()}
    for quantize in ("none", "int8"):
        checkpoint = resolve(ModelConfig(name, quantize=quantize))
        engine = load_engine(checkpoint, load_tokenizer(checkpoint.folder), EngineConfig(), DrafterConfig())
        updater = WeightUpdater(engine, checkpoint)
        print(engine.description)
        _report("bfloat16 state_dict", partial(updater.load, halves.items()))
        _report("float32 state_dict", partial(updater.load, floats.items()))
        _report("bfloat16, a tensor a call", partial(_one_by_one, updater, halves.items()))

    with tempfile.TemporaryDirectory() as folder:
        lora = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, lora).save_pretrained(folder, save_embedding_layers=False)
        print(f"An adapter of rank {RANK} on every linear layer")
        _report("merging", partial(_merge, resolve(ModelConfig(name, adapter=folder))))


def _one_by_one(updater: WeightUpdater, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for pair in tensors:
        updater.load([pair])


def _merge(checkpoint: Checkpoint) -> None:
    read, shapes = checkpoint.reader(), checkpoint.architecture.shapes()
    for name in checkpoint.adapter_changes:
        read(name, shapes[name])


def _report(case: str, work: Callable[[], None]) -> None:
    seconds, megabytes = [], []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
        megabytes.append(psutil.Process().memory_info().rss // 10**6)
    median, slowest = statistics.median(seconds), max(seconds)
    print(f"  {case}: {median:.2f} s, at most {slowest:.2f} s; resident MB after each round: {megabytes}")


if __name__ == "__main__":
    main()
