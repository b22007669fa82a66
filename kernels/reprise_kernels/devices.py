"""Choose a back end, and import only that one."""

from __future__ import annotations

from reprise_kernels.interface import DeviceError, Dtype, Kernels, Limits


def resolve_device(device: str) -> str:
    """Turn `auto`, `cpu` or `cuda` into the device that this process will use."""
    if device == "cpu":
        return device
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        raise DeviceError(f"engine.device=cuda, but torch {torch.__version__} sees no GPU. Use engine.device=cpu.")
    return "cpu"


def open_kernels(device: str, dtype: Dtype, limits: Limits, threads: int) -> Kernels:
    """Open a resolved device for one model, whose weights have this dtype."""
    from reprise_kernels.cpu.backend import CpuKernels

    return CpuKernels(limits, threads)
