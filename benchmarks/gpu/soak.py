"""Full batches, again and again in other orders. A rare race or a tile that sums otherwise changes some bit."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable

import numpy as np

from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from pipeline.engine.engine import Engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DrafterConfig
from reprise_kernels.gpu.device import Gpu

_ALONE = 4  # requests that also run one at a time

Outputs = dict[Hashable, tuple[list[int], list[float] | None]]


def _requests(vocabulary: int, scale: Scale, random: np.random.Generator) -> list[Request]:
    """Half as many again as the largest batch, so that prefills join running sequences. A few prompts are long."""
    requests = []
    for key in range(max(scale.batches) * 3 // 2):
        length = scale.long_prompt if key % 64 == 0 else random.integers(1, 2 * scale.prompt)
        max_tokens = int(random.integers(1, scale.output // 2 + 1))
        settings = SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=0)
        requests.append(Request(key, random.integers(2, vocabulary, length).tolist(), key, settings))
    return requests


def generate(engine: Engine, requests: Iterable[Request], in_flight: int) -> Outputs:
    waiting, running = deque(requests), 0
    outputs: Outputs = {}
    while waiting or running:
        while waiting and running < in_flight:
            engine.submit(waiting.popleft())
            running += 1
        for completion in engine.step():
            if completion.error:
                raise RuntimeError(f"A request failed: {completion.error}")
            outputs[completion.key] = completion.token_ids, completion.logprobs
            running -= 1
    return outputs


def check_full_batches(gpu: Gpu, scale: Scale) -> list[str]:
    random, largest = np.random.default_rng(0), max(scale.batches)
    model = RandomModel(scale.config, gpu.device, scale.context)
    config = EngineConfig("cuda", max_sequences=largest, prefix_cache=False)
    engine = model.engine(gpu, config, DrafterConfig())
    requests = _requests(model.architecture.vocabulary, scale, random)
    expected = generate(engine, requests, largest)

    failures = []
    print("| Sequences in flight | Completions | Tokens | Completions that differ |\n|--:|--:|--:|--:|")
    rounds = [(requests, max(round(largest * share), 1)) for share in scale.soak_shares]
    for chosen, in_flight in [*rounds, (requests[:_ALONE], 1)]:
        found = generate(engine, [chosen[i] for i in random.permutation(len(chosen))], in_flight)
        tokens = sum(len(token_ids) for token_ids, _ in found.values())
        different = sum(found[key] != expected[key] for key in found)
        print(f"| {in_flight} | {len(found)} | {tokens:,} | {different} |")
        if different:
            failures.append(f"{different} completions have other tokens or log-probabilities at {in_flight} in flight")
    return failures
