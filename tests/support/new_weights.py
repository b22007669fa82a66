"""Other weights for a tiny model, and the check that an engine which takes them is as one that loaded them."""

import shutil

import torch
import transformers

from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.engine.weight_updater import WeightUpdater
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from tests.support.engines import content, generate, request
from tests.support.tiny import model_class

PROMPT = list(range(10, 45))  # two whole blocks, which the prefix cache keeps


def in_transformers(folder, dtype="auto"):
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype)


def start(folder, device="cpu", drafter=None, **model):
    """An engine and its updater."""
    checkpoint = resolve(ModelConfig(str(folder), **model))
    config = EngineConfig(device, threads=1, max_sequences=2, max_step_tokens=64, kv_cache_gb=0.002)
    engine = load_engine(checkpoint, load_tokenizer(checkpoint.folder), config, drafter or DrafterConfig())
    return engine, WeightUpdater(engine, checkpoint)


def answer(engine):
    return content(generate(engine, [request(PROMPT, max_tokens=3, min_tokens=3, logprobs=5)]))


def train(model, seed, chosen=lambda index, name: True):
    """Move the chosen tensors at random, in place. Returns them by name."""
    random = torch.Generator().manual_seed(seed)
    tensors = {name: tensor for index, (name, tensor) in enumerate(model.state_dict().items()) if chosen(index, name)}
    for tensor in tensors.values():
        tensor.mul_(1 + torch.randn(tensor.shape, generator=random) / 8)
    return tensors


def save_beside(model, source, folder):
    """With the source's tokenizer."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(folder)
    return folder


def check_updates(folder, scratch, device="cpu", **keys):
    """All tensors, in float32; and then a third of them, which splits fused matrices, one call at a time."""
    engine, updater = start(folder, device, **keys)
    keys["dtype"] = resolve(ModelConfig(str(folder))).dtype
    model, answers = in_transformers(folder, torch.float32), [answer(engine)]

    def check():
        answers.append(answer(engine))
        fresh, _ = start(save_beside(model, folder, scratch / f"saved-{len(answers)}"), device, **keys)
        assert answers[-1] == answer(fresh)
        assert answers[-1] != answers[-2]

    updater.load(train(model, 0).items())
    check()
    for pair in train(model, 1, lambda index, name: index % 3 == 1).items():
        updater.load([pair])
    check()
