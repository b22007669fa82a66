"""The whole engine's output tokens a second, beside the hardware's limit and transformers."""

from __future__ import annotations

import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from benchmarks.gpu.timing import print_target, seconds_per_call
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.model.architecture import Architecture
from reprise_kernels.gpu.device import Gpu


class Hardware(NamedTuple):
    bytes_per_s: float
    flops: float


def _hardware(gpu: Gpu, scale: Scale) -> Hardware:
    """The rated memory bandwidth, and the rate of a large product in cuBLAS."""
    size = max(scale.matmul_rows)
    x = torch.randn((size, size), dtype=torch.bfloat16, device=gpu.device)
    return Hardware(gpu.rated_bandwidth(), 2 * size**3 / seconds_per_call(gpu, [lambda: x @ x.T], scale.repeats))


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


def _generate(engine: Engine, prompts: np.ndarray, output: int) -> float:
    """The seconds from the first request to the last completion."""
    settings = SamplingParams(max_tokens=output, ignore_eos=True)
    began, tokens = time.perf_counter(), 0
    for seed, prompt in enumerate(prompts.tolist()):
        engine.submit(Request(seed, prompt, seed, settings))
    while not engine.idle:
        tokens += sum(len(completion.token_ids) for completion in engine.step())
    if tokens != len(prompts) * output:
        raise RuntimeError(f"{len(prompts)} requests for {output} tokens gave {tokens} in all.")
    return time.perf_counter() - began


def _print_profile(engine: Engine, prompts: np.ndarray, output: int, seconds: float) -> None:
    """Run the prompts again under torch's profiler, and give each kernel's share of the unprofiled `seconds`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _generate(engine, prompts, output)
    events = profile.profiler.kineto_results.events()
    spans = sorted((one.end_ns(), one.start_ns(), one.name()) for one in events if one.name().endswith("_kernel"))
    nanoseconds: Counter[str] = Counter()
    previous_end = 0
    for end, start, name in spans:
        # A kernel may start early and wait for the one before it, whose time that is.
        nanoseconds[name.removesuffix("_kernel")] += end - max(start, previous_end)
        previous_end = end
    nanoseconds["the host and gaps"] = round(seconds * 1e9) - nanoseconds.total()
    shares = (f"{name} {time / seconds / 1e9:.1%}" for name, time in nanoseconds.most_common())
    print(f"- {len(prompts)} in flight: {', '.join(shares)}")


def _measure_model(gpu: Gpu, scale: Scale, model: RandomModel, hardware: Hardware) -> dict[int, float]:
    """Print a table and a profile, and return the tokens a second for each batch size."""
    config = EngineConfig("cuda", max_sequences=max(scale.batches), prefix_cache=False)
    engine = model.engine(gpu, config, DrafterConfig())
    seconds, speeds = {}, {}
    print("| Sequences | Tokens a second: median (range) | Limit | Share of the limit |\n|--:|--:|--:|--:|")
    for batch in scale.batches:
        times = np.array([_generate(engine, _prompts(model, scale, batch), scale.output) for _ in range(scale.runs)])
        seconds[batch] = float(np.median(times))
        rates = batch * scale.output / times
        speed = speeds[batch] = float(np.median(rates))
        most = limit(model.architecture, hardware, scale, batch)
        print(f"| {batch} | {speed:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) | {most:,.0f} | {speed / most:.0%} |")
    print()
    for batch in scale.profiled_batches:
        _print_profile(engine, _prompts(model, scale, batch), scale.output, seconds[batch])
    return speeds


def measure_engine(gpu: Gpu, scale: Scale) -> list[str]:
    hardware = _hardware(gpu, scale)
    print(f"Each sequence has {scale.prompt} prompt and {scale.output} output tokens. The limit takes the rated")
    print(f"{hardware.bytes_per_s / 1e9:,.0f} GB/s and cuBLAS's {hardware.flops / 1e12:.0f} TFLOP/s.\n")
    model = RandomModel(scale.config, gpu.device, scale.context)
    speeds = _measure_model(gpu, scale, model, hardware)
    print()
    print_target(
        "One sequence against the limit", speeds[1] / limit(model.architecture, hardware, scale, 1), 0.75, ".0%"
    )
    if "H100" in gpu.chip.name:
        print_target("Tokens a second in the largest batch", speeds[max(speeds)], 14_000, ",.0f")
    return []


def measure_transformers(gpu: Gpu, scale: Scale) -> list[str]:
    model = RandomModel(scale.config, gpu.device, scale.context)
    peer = model.in_transformers()
    print("| Sequences | Tokens a second of `generate` |\n|--:|--:|")
    for batch in scale.batches:
        prompts = torch.from_numpy(_prompts(model, scale, batch)).to(gpu.device)
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0, "pad_token_id": 0}
        for tokens in (2, scale.output):  # the first warms it up
            began = time.perf_counter()
            peer.generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, **options)
            gpu.wait()
        print(f"| {batch} | {batch * scale.output / (time.perf_counter() - began):,.0f} |")
    return []
