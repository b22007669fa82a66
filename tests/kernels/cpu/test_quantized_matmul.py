import numpy as np
import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.cpu.backend import CpuKernels
from reprise_kernels.exact import products
from reprise_kernels.interface import ExpertWeights, Mixture
from tests.support.quantized import (
    LIMITS,
    STORAGES,
    ExactProductSuite,
    activations,
    apply,
    linear,
    random_weight,
)


class TestExact(ExactProductSuite):
    row_counts = (*range(1, 14), 200)

    def open(self, limits):
        return CpuKernels(limits, threads=2, exact=True)

    @pytest.mark.parametrize("storage", ["16 bits", "int4 with zeros and an order"])
    def test_a_gate_meets_its_own_partner(self, kernels, storage):
        gate, up = (random_weight(storage, seed, 41, 70) for seed in (0, 1))
        matrix, x = kernels.gated_matrix(gate, up), activations(0, 15, 70) / 8
        found = apply(kernels, x, 41, lambda source, out: kernels.gated(source, matrix, "silu", out))
        gates, ups = (torch.from_numpy(products.linear(x, weight)) for weight in (gate, up))
        torch.testing.assert_close(torch.from_numpy(found), torch.nn.functional.silu(gates) * ups)

    @pytest.mark.parametrize("storage", [name for name in STORAGES if name != "fp8"])
    def test_a_matrix_stays_packed(self, kernels, storage):
        (run,) = kernels.matrix([random_weight(storage, 0, 512, 1024)])
        assert run.packed.nbytes <= (0.55 if storage.startswith("int8") else 0.32) * 2 * 512 * 1024


@pytest.mark.parametrize("storage", ["nvfp4", "fp8"])
def test_each_row_goes_through_its_own_experts(storage):
    kernels, mixture = CpuKernels(LIMITS, 2, exact=storage != "fp8"), Mixture(5, 2, 70, 41, "silu", True)
    shapes = (41, 70), (41, 70), (70, 41)
    weights = [[random_weight(storage, 3 * e + i, *shape) for i, shape in enumerate(shapes)] for e in range(5)]
    experts, x = kernels.experts(mixture, (ExpertWeights(*one) for one in weights)), activations(0, 30, 70) / 8
    found = apply(kernels, x, 70, lambda source, out: kernels.mix_experts(source, source, experts, None, out))
    plain = [ExpertWeights(*one) for one in weights]
    expected = reference.mix_experts(torch.from_numpy(x), torch.from_numpy(x), mixture, plain).numpy()
    assert np.abs(found - expected).max() < 2e-3 * np.abs(expected).max()


class TestFp8:
    @pytest.fixture
    def kernels(self):
        return CpuKernels(LIMITS, threads=2)

    def test_it_is_right_and_row_invariant_beside_a_16_bit_part(self, kernels):
        parts, x = [random_weight("fp8", 0, 45, 203), random_weight("16 bits", 1, 19, 203)], activations(0, 30, 203)
        whole = linear(kernels, x, parts)
        expected = x.astype("f8") @ torch.cat([parts[0].dequantized(), parts[1]]).double().numpy().T
        assert np.abs(whole - expected).max() < 1e-6 * np.abs(expected).max()
        for rows in range(1, 14):
            assert np.array_equal(linear(kernels, x[-rows:], parts), whole[-rows:])

    def test_every_code_is_widened_exactly(self, kernels):
        weight = random_weight("fp8", 0, 256, 1)
        weight.codes.view(torch.uint8)[:, 0], weight.scales[:] = torch.arange(256), 1
        found = linear(kernels, np.ones((1, 1), "f4"), [weight])
        assert np.array_equal(found[0], weight.codes[:, 0].float().numpy(), equal_nan=True)

    def test_it_stays_packed(self, kernels):
        (run,) = kernels.matrix([random_weight("fp8", 0, 512, 1024)])
        assert run.packed.nbytes <= 0.55 * 2 * 512 * 1024

    def test_integers_are_refused_without_their_numerics(self, kernels):
        with pytest.raises(ValueError, match="exact-1"):
            kernels.matrix([random_weight("int4", 0, 4, 64)])
