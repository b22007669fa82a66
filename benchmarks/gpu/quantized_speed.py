"""The matmul of each kind of quantised weight beside cuBLAS's in bfloat16: its time, and its error."""

from __future__ import annotations

import copy
from functools import partial

import torch
from torch.nn import functional

from benchmarks.gpu.kernels import TOLERANCE
from benchmarks.gpu.random_quantized import STORAGES, random_quantized
from benchmarks.gpu.shapes import Scale
from benchmarks.gpu.timing import seconds_per_call
from pipeline.model.architecture import read_architecture
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.interface import Limits, Rows
from reprise_kernels.steps import Piece, plain_step


def _measure(gpu: Gpu, scale: Scale, name: str, outputs: int, inputs: int) -> list[str]:
    storage, most = STORAGES[name], max(scale.quantized_rows)
    kernels = GpuKernels(gpu, "bfloat16", Limits(most, 1, 1, most), exact=storage.kind != "fp8")
    weight = random_quantized(storage, 0, (outputs, inputs), gpu.device)
    copies = min(2 * scale.uncached_bytes // (outputs * inputs) + 1, 32)
    x, plain = torch.randn(most, inputs, dtype=torch.bfloat16, device=gpu.device), weight.dequantized().bfloat16()
    source, out = kernels.buffer(Rows.TOKENS, inputs), kernels.buffer(Rows.TOKENS, outputs)
    kernels.write(source, x)
    ours = [partial(kernels.linear, source, kernels.matrix([weight]), out) for _ in range(copies)]
    plains, failures = [plain.clone() for _ in range(copies)], []
    for rows in scale.quantized_rows:
        theirs = [partial(functional.linear, x[:rows], one) for one in plains]
        kernels.run(plain_step([Piece([0] * rows, range(rows))], []), ours[0])  # leaves the step on the device
        own, peer = (seconds_per_call(gpu, calls, scale.repeats) for calls in (ours, theirs))
        print(f"| {name} | {rows} x {inputs} x {outputs} | {own * 1e6:,.1f} | {peer * 1e6:,.1f} | {peer / own:.0%} |")
        expected = theirs[0]()
        if not (kernels.read(out) - expected).abs().max() <= TOLERANCE * expected.abs().max():
            failures.append(f"{name} at {rows} x {inputs} x {outputs} is far from torch's")
    return failures


def measure_quantized(gpu: Gpu, scale: Scale) -> list[str]:
    """On the MLP's two shapes. Our time includes the rounding of the activations."""
    eager, model, failures = copy.copy(gpu), read_architecture(scale.config), []
    eager.graphs = False
    print("| Weights | Shape | Ours, µs | torch in bfloat16, µs | Speed against torch |\n|---|---|--:|--:|--:|")
    for name in scale.timed_storages:
        failures += _measure(eager, scale, name, 2 * model.mlp_width, model.width)
        failures += _measure(eager, scale, name, model.width, model.mlp_width)
    return failures
