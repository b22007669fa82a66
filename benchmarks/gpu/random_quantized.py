"""Random weights in the storage of each kind of quantised checkpoint."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from reprise_kernels.quantized import Kind, Quantized

_FP4_INTEGERS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_TYPICAL_CODE = {"int8": 74.0, "int4": 4.6, "fp4": 5.9, "fp8": 100.0}  # the root mean square of those drawn here


class Storage(NamedTuple):
    kind: Kind
    group: int
    scales: torch.dtype
    zeros: bool = False
    row_scales: bool = False
    order: bool = False


STORAGES = {
    "int8": Storage("int8", 64, torch.float32),
    "int8 with zeros": Storage("int8", 32, torch.float16, zeros=True),
    "int4": Storage("int4", 32, torch.bfloat16),
    "GPTQ in act-order": Storage("int4", 64, torch.float16, zeros=True, order=True),
    "MXFP4": Storage("fp4", 32, torch.bfloat16),
    "NVFP4": Storage("fp4", 16, torch.bfloat16, row_scales=True),
    "FP8": Storage("fp8", 64, torch.float32),
}


def random_quantized(storage: Storage, seed: int, shape: tuple[int, ...], device: torch.device) -> Quantized:
    """Its products keep the size of their inputs. Weights with the same inputs have the same order."""
    (outputs, inputs), kind = shape, storage.kind
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    groups = (outputs, -(-inputs // storage.group))

    def codes(size: tuple[int, ...]) -> Tensor:
        half = 8 if kind in ("int4", "fp4") else 128
        drawn = torch.randint(-half, half, size, generator=generator, dtype=torch.int8, device=device)
        if kind == "fp4":
            return torch.tensor(_FP4_INTEGERS, dtype=torch.int8, device=device)[drawn.int()]
        return drawn.masked_fill(drawn & 127 == 127, 0).view(torch.float8_e4m3fn) if kind == "fp8" else drawn

    def near_one(size: tuple[int, ...]) -> Tensor:
        return torch.rand(size, generator=generator, device=device) + 0.5

    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return Quantized(
        kind,
        codes(shape),
        storage.group,
        (near_one(groups) * inputs**-0.5 / _TYPICAL_CODE[kind]).to(storage.scales),
        zeros=codes(groups) if storage.zeros else None,
        row_scales=near_one((outputs,)) if storage.row_scales else None,
        order=order if storage.order else None,
    )
