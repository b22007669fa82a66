"""Choose a back end, and import only that one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from reprise_kernels.interface import DeviceError, Dtype, Kernels, Limits

if TYPE_CHECKING:
    from reprise_kernels.gpu.device import Gpu

_stand_ins: list[Gpu] = []


@contextmanager
def standing_in(gpu: Gpu) -> Iterator[None]:
    """For tests and checks: within the block, this is the process's GPU. No setting or variable leads here."""
    _stand_ins.append(gpu)
    try:
        yield
    finally:
        _stand_ins.pop()


def resolve_device(device: str) -> str:
    """Turn `auto`, `cpu` or `cuda` into the device that this process will use."""
    if device == "cpu":
        return device
    import torch

    if _stand_ins or torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        raise DeviceError(f"engine.device=cuda, but torch {torch.__version__} sees no GPU. Use engine.device=cpu.")
    return "cpu"


def open_kernels(device: str, dtype: Dtype, limits: Limits, threads: int) -> Kernels:
    """Open a resolved device for one model, whose weights have this dtype."""
    if device == "cuda":
        from reprise_kernels.gpu.backend import GpuKernels
        from reprise_kernels.gpu.device import open_gpu

        return GpuKernels(_stand_ins[-1] if _stand_ins else open_gpu(), dtype, limits)
    from reprise_kernels.cpu.backend import CpuKernels

    return CpuKernels(limits, threads)
