"""Sums from real tensor cores, saved so that a model of their arithmetic can be held to them."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.gpu.shapes import Scale
from reprise_kernels.gpu.device import Gpu

ROWS, COLUMNS, DEPTH = 64, 16, 32
SHORT, TALL = 16, 64  # on sm_90, a tile of these heights compiles to mma.sync and to wgmma


@triton.jit
def dot_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column, k = tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    left = tl.load(a + row * DEPTH + k[None, :])
    right = tl.load(b + k[:, None] * COLUMNS + column)
    tl.store(out + row * COLUMNS + column, tl.dot(left, right, tl.load(c + row * COLUMNS + column)))


def dot(gpu: Gpu, a: Tensor, b: Tensor, c: Tensor, height: int) -> Tensor:
    """a @ b + c in tiles of this height, on the host."""
    out = gpu.empty((ROWS, COLUMNS), torch.float32)
    operands = [x.to(gpu.device) for x in (a, b, c)]
    gpu.launch(dot_kernel, (ROWS // height,), *operands, out, height, COLUMNS, DEPTH, num_warps=4)
    return out.cpu()


def _operands(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each quarter of the rows is of one kind: ordinary, of mixed sizes, subnormal, or mostly zero."""
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(shape, generator=generator) for shape in ((ROWS, DEPTH), (DEPTH, COLUMNS), (ROWS, COLUMNS)))
    _, mixed, subnormal, sparse = a.chunk(4)
    mixed *= 2.0 ** torch.randint(-12, 12, mixed.shape, generator=generator)
    subnormal *= torch.finfo(dtype).tiny / 4
    c.chunk(4)[2].mul_(torch.finfo(dtype).tiny)
    sparse *= torch.rand(sparse.shape, generator=generator) < 0.05
    c.chunk(4)[3].mul_(2.0**-20)
    return a.to(dtype), b.to(dtype), c


def save_sums(gpu: Gpu, scale: Scale) -> list[str]:
    arrays, failures = {}, []
    for name in ("bfloat16", "float16"):
        a, b, c = _operands(getattr(torch, name))
        short, tall = dot(gpu, a, b, c, SHORT), dot(gpu, a, b, c, TALL)
        equal = int((short.view(torch.int32) == tall.view(torch.int32)).sum())
        print(f"{name}: tiles of {SHORT} and {TALL} rows give the same bits in {equal} of {tall.numel()} sums.")
        if equal < tall.numel():
            failures.append(f"short and tall tiles differ in {name}")
        arrays[f"{name}_a"], arrays[f"{name}_b"] = a.float().numpy(), b.float().numpy()
        arrays[f"{name}_c"], arrays[f"{name}_sums"] = c.numpy(), tall.numpy()
    file = f"sums-sm{gpu.chip.architecture}.npz"
    np.savez_compressed(file, allow_pickle=False, **arrays)
    print(f"The operands and the sums are in {file}.")
    return failures
