"""Check and measure the GPU path on a real GPU: `make gpu-check`. Exits 1 if a check fails, and 2 with no GPU.

A missed speed target is printed, and is no failure.
"""

from __future__ import annotations

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import triton.testing

from benchmarks.gpu.contract import check_contract
from benchmarks.gpu.kernels import KernelBench
from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from benchmarks.gpu.throughput import Hardware, measure_throughput
from pipeline.errors import UsageError
from reprise_kernels.gpu.device import Gpu, open_gpu
from reprise_kernels.interface import DeviceError

ROOT = Path(__file__).parents[2]


def _target(what: str, found: float, wanted: float, form: str) -> None:
    print(f"{what}: {found:{form}} against a target of {wanted:{form}}, {'met' if found >= wanted else 'MISSED'}")


def check(gpu: Gpu, bytes_per_s: float, scale: Scale) -> list[str]:
    """Print the report, and return what failed."""
    began = time.perf_counter()

    def heading(title: str) -> None:
        gc.collect()
        print(f"\n## {title} (from {time.perf_counter() - began:.0f} s)\n", flush=True)

    print(f"# {gpu.chip.name}, sm_{gpu.chip.architecture}, torch {torch.__version__}, Triton {triton.__version__}")
    heading("Kernel and engine tests")
    tests = [f"tests/kernels/gpu/test_{name}.py" for name in scale.tests]
    passed = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *tests], cwd=ROOT).returncode == 0
    failures = [] if passed else ["tests failed"]

    heading("The shard routine, through to Parquet")
    model = RandomModel(scale.config, gpu.device, scale.long_prompt + 2 * scale.prompt + scale.output)
    failures += check_contract(model, gpu, scale)

    heading("Kernels")
    bench = KernelBench(gpu, model.architecture, scale)
    bench.run()
    failures += bench.failures
    shares, hardware = bench.matmul_shares, Hardware(bytes_per_s, bench.peak_flops)
    del bench

    heading(f"Output tokens a second, for {scale.prompt} prompt and {scale.output} output tokens")
    speeds = measure_throughput(model, gpu, hardware, scale)
    print(f"\nThe limit takes the rated {bytes_per_s / 1e9:,.0f} GB/s and torch's {hardware.flops / 1e12:.0f} TFLOP/s.")

    heading("Targets")
    _target("Matmul against cuBLAS, geometric mean", statistics.geometric_mean(shares), 0.9, ".0%")
    _target("One sequence against memory bandwidth", speeds[1][1], 0.75, ".0%")
    if "H100" in gpu.chip.name and 256 in speeds:
        _target("256 sequences", speeds[256][0], 12_000, ",.0f")
    return failures


def main() -> int:
    try:
        if not torch.cuda.is_available():
            raise DeviceError(f"torch {torch.__version__} sees no GPU. Without one, `make test` checks the kernels.")
        failures = check(open_gpu(), triton.testing.get_dram_gbps() * 1e9, Scale())
    except (DeviceError, UsageError) as error:
        print(error, file=sys.stderr)
        return 2
    print("\n" + ("\n".join(f"FAILED: {failure}" for failure in failures) or "All checks passed."))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
