"""Check and measure the GPU path on a real GPU: `make gpu-check`. Exits 1 if a stage fails, and 2 with no GPU.

Each stage runs in its own process under a time limit, so a crash or a hang loses only that stage.
A missed speed target is printed, and is no failure.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu import contract, engine_speed, exact, kernels, quantized_speed, rivals, soak, suites, tensor_cores
from benchmarks.gpu.shapes import Scale
from reprise_kernels.gpu.device import Gpu, open_gpu
from reprise_kernels.gpu.variants import Variants
from reprise_kernels.interface import DeviceError


class Stage(NamedTuple):
    run: Callable[[Gpu, Scale], list[str]]  # prints Markdown, and returns what failed
    seconds: float  # after which it is killed


# Correctness comes first.
STAGES = {
    "tests": Stage(suites.run_tests, 400),
    "sanitizer": Stage(suites.run_sanitizer, 400),
    "tensor-cores": Stage(tensor_cores.save_sums, 60),
    "contract": Stage(contract.check_contract, 600),
    "exact": Stage(exact.check_exact, 1500),
    "soak": Stage(soak.check_full_batches, 300),
    "kernels": Stage(kernels.measure_kernels, 300),
    "quantized": Stage(quantized_speed.measure_quantized, 300),
    "throughput": Stage(engine_speed.measure_engine, 300),
    "transformers": Stage(engine_speed.measure_transformers, 200),
    "variants": Stage(rivals.race_variants, 600),
}


def _stage_process(stage: Stage, open_device: Callable[[], Gpu], scale: Scale, report: Path) -> None:
    """A stage works in the report's folder, and all that it and its children print goes to the report."""
    os.setpgrp()
    os.chdir(report.parent)
    with report.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    failures = stage.run(open_device(), scale)
    for failure in failures:
        print(f"FAILED: {failure}")
    sys.exit(bool(failures))


def _run_stage(stage: Stage, open_device: Callable[[], Gpu], scale: Scale, report: Path) -> str:
    """Return the stage's verdict."""
    # CUDA does not survive a fork. The fork server has made the imports, and has never touched the GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu.check"])
    process = context.Process(target=_stage_process, args=(stage, open_device, scale, report))
    process.start()
    assert process.pid is not None
    try:
        process.join(stage.seconds)
        status = process.exitcode
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # and its children
        process.join()
    if status is None:
        return "FAILED: out of time"
    return f"FAILED: exit status {status}" if status else "passed"


def check(stages: Mapping[str, Stage], open_device: Callable[[], Gpu], scale: Scale, folder: Path) -> list[str]:
    """Write a report for each stage into the folder, and print it. Returns the names of the stages that failed."""
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, stage in stages.items():
        report = folder.resolve() / f"{name}.md"
        report.write_text(f"## {name}\n\n")
        began = time.perf_counter()
        verdict = _run_stage(stage, open_device, scale, report)
        with report.open("a") as file:
            file.write(f"\nAfter {time.perf_counter() - began:.0f} s: {verdict}.\n")
        print(report.read_text(), flush=True)
        if verdict != "passed":
            failed.append(name)
    return failed


def _open_flipped(names: list[str]) -> Gpu:
    gpu = open_gpu()
    gpu.variants = gpu.variants.flipped(*names)
    return gpu


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check"), help="the folder for the reports")
    parser.add_argument(
        "--flip", nargs="+", choices=Variants._fields, default=[], help="variants to turn the other way"
    )
    options = parser.parse_args(arguments)
    open_device = partial(_open_flipped, options.flip)
    try:
        if not torch.cuda.is_available():
            raise DeviceError(f"torch {torch.__version__} sees no GPU. Without one, `make test` checks the kernels.")
        gpu = open_device()
    except DeviceError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"# {gpu.chip.name}, torch {torch.__version__}, {gpu.compiler}\n\n{gpu.variants}\n", flush=True)
    failed = check({name: STAGES[name] for name in options.stages}, open_device, Scale(), options.out)
    print(f"FAILED: {', '.join(failed)}" if failed else "All stages passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
