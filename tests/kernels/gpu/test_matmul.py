import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.gpu import matmul, tiling
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import noise, same_bits


def product(kernels, x, matrix, width, activation=None, *, float32=False):
    source, out = (
        kernels.buffer(Rows.TOKENS, x.shape[1], float32=float32),
        kernels.buffer(Rows.TOKENS, width, float32=True),
    )
    kernels.write(source, x)
    kernels.run(
        plain_step([Piece([0] * len(x), range(80))], []),
        lambda: kernels.gated(source, matrix, activation, out) if activation else kernels.linear(source, matrix, out),
    )
    return kernels.read(out).cpu()


def random_values(seed, *shape):
    """Their sums round, so they depend on the order."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


@pytest.mark.parametrize("outputs", [300, tiling.WIDE])
def test_every_tile_for_a_weight_gives_the_same_bits(kernels, monkeypatch, outputs):
    x, gate, up = random_values(0, 131, 200), random_values(1, 150, 200) / 8, random_values(2, 150, 200)
    matrix, results = kernels.gated_matrix(gate, up), []
    for tile in tiling._candidates(kernels.gpu, outputs):
        monkeypatch.setattr(matmul, "choose_tile", lambda *_, tile=tile: tile._replace(stages=3))
        results.append(product(kernels, x, matrix, 150, "silu"))
    torch.testing.assert_close(results[0].double(), reference.gated(x, gate, up, "silu"), rtol=1e-4, atol=1e-3)
    assert all(same_bits(result, results[0]) for result in results[1:])


def test_rows_in_several_bands_and_weights_in_several_slabs_are_all_computed(gpu):
    kernels = GpuKernels(gpu, "bfloat16", Limits(1200, 1, 1, 1200))
    for rows, outputs in ((1200, 140), (3, 4200)):
        x, weight = noise(0, rows, 5), noise(1, outputs, 5).bfloat16()
        found = product(kernels, x, kernels.matrix([weight]), outputs, float32=True)
        assert torch.equal(found, reference.linear(x, weight).float())


def test_a_row_of_nan_leaves_nothing_behind_in_a_buffers_padding(kernels):
    x, y = kernels.buffer(Rows.TOKENS, 5), kernels.buffer(Rows.TOKENS, 5)
    matrix, step = kernels.matrix([torch.eye(5).bfloat16()]), plain_step([Piece([0])], [])
    kernels.write(x, torch.full((1, 5), torch.nan))
    kernels.run(step, lambda: kernels.linear(x, matrix, y))
    kernels.write(y, torch.ones(1, 5))
    kernels.run(step, lambda: kernels.linear(y, matrix, x))
    assert kernels.read(x).tolist() == [[1] * 5]
