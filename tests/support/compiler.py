"""A stand-in GPU that runs nothing: it notes each launch, and can compile it for a real architecture."""

import inspect
import re
import subprocess
import tempfile
import types
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from reprise_kernels.gpu.device import Chip, Gpu

A100 = Chip("A100", 80, 108, 166_912)
H100 = Chip("H100", 90, 132, 232_448)
L4 = Chip("L4", 89, 58, 101_376)
B200 = Chip("B200", 100, 148, 232_448)
RTX_5090 = Chip("RTX 5090", 120, 170, 101_376)


class Launch(NamedTuple):
    kernel: object
    args: tuple
    options: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def settings(self):
        """Every argument and option by name, with a tensor as its dtype and a descriptor as its block's shape."""
        named = dict(zip(inspect.signature(self.kernel.fn).parameters, self.args, strict=False)) | self.options
        return {
            name: value.block_shape if isinstance(value, TensorDescriptor) else getattr(value, "dtype", value)
            for name, value in named.items()
        }


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    cubin: bytes

    @property
    def tensor_instructions(self):
        return set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\.aligned\.\S+", self.ptx))


def _read_cubin(command, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def disassemble(cubin):
    return _read_cubin([triton.knobs.nvidia.nvdisasm.path], cubin)


class NotingGpu(Gpu):
    """Its tensors have shapes and no memory, so that a model of any size fits."""

    kind = "compiler"

    def __init__(self, chip):
        super().__init__(chip, torch.device("meta"), graphs=False)
        self.launches = []

    def pinned(self, shape):
        return torch.zeros(shape, dtype=torch.int32)

    def wait(self):
        pass

    def launch(self, kernel, grid, *args, **options):
        def note(*args, **options):
            self.launches.append(Launch(kernel, args, options))

        super().launch({grid: note}, grid, *args, **options)

    def compile(self, launch):
        """Through the path of a real launch, so with the same specialisation of its arguments."""
        target = GPUTarget("cuda", self.chip.architecture, 32)
        driver = types.SimpleNamespace(
            get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            binary = launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.options)
        usage = _read_cubin([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage"], binary.asm["cubin"])
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return Compiled(binary.asm["ptx"], binary.metadata.shared, registers, stack, binary.asm["cubin"])
