"""Packed weights are compared, which needs no launch. tests/long/new_weights.py runs whole models."""

import pytest
import torch

from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import ExpertWeights, Mixture
from tests.support.kernel_suite import LIMITS

WIDTH = 136  # three stretches of k, and the last is short


def weights(seed, *heights, width=WIDTH):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(height, width, generator=random).bfloat16() for height in heights]


def kept(weight):
    return weight.to("meta")


def tensors_of(*matrices):
    fields = [(matrix.panels, matrix.bias, matrix.quantization and matrix.quantization.scales) for matrix in matrices]
    return [tensor for own in fields for tensor in own if tensor is not None]


def assert_same(matrices, expected):
    for ours, theirs in zip(tensors_of(*matrices), tensors_of(*expected), strict=True):
        assert torch.equal(ours, theirs)


@pytest.fixture(params=[False, True], ids=["16 bits", "int8"])
def kernels(gpu, request):
    return GpuKernels(gpu, "bfloat16", LIMITS, exact=request.param)


def test_one_part_of_a_matrix_is_overwritten_though_it_shares_its_panels(kernels):
    old, new, bias = weights(0, 37, 5, 50), weights(1, 37, 5, 50), torch.arange(92.0)
    matrix = kernels.matrix(old, -bias)
    kernels.overwrite_matrix(matrix, [kept(old[0]), new[1], kept(old[2])], bias)
    assert_same(matrix, kernels.matrix([old[0], new[1], old[2]], bias))


def test_a_gate_is_overwritten_without_its_up(kernels):
    gate, up, new = weights(0, 21, 21, 21)
    matrix = kernels.gated_matrix(gate, up)
    kernels.overwrite_gated_matrix(matrix, new, kept(up))
    assert_same(matrix, kernels.gated_matrix(new, up))


def test_one_matrix_of_one_expert_is_overwritten(kernels):
    mixture = Mixture(experts=3, top_k=1, width=WIDTH, inner=21, activation="silu", normalise=True)
    biases = torch.ones(21), torch.ones(21), torch.ones(WIDTH)
    old = [ExpertWeights(*weights(seed, 21, 21), *weights(seed, WIDTH, width=21), biases) for seed in range(3)]
    changes = {"up": old[0].gate, "biases": tuple(2 * bias for bias in biases)}
    given = [ExpertWeights(*map(kept, expert[:3]), biases) for expert in old]
    given[1] = given[1]._replace(**changes)
    experts, expected = (
        kernels.experts(mixture, old),
        kernels.experts(mixture, [old[0], old[1]._replace(**changes), old[2]]),
    )
    kernels.overwrite_experts(experts, mixture, given)
    assert_same([experts.gate_up, experts.down], [expected.gate_up, expected.down])
