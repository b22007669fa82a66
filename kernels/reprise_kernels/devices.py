"""Choose a back end, and import only that one."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from reprise_kernels.interface import DeviceError, Dtype, Kernels, Limits

if TYPE_CHECKING:
    from reprise_kernels.gpu.device import Gpu

log = logging.getLogger(__name__)

_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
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
        raise DeviceError(f"The job is to run on a GPU, but {_why_no_gpu()}")
    if _DRIVER_VERSION.is_file() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        log.warning("The job runs on the CPU, as %s", _why_no_gpu())
    return "cpu"


def _why_no_gpu() -> str:
    import torch

    version = re.search(r"\d+\.[\d.]+", _DRIVER_VERSION.read_text()) if _DRIVER_VERSION.is_file() else None
    driver = f"the NVIDIA driver is {version[0]}" if version else "no NVIDIA driver's version was found"
    build, remedy = "without CUDA", "Install a CUDA build of torch"
    if torch.version.cuda:
        build = f"for CUDA {torch.version.cuda}"
        remedy = "Check that `nvidia-smi` shows a GPU and that CUDA version or a later one, update the driver"
    return (
        f"torch {torch.__version__} sees no GPU. It is built {build}, and {driver}. {remedy}, or set engine.device=cpu."
    )


def open_kernels(device: str, dtype: Dtype, limits: Limits, threads: int, *, exact: bool = False) -> Kernels:
    """Open a resolved device for one model, whose 16-bit weights have this dtype. `exact` asks for `exact-1`."""
    if device == "cuda":
        from reprise_kernels.gpu.backend import GpuKernels
        from reprise_kernels.gpu.device import open_gpu

        return GpuKernels(_stand_ins[-1] if _stand_ins else open_gpu(), dtype, limits, exact=exact)
    from reprise_kernels.cpu.backend import CpuKernels

    return CpuKernels(limits, threads, exact=exact)
