"""Everything that touches CUDA itself: memory, launches and graphs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.nvidia.compiler import get_ptxas

from reprise_kernels.gpu.variants import Variants
from reprise_kernels.interface import DeviceError

OLDEST = 80  # the first architecture with bf16 tensor cores and asynchronous copies
GIB = 2**30


class Chip(NamedTuple):
    name: str
    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may have

    @property
    def tall_instructions(self) -> bool:
        """Whether tiles of 64 rows or more compile to other, faster tensor-core instructions than shorter ones."""
        return 90 <= self.architecture < 120


class Gpu:
    """The current CUDA device. Tests stand a subclass in for it, to interpret or only compile the kernels."""

    kind = "cuda"  # starts the name of the numerics
    cuda: Any = torch.cuda  # for streams, events and graphs
    variants = Variants()

    def __init__(self, chip: Chip, device: torch.device, *, graphs: bool = True) -> None:
        self.chip = chip
        self.device = device
        self.graphs = graphs

    @property
    def compiler(self) -> str:
        """Triton's version and its assembler's, which differs by architecture. Either may change the bits."""
        return f"triton{triton.__version__}-ptxas{get_ptxas(self.chip.architecture).version}"

    def rated_bandwidth(self) -> float:
        """Of the memory, in bytes a second."""
        return triton.testing.get_dram_gbps() * 1e9

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, pin_memory=True)

    def wait(self) -> None:
        self.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Callable[[], None]:
        """Return a call that waits for the work queued so far, and for none that is queued later."""
        event = self.cuda.Event()
        event.record(self.cuda.current_stream(self.device))
        return event.synchronize

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Triton's default for fusion differs between releases, so only what is written as an fma is fused.
        kernel[grid](*args, enable_fp_fusion=False, **options)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record launches as a graph, and return its replay. They run once first, to be compiled and loaded."""
        launches()
        self.wait()
        graph, collecting = self.cuda.CUDAGraph(), gc.isenabled()
        with self.cuda.stream(self.cuda.Stream(self.device)):
            gc.disable()  # freeing an old graph or pinned memory makes calls that a capture forbids
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launches()
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        return graph.replay

    @contextmanager
    def allocating(self, what: str, size: int, remedy: str) -> Iterator[None]:
        """Report a lack of memory with its sizes."""
        try:
            yield
        except torch.OutOfMemoryError:
            free, total = self.memory()
            raise DeviceError(
                f"No room for {what} of {size / GIB:.2f} GiB: {self.chip.name} has {free / GIB:.2f} of its "
                f"{total / GIB:.2f} GiB free. {remedy}"
            ) from None


def open_gpu(*, graphs: bool = True) -> Gpu:
    """The GPU that this process was given, if the kernels can run on it."""
    if torch.version.hip:
        raise DeviceError(
            "The GPU kernels need an NVIDIA GPU, and this torch is built for ROCm. Use engine.device=cpu."
        )
    if triton.knobs.runtime.interpret:
        raise DeviceError("TRITON_INTERPRET is set, so the kernels would not run on the GPU. Unset it.")
    index = torch.cuda.current_device()
    found = torch.cuda.get_device_properties(index)
    architecture = 10 * found.major + found.minor
    if architecture < OLDEST:
        raise DeviceError(
            f"{found.name} has compute capability {found.major}.{found.minor}, and the GPU kernels need "
            f"{OLDEST / 10} or more (A100, A10, L4, H100, RTX 30 and later). Use such a GPU, or engine.device=cpu."
        )
    try:
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    except (RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        raise DeviceError(
            f"Triton cannot reach {found.name}: {error}. It needs the CUDA driver, a C compiler and Python's headers."
        ) from None
    chip = Chip(found.name, architecture, found.multi_processor_count, shared_bytes)
    return Gpu(chip, torch.device("cuda", index), graphs=graphs)
