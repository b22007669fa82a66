"""The engine's own time for a step at 256 sequences: all but the decoder. Needs no GPU.

The decoder is replaced by one that strings together phrases from a small stock, so that a
drafter has something to find. `benchmarks.gpu.packing` measures the GPU back end's share.
"""

from __future__ import annotations

import time

import numpy as np

from benchmarks.measuring import open_model
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DRAFTERS
from pipeline.model.model_config import ModelConfig
from reprise_kernels.interface import SamplerOutput, Step

SEQUENCES, PROMPT, OUTPUT, REQUESTS = 256, 200, 200, 768


class PretendDecoder:
    """Takes as long as an 8B model's step on a GPU might, so that the budget drafts as it would there."""

    def __init__(self, random: np.random.Generator) -> None:
        phrases = random.integers(100, 40_000, (3000, 4), np.int32)
        self.texts = phrases[random.zipf(1.3, (REQUESTS, 2 * OUTPUT)) % len(phrases)].reshape(REQUESTS, -1)
        self.seconds = 0.0

    def __call__(self, step: Step) -> SamplerOutput:
        began = time.perf_counter()
        tokens, unused = self.texts[step.sampling.seeds, step.sampling.indices], np.empty(0, np.float32)
        while time.perf_counter() < began + 0.008 + 2e-5 * len(step.tokens):
            pass
        self.seconds = time.perf_counter() - began
        return SamplerOutput(tokens, unused, tokens, unused)


def main() -> None:
    checkpoint, tokenizer = open_model(ModelConfig().name)
    config = EngineConfig("cpu", max_sequences=SEQUENCES, max_step_tokens=8192, kv_cache_gb=3)
    print("| Drafter | Median, ms | Mean, ms | Tokens per step |\n|---|---|---|---|")
    for name in ("none", "suffix"):
        engine, random = load_engine(checkpoint, tokenizer, config, DRAFTERS[name]()), np.random.default_rng(0)
        engine.decoder.run = decoder = PretendDecoder(random)  # type: ignore[method-assign]
        for key in range(REQUESTS):
            params = SamplingParams(max_tokens=int(random.integers(OUTPUT // 2, 3 * OUTPUT // 2)))
            engine.submit(Request(key, random.integers(100, 40_000, PROMPT).tolist(), key, params))
        times = []
        while not engine.room:
            began = time.perf_counter()
            engine.step()
            times.append(1000 * (time.perf_counter() - began - decoder.seconds))
        steady, gain = times[20:], engine.counters.output_tokens / engine.counters.passes
        print(f"| {name} | {np.median(steady):.2f} | {np.mean(steady):.2f} | {gain:.2f} |")


if __name__ == "__main__":
    main()
