"""The stages that run the project's own tests on the GPU: plainly, and under NVIDIA's compute-sanitizer."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.shapes import Scale
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.system import usable_cores

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_MOST_PROCESSES = 12  # each holds about half a GiB of the GPU


def _paths(tests: tuple[str, ...]) -> list[str]:
    return [f"tests/kernels/gpu/{test}" for test in tests]


def run_tests(gpu: Gpu, scale: Scale) -> list[str]:
    """Most of their time goes to compiling, so they run side by side where pytest-xdist is installed."""
    command = [*PYTEST, *_paths(scale.tests)]
    if importlib.util.find_spec("xdist") and len(scale.tests) > 1:
        command += ["--numprocesses", str(min(usable_cores(), _MOST_PROCESSES))]
    return ["the kernel and engine tests"] if subprocess.run(command, cwd=ROOT).returncode else []


def run_sanitizer(gpu: Gpu, scale: Scale) -> list[str]:
    """Look for accesses outside a tensor, and for races in shared memory."""
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        print("Not run: compute-sanitizer, of the CUDA toolkit, is not on PATH.")
        return []
    # torch cuts tensors from large blocks, within which a stray access would go unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    failures = []
    for tool in ("memcheck", "racecheck"):
        options = [
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--print-limit",
            "5",
            "--kernel-name",
            "regex=^[a-z_]+_kernel$",
        ]
        command = [sanitizer, *options, *PYTEST, *_paths(scale.sanitized_tests)]
        if subprocess.run(command, cwd=ROOT, env=environment).returncode:
            failures.append(f"compute-sanitizer's {tool}")
    return failures
