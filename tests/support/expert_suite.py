"""What every back end's routed experts must do. A subclass says how to open the device, and how close it is."""

import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.interface import ClampedGate, ExpertWeights, Mixture, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import LIMITS, noise, same_bits

CASES = {
    "plain": (Mixture(5, 2, 70, 41, "silu", True), {}),
    "softmax over all": (Mixture(19, 3, 32, 16, "silu", False), {"rows": Rows.OUTPUTS}),
    "shared expert": (Mixture(4, 4, 45, 70, "silu", True), {"shared": True}),
    "scales": (Mixture(3, 1, 33, 20, "gelu_tanh", True), {"scales": True}),
    "biases and clamps": (Mixture(6, 2, 40, 35, ClampedGate(1.702, 1.5), True), {"biases": True}),
}


class Block:
    """Random experts on a device, fed with rows and their router's logits."""

    def __init__(self, kernels, mixture, dtype, *, rows=Rows.TOKENS, shared=False, scales=False, biases=False):
        self.kernels, self.mixture, self.has_shared = kernels, mixture, shared
        width, inner = mixture.width, mixture.inner
        shapes = (inner, width), (inner, width), (width, inner)
        self.weights = [
            ExpertWeights(
                *((noise(10 * expert + i, *shape) / 4).to(dtype) for i, shape in enumerate(shapes)),
                tuple(noise(10 * expert + 5 + i, shape[0]) for i, shape in enumerate(shapes)) if biases else None,
            )
            for expert in range(mixture.experts)
        ]
        self.scales = noise(3, mixture.experts) if scales else None
        self.experts = kernels.experts(mixture, iter(self.weights), self.scales)
        self.x, self.shared, self.out = (kernels.buffer(rows, width) for _ in range(3))
        self.logits = kernels.buffer(rows, mixture.experts + shared, float32=True)

    def inputs(self, rows):
        """The logits have many ties."""
        return noise(1, rows, self.mixture.width), (2 * noise(2, rows, self.logits.width)).round() / 2

    def forward(self):
        self.kernels.mix_experts(self.x, self.logits, self.experts, self.shared if self.has_shared else None, self.out)

    def run(self, x, logits):
        for buffer, values in ((self.x, x), (self.logits, logits), (self.shared, x.flip(1))):
            self.kernels.write(buffer, values)
        self.kernels.run(plain_step([Piece([0] * len(x), range(16))]), self.forward)
        return self.kernels.read(self.out).cpu()

    def expected(self, x, logits):
        shared = x.flip(1) if self.has_shared else None
        return reference.mix_experts(x, logits, self.mixture, self.weights, self.scales, shared)


class ExpertSuite:
    dtype = torch.bfloat16
    tolerance = 1e-5  # of the largest value
    row_counts = (1, 2, 7, 13, 64, 250)  # the last gives an expert more than one block

    def open(self, limits):
        raise NotImplementedError

    def block(self, case):
        mixture, options = CASES[case]
        return Block(self.open(LIMITS), mixture, self.dtype, **options)

    @pytest.mark.parametrize("case", CASES)
    def test_experts_are_right_and_row_invariant(self, case):
        block = self.block(case)
        x, logits = block.inputs(self.row_counts[-1])
        whole, expected = block.run(x, logits), block.expected(x, logits)
        assert (whole - expected).abs().max() <= self.tolerance * expected.abs().max()
        for count in self.row_counts[:-1]:
            assert same_bits(block.run(x[-count:], logits[-count:]), whole[-count:]), count

    def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(self):
        block = self.block("plain")
        x, logits = block.inputs(9)
        clean = block.run(x, logits)
        logits[0], logits[1, 4], logits[2, 3], logits[3], x[4, 7] = (
            torch.nan,
            torch.nan,
            torch.inf,
            -torch.inf,
            torch.nan,
        )
        found = block.run(x, logits)
        assert found[:5].isnan().all()
        assert same_bits(found[5:], clean[5:])
        assert same_bits(block.run(*block.inputs(9)), clean)
