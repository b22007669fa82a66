import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from reprise_kernels import noise
from reprise_kernels.cpu import gumbel as cpu
from reprise_kernels.gpu.gumbel import gumbel, gumbel_of


@triton.jit
def noise_kernel(key, out, SPAN: tl.constexpr):
    start = tl.program_id(0) * SPAN
    tl.store(out + start + tl.arange(0, SPAN), gumbel(tl.load(key), tl.load(key + 1), tl.load(key + 2), start, SPAN))


@triton.jit
def words_kernel(words, out, SPAN: tl.constexpr):
    tl.store(out + tl.arange(0, SPAN), gumbel_of(tl.load(words + tl.arange(0, SPAN)).to(tl.uint32)))


@pytest.mark.parametrize(("seed", "index"), [(0, 0), (2**63 - 1, 2**31 - 1), (0x1234_5678_9ABC_DEF0, 77)])
def test_the_noise_has_the_bits_of_the_cpus(gpu, seed, index):
    size, span = 131_072, 4096
    key = torch.from_numpy(np.array([seed, index], np.int64).view(np.int32)).to(gpu.device)
    out = gpu.empty((size,), torch.float32)
    gpu.launch(noise_kernel, (size // span,), key, out, span, num_warps=16)
    assert np.array_equal(out.cpu().numpy().view(np.int32), cpu.noise(seed, index, size).view(np.int32))


def test_the_extreme_words_give_finite_noise(gpu):
    words = np.array([0, 1, 2**30 - 1, 2**30, 2**31, 2**32 - 300, 2**32 - 2, 2**32 - 1], np.uint32)
    out = gpu.empty((len(words),), torch.float32)
    gpu.launch(words_kernel, (1,), torch.from_numpy(words.view(np.int32)).to(gpu.device), out, len(words), num_warps=1)
    uniform = np.minimum(((words.astype(np.float32) + np.float32(0.5)) * 2.0**-32).astype(float), noise.BELOW_ONE)
    assert out.cpu().numpy() == pytest.approx(-np.log(-np.log1p(-uniform)), rel=1e-6)
    assert out.max() <= noise.LARGEST
