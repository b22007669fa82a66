"""A worker's proof of its numerics: the hash of a small pass through every kind of kernel."""

from __future__ import annotations

import hashlib

import numpy as np
import torch

from reprise_kernels.interface import Dtype, Heads, Kernels, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step

_LONG_CONTEXT = 512
LIMITS = Limits(tokens=24, outputs=24, sequences=1, context=_LONG_CONTEXT + 1)
# What the probe must give under the numerics that are the same on all their hardware.
KNOWN = {("cpu-1", "bfloat16"): "49882b3b0e735ec2", ("cpu-1", "float16"): "49d4b1fed12309ef"}


def probe(kernels: Kernels, dtype: Dtype) -> str:
    """Run the probe on a device that was opened with `LIMITS`."""
    bits = np.random.PCG64(0)

    def values(*shape: int) -> torch.Tensor:
        return torch.from_numpy((bits.random_raw(shape) % 2039).astype(np.float32) - 1019) / 4096

    def weights(*shape: int) -> torch.Tensor:
        return values(*shape).to(getattr(torch, dtype))

    width, heads, vocabulary, tokens = 128, Heads(2, 1, 64), 200, LIMITS.tokens
    embedding, projection = kernels.matrix([weights(vocabulary, width)]), kernels.matrix([weights(2 * width, width)])
    mlp = kernels.gated_matrix(weights(width, width), weights(width, width))
    norm, rotary = kernels.table(values(width) + 1), kernels.table(4 * values(LIMITS.context, 2, 32))
    blocks = -(-tokens // kernels.block_size)
    cache = kernels.cache([KVGroup(1, heads)], blocks)
    residual = kernels.buffer(Rows.TOKENS, width, float32=True)
    x, y, qkv = (kernels.buffer(Rows.TOKENS, size) for size in (width, width, 2 * width))
    last, logits = kernels.buffer(Rows.OUTPUTS, width), kernels.buffer(Rows.OUTPUTS, vocabulary, float32=True)

    def forward() -> None:
        kernels.embed(embedding, 1.0, residual)
        kernels.add_norm(residual, None, None, norm, 1e-5, x)
        kernels.linear(x, projection, qkv)
        kernels.rotate_store(qkv, cache, 0, rotary, None, 1e-5)
        kernels.attend(qkv, cache, 0, 0.125, 0, x)
        kernels.gated(x, mlp, "silu", y)
        kernels.add_norm(residual, y, None, norm, 1e-5, x)
        kernels.take(x, last)
        kernels.linear(last, embedding, logits)
        kernels.sample(logits)

    pieces = [Piece(range(0, 7 * tokens, 7), range(blocks))]
    # The known hashes are stored in run folders, so their probe cannot grow.
    if (kernels.numerics, dtype) not in KNOWN:
        # On a GPU this second step is replayed as a graph, and its attention is split into segments and merged.
        # Its context is the first block, over and over.
        table = [0] * (_LONG_CONTEXT // kernels.block_size) + [1]
        pieces.append(Piece([3], table, _LONG_CONTEXT))
    digest = hashlib.sha256()
    for piece in pieces:
        step = plain_step([piece], temperature=1.5, seeds=2**62 + 1, indices=range(len(piece.tokens)), logprobs=0)
        output = kernels.run(step, forward)
        digest.update(output.tokens.tobytes() + output.logprobs.tobytes())
    return digest.hexdigest()[:16]
