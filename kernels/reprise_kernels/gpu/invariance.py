"""Start-up proofs that a row has the same bits in every variant of a kernel that a job may launch.

Invariance rests on the hardware and the compiler summing alike in all of them, so this GPU has to show that it does.
The proofs launch the job's own compiled kernels, on random inputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from triton.backends.nvidia.compiler import get_ptxas

from reprise_kernels.gpu import experts, matmul, tiling
from reprise_kernels.gpu.attention import Attention, Tiling
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.plan import NEVER, SEGMENT
from reprise_kernels.gpu.storage import BLOCK_SIZE, Buffer, Matrix, new_buffer, new_cache
from reprise_kernels.gpu.transfer import Transfer
from reprise_kernels.interface import Activation, DeviceError, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step


def _randomise(values: Tensor) -> None:
    values.normal_(generator=torch.Generator(values.device).manual_seed(0))


def _require_equal(gpu: Gpu, first: Tensor, second: Tensor, variants: str) -> None:
    """Compared as bytes, so that a NaN in the weights equals itself."""
    if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
        raise DeviceError(
            f"On {gpu.chip.name} with {gpu.compiler}, {variants} give different sums, so outputs would depend on "
            "the batch. Use another Triton or GPU, or engine.device=cpu."
        )


def require_unfused_pairs(gpu: Gpu) -> None:
    """From sm_100 on, float32 operations come in pairs, which ptxas 12.9 fuses though it is told not to.

    12.8 and 13.4 do not. Those between 12.9 and 13.4 are untested.
    """
    if gpu.chip.architecture < 100:
        return
    version = get_ptxas(gpu.chip.architecture).version
    if (12, 9) <= tuple(map(int, version.split("."))) < (13, 4):
        raise DeviceError(
            f"For {gpu.chip.name}, Triton assembles with ptxas {version}, which may fuse products with sums and so "
            "miss the bits of exact-1. Install Triton 3.9, or use engine.device=cpu."
        )


def prove_matmul(
    gpu: Gpu,
    bucket_sizes: Iterable[int],
    x: Buffer,
    matrix: Matrix,
    activation: Activation | None,
    scratch: matmul.Scratch,
    out: Buffer,
    first: int,
) -> None:
    """Compare each tile that the buckets choose for this product with the largest.

    The product goes to the columns of `out` from `first` on. `x` and `out` stay as they are.
    """
    sizes = {tiling.choose_tile(gpu, size, x, matrix): size for size in sorted(bucket_sizes)}
    if len(sizes) == 1:
        return
    rows = min(max(tile.height for tile in sizes), max(sizes.values()))
    inputs = x._replace(values=torch.zeros_like(x.values[:rows]))
    _randomise(inputs.values[:, : x.width])

    def product(size: int) -> Tensor:
        result = out._replace(values=torch.zeros_like(out.values[: min(size, rows)]))
        count = torch.tensor([len(result.values)], dtype=torch.int32, device=gpu.device)
        columns = result.columns(first, matrix.outputs // (2 if activation else 1))
        matmul.multiply(gpu, count, size, inputs, matrix, activation, scratch, columns)
        return result.values

    *smaller, largest = sizes
    expected = product(sizes[largest])
    for tile in smaller:
        found = product(sizes[tile])
        _require_equal(gpu, found, expected[: len(found)], f"the matmul's {tile} and {largest}")


def prove_experts(gpu: Gpu, bucket_sizes: Iterable[int], layer: experts.Experts) -> None:
    """Compare each pair of tiles that the buckets choose for these experts with the largest.

    The others run on the later rows alone, so each row also has another place in its tile, and other neighbours.
    """
    mixture, work = layer.mixture, layer.workspace
    sizes = {experts.choose_tiles(gpu.chip, size, layer): size for size in sorted(bucket_sizes)}
    rows = min(max(tile.height for tiles in sizes for tile in tiles) + 1, max(sizes.values()))

    def buffer(dtype: torch.dtype, width: int) -> Buffer:
        return new_buffer(gpu, dtype, Limits(rows, rows, 1, 1), Rows.TOKENS, width)

    x, logits = buffer(work.terms.values.dtype, mixture.width), buffer(torch.float32, mixture.experts)
    _randomise(x.values[:, : x.width])
    _randomise(logits.values)
    logits.values[:, 0] = 10  # every row goes to this expert, and so fills its tiles

    def mix(size: int, first: int) -> Tensor:
        out = buffer(x.values.dtype, mixture.width)
        count = torch.tensor([rows - first], dtype=torch.int32, device=gpu.device)
        own_x, own_logits = (one._replace(values=one.values[first:]) for one in (x, logits))
        experts.mix_experts(gpu, count, size, own_x, own_logits, layer, None, out)
        return out.values[: rows - first]

    *_, largest = sizes
    expected = mix(sizes[largest], 0)
    for tiles, size in sizes.items():
        first = max(rows - size, min(1, rows - 1))
        _require_equal(gpu, mix(size, first), expected[first:], f"the experts' {tiles} and {largest}")


def prove_attention(gpu: Gpu, dtype: torch.dtype, attention: Attention, groups: Sequence[KVGroup]) -> None:
    """Compare a prefill, whose program folds its segments, with the same rows decoded in split tasks and merged.

    A short tiling must give the tall one's outputs both ways, and its partial sums in all 32 bits.
    `groups` are those of the job's cache, whose strides are compiled into the kernel.
    """
    heads, tall, short = attention.heads, attention.tall, attention.short
    rows = min(max(gpu.chip.processors // 2, 2), tall.division.partials // 2)  # each has two segments
    if not rows:
        return
    context = SEGMENT + rows
    blocks = range(-(-context // BLOCK_SIZE))
    limits = Limits(tokens=rows, outputs=1, sequences=rows, context=context)
    transfer, cache = Transfer(gpu, limits), new_cache(gpu, dtype, groups, len(blocks))
    pages = next(layer for layer in cache.layers if layer.heads == heads)
    qkv = new_buffer(gpu, dtype, limits, Rows.TOKENS, (heads.query + 2 * heads.kv) * heads.size)
    _randomise(pages.values)
    _randomise(qkv.values)

    def attend(pieces: list[Piece], tiling: Tiling, **division: int) -> Tensor:
        out = new_buffer(gpu, dtype, limits, Rows.TOKENS, heads.query * heads.size)
        transfer.upload(plain_step(pieces, []), [tiling.division._replace(**division)])
        attention(transfer.words, rows, qkv, pages, heads.size**-0.5, 0, out, None, tiling)
        gpu.wait()
        return out.values

    def partial_sums() -> Tensor:
        return torch.cat([attention.partial_totals[: 2 * rows], attention.partial_scales[: 2 * rows]], 2)

    prefill, decoding = [Piece([0] * rows, blocks, SEGMENT)], [Piece([0], blocks, SEGMENT + row) for row in range(rows)]
    expected = attend(prefill, tall, partials=0)  # never split
    _require_equal(gpu, attend(decoding, tall, lanes=NEVER), expected, "attention's prefill and its decoding")
    if short != tall:
        expected_sums, tilings = partial_sums(), f"attention's tiles of {short.lanes} and {tall.lanes} lanes"
        _require_equal(gpu, attend(prefill, short, partials=0), expected, tilings)
        _require_equal(gpu, attend(decoding, short, lanes=NEVER), expected, tilings)
        _require_equal(gpu, partial_sums(), expected_sums, tilings)
