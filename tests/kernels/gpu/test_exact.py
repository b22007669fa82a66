"""The Triton kernels of exact-1, other than the products, against the specification."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from reprise_kernels.gpu import exact_attention
from reprise_kernels.gpu.arithmetic import chain_matmul
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import Heads
from reprise_kernels.steps import Piece
from tests.support.compiler import A100, H100, NotingGpu
from tests.support.exact_suite import ExactSuite, Layer, assert_same, normal, path_to


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's maximum
class TestGpu(ExactSuite):
    draw_rows = 60 if torch.cuda.is_available() else 10

    @pytest.fixture(autouse=True)
    def _gpu(self, engine_gpu):
        self.gpu = engine_gpu

    def open(self, limits):
        return GpuKernels(self.gpu, "bfloat16", limits, exact=True)

    @pytest.mark.parametrize("window", [0, 140])
    def test_a_context_that_the_scratch_cannot_hold_is_scored_in_stretches(self, kernels, monkeypatch, window):
        monkeypatch.setattr(exact_attention, "SCORES", 128)
        layer, cached, parents = Layer(kernels, Heads(1, 1, 16), window=window, places=272), 254, [-1, 0, 0, 1, 2]
        rows = normal(0, cached + len(parents), layer.width)
        rows[200, 16:32] *= 4  # often the highest score, and not in the first stretch
        assert_same(layer.run(rows[:cached], Piece([0] * cached, layer.blocks)), layer.expected(rows[:cached]))
        tree = layer.run(rows[cached:], Piece([0] * len(parents), layer.blocks, cached, parents), outputs=True)
        for path in (path_to(3, parents), path_to(4, parents)):
            assert_same(tree[path], layer.expected(np.concatenate([rows[:cached], rows[cached:][path]]))[cached:])


@triton.jit
def chain_kernel(a, b, out, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    row, k, column = tl.arange(0, M)[:, None], tl.arange(0, K), tl.arange(0, N)[None, :]
    left, right = tl.load(a + row * K + k[None, :]), tl.load(b + k[:, None] * N + column)
    tl.store(out + row * N + column, chain_matmul(left, right, tl.load(out + row * N + column)))


def shared_offsets(ptx):
    """For each register that is loaded from shared memory, its offset in words from the address's register."""
    loads = re.findall(r"ld\.shared[.\w]*32\s+\{?([^}[]*?)\}?, \[%?\w+(?:\+(\d+))?\]", ptx)
    return {name: int(at or 0) // 4 + i for names, at in loads for i, name in enumerate(re.findall(r"%\w+", names))}


@pytest.mark.parametrize(
    ("chip", "shape", "warps"),
    [(H100, (64, 16, 128), 8), (A100, (128, 16, 4), 4), (H100, (2, 128, 16), 1), (A100, (1, 128, 16), 4)],
    ids=["prefill", "decoding", "recurrence", "sampler"],
)
def test_a_float32_dot_compiles_to_ascending_chains_of_fused_multiply_adds(chip, shape, warps):
    """The interpreter's dot rests on this. The left operand lies in shared memory row by row, so by ascending k."""
    gpu, memory = NotingGpu(chip), torch.empty(2**14, device="meta")
    gpu.launch(chain_kernel, (1,), memory, memory, memory, *shape, num_warps=warps)
    ptx = gpu.compile(gpu.launches[0]).ptx
    assert not re.search(r"\b(mma|wgmma|add(\.rn)?\.f32|mul(\.rn)?\.f32)\b", ptx)
    offsets, chains = shared_offsets(ptx), {}  # a chain is filed under the register with its sum so far
    for result, left, addend in re.findall(r"fma\.rn\.f32\s+(%\w+), (%\w+), %\w+, (%\w+);", ptx):
        chains[result] = [*chains.pop(addend, []), offsets[left]]
    assert len(chains) == max(shape[0] * shape[2] // (32 * warps), 1)
    assert all(chain == list(range(chain[0], chain[0] + shape[1])) for chain in chains.values())
