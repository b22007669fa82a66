"""Each field of `Variants` both ways, through the whole engine, so that the slower way can be deleted."""

from __future__ import annotations

import copy
import statistics
import time
from typing import NamedTuple

import numpy as np

from benchmarks.gpu.contract import LOGPROB_TOLERANCE
from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from benchmarks.gpu.soak import Outputs, generate
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DrafterConfig
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.variants import Variants
from reprise_kernels.interface import DeviceError

MARGIN = 1.005  # a smaller ratio of speeds is a tie


class Result(NamedTuple):
    variants: Variants
    speeds: list[float]  # tokens a second in the best run, for one sequence and for the largest batch
    outputs: Outputs  # of the largest batch


def _measure(gpu: Gpu, scale: Scale, model: RandomModel, variants: Variants) -> Result:
    device, largest = copy.copy(gpu), max(scale.batches)
    device.variants = variants
    engine = model.engine(device, EngineConfig("cuda", max_sequences=largest, prefix_cache=False), DrafterConfig())
    prompts = np.random.default_rng(0).integers(2, model.architecture.vocabulary, (largest, scale.prompt))
    settings = SamplingParams(max_tokens=scale.output, ignore_eos=True, logprobs=0)
    requests = [Request(key, prompt, key, settings) for key, prompt in enumerate(prompts.tolist())]
    speeds = []
    for batch in (1, largest):
        seconds = []
        for _ in range(scale.runs):
            began = time.perf_counter()
            outputs = generate(engine, requests[:batch], batch)
            seconds.append(time.perf_counter() - began)
        speeds.append(batch * scale.output / min(seconds))
    return Result(variants, speeds, outputs)


def _first_logprobs(result: Result) -> np.ndarray:
    return np.array([logprobs[0] for _, (_, logprobs) in sorted(result.outputs.items()) if logprobs])


def _fault(rival: Result, best: Result) -> str | None:
    if rival.variants.numerics == best.variants.numerics:
        return None if rival.outputs == best.outputs else "it changes bits under the same name of the numerics"
    distance = np.median(np.abs(_first_logprobs(rival) - _first_logprobs(best)))
    return None if distance < LOGPROB_TOLERANCE else f"it moves the log-probabilities by {distance:.3f}"


def _print_row(name: str, result: Result, verdict: str) -> None:
    print(f"| {name} | {' | '.join(f'{speed:,.0f}' for speed in result.speeds)} | {verdict} |")


def race_variants(gpu: Gpu, scale: Scale) -> list[str]:
    """Flip one at a time, and keep it flipped if it wins by the geometric mean of the two speeds."""
    model, failures = RandomModel(scale.config, gpu.device, scale.context), []
    print(f"| Variant | Tokens a second, 1 sequence | {max(scale.batches)} sequences | Against the best so far |")
    print("|---|--:|--:|---|")
    best = _measure(gpu, scale, model, gpu.variants)
    _print_row("as given", best, "")
    for name in scale.variants:
        variants = best.variants.flipped(name)
        setting = f"{name}={getattr(variants, name)}"
        try:
            rival = _measure(gpu, scale, model, variants)
        except DeviceError as error:
            failures.append(f"{setting}: {error}")
            continue
        ratio = statistics.geometric_mean(rival.speeds) / statistics.geometric_mean(best.speeds)
        verdict = "wins" if ratio > MARGIN else "loses" if ratio < 1 / MARGIN else "ties"
        if fault := _fault(rival, best):
            failures.append(f"{setting}: {fault}")
            verdict = "is wrong"
        _print_row(setting, rival, f"{verdict}, {ratio - 1:+.1%}")
        if verdict == "wins":
            best = rival
    print(f"\nThe fastest: {best.variants}")
    return failures
