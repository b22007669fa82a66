"""The whole engine's output tokens a second, beside transformers and the hardware's limit."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.model.architecture import Architecture
from reprise_kernels.gpu.device import Gpu


class Hardware(NamedTuple):
    bytes_per_s: float
    flops: float


def limit(model: Architecture, hardware: Hardware, scale: Scale, batch: int) -> float:
    """Output tokens a second, if each step took only the longer of its reads and its matmuls."""
    head = 2 * model.vocabulary * model.width
    body = model.weight_bytes - head * (1 if model.tied else 2)  # also the FLOPs for a token: two for each weight

    def seconds(tokens: int, cached: int) -> float:
        reads = body + head + batch * cached * model.kv_bytes
        return max(reads / hardware.bytes_per_s, batch * (tokens * body + head) / hardware.flops)

    decoding = sum(seconds(1, scale.prompt + done) for done in range(1, scale.output))
    return batch * scale.output / (seconds(scale.prompt, 0) + decoding)


def _prompts(model: RandomModel, scale: Scale, batch: int) -> np.ndarray:
    return np.random.default_rng(batch).integers(2, model.architecture.vocabulary, (batch, scale.prompt))


def _ours(model: RandomModel, gpu: Gpu, scale: Scale) -> list[float]:
    engine, speeds = model.engine(gpu, EngineConfig("cuda"), DrafterConfig()), []
    settings = SamplingParams(max_tokens=scale.output, ignore_eos=True)
    for batch in scale.batches:
        for seed, prompt in enumerate(_prompts(model, scale, batch).tolist()):
            engine.submit(Request(seed, prompt, seed, settings))
        began, tokens = time.perf_counter(), 0
        while not engine.idle:
            tokens += sum(len(completion.token_ids) for completion in engine.step())
        speeds.append(tokens / (time.perf_counter() - began))
    return speeds


def _transformers(model: RandomModel, gpu: Gpu, scale: Scale) -> list[float]:
    peer, speeds = model.in_transformers(), []
    for batch in scale.batches:
        prompts = torch.from_numpy(_prompts(model, scale, batch)).to(gpu.device)
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0, "pad_token_id": 0}
        for tokens in (2, scale.output):  # the first warms it up
            began = time.perf_counter()
            peer.generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, **options)
            gpu.wait()
        speeds.append(batch * scale.output / (time.perf_counter() - began))
    return speeds


def measure_throughput(
    model: RandomModel, gpu: Gpu, hardware: Hardware, scale: Scale
) -> dict[int, tuple[float, float]]:
    """Print the table, and return our speed and its share of the limit for each batch size."""
    rows = zip(scale.batches, _ours(model, gpu, scale), _transformers(model, gpu, scale), strict=True)
    print("| Sequences | Ours | transformers | Limit | Share of the limit |\n|--:|--:|--:|--:|--:|")
    results = {}
    for batch, ours, peer in rows:
        most = limit(model.architecture, hardware, scale, batch)
        print(f"| {batch} | {ours:,.0f} | {peer:,.0f} | {most:,.0f} | {ours / most:.0%} |")
        results[batch] = ours, ours / most
    return results
