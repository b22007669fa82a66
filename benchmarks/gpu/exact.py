"""Whether a GPU has the CPU's bits under exact-1: in the probes, whose hashes are stored, and in whole jobs."""

from __future__ import annotations

from benchmarks.gpu.contract import run_job
from benchmarks.gpu.random_model import ExactModel
from benchmarks.gpu.shapes import Scale
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig, SuffixConfig
from reprise_kernels import probe
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.interface import EXACT

_CACHE_GIB = 1.0


def _check_probes(gpu: Gpu) -> list[str]:
    print("| Probe | dtype | This GPU | Stored |\n|---|---|---|---|")
    failures = []
    for (run, numerics, dtype), known in probe.KNOWN.items():
        if numerics == EXACT:
            found = run(GpuKernels(gpu, dtype, probe.LIMITS, exact=True), dtype)
            print(f"| {run.__name__} | {dtype} | {found} | {known} |")
            if found != known:
                failures.append(f"the {run.__name__} probe in {dtype} has not the stored hash")
    return failures


def _same_files(model: ExactModel, gpu: Gpu, scale: Scale) -> bool:
    """The two devices also differ in their chunks and drafts."""
    on_cpu = EngineConfig("cpu", kv_cache_gb=_CACHE_GIB)
    on_gpu = EngineConfig("cuda", max_sequences=16, max_step_tokens=2 * scale.prompt)
    expected, _ = run_job(model, gpu, scale, on_cpu, DrafterConfig())
    found, _ = run_job(model, gpu, scale, on_gpu, SuffixConfig(adaptive=False))
    return bool(found) and found == expected


def check_exact(gpu: Gpu, scale: Scale) -> list[str]:
    if failures := _check_probes(gpu):
        return failures  # and no engine would start
    print("\n| Model | Weights | The CPU's and the GPU's Parquet files |\n|---|---|---|")
    for name, config, storages in scale.exact_jobs:
        for storage in storages:
            same = _same_files(ExactModel(config, gpu.device, scale.context, storage), gpu, scale)
            print(f"| {name} | {storage or '16 bits, rounded'} | {'equal' if same else 'DIFFERENT'} |")
            if not same:
                failures.append(f"{name} with {storage or '16-bit'} weights has not the CPU's bits")
    return failures
