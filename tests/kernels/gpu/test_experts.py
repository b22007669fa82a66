import pytest
import torch

from reprise_kernels.gpu.backend import GpuKernels, buckets
from reprise_kernels.interface import DeviceError, Limits, Mixture
from tests.kernels.gpu.test_invariance import watched
from tests.support.expert_suite import Block, ExpertSuite

LIMITS = Limits(tokens=512, outputs=512, sequences=8, context=1024)
MIXTURE = Mixture(3, 1, 40, 24, "silu", True)


class TestBfloat16(ExpertSuite):
    """From the second of its steps on, each is a replay of graphs that were recorded with no rows at all."""

    tolerance = 2**-7  # the inner activations, the terms and their sum are each rounded
    row_counts = (1, 17, 100)

    @pytest.fixture(autouse=True)
    def _gpu(self, gpu):
        self.gpu = gpu

    def open(self, limits):
        return GpuKernels(self.gpu, "bfloat16", limits._replace(tokens=100, outputs=100))


def run_one_row(gpu):
    block = Block(GpuKernels(gpu, "bfloat16", LIMITS), MIXTURE, torch.bfloat16)
    block.run(*block.inputs(1))
    return block


def test_the_first_step_runs_every_variant_that_any_bucket_launches(gpu):
    variants = set()

    def note(name, arguments):
        variants.add(tuple((key, value) for key, value in arguments.items() if key.isupper() or "num_" in key))

    block = run_one_row(watched(gpu, note))
    proven = set(variants)
    variants.clear()
    for tokens in {tokens for tokens, _ in buckets(LIMITS)}:
        block.kernels._launch(block.forward, (tokens, 0))
    assert variants == proven
    assert len(proven) > 5


@pytest.mark.parametrize("activation", ["silu", None])
def test_a_gpu_whose_expert_tiles_sum_differently_is_refused(gpu, activation):
    def spoil(name, arguments):
        if name == "expert_matmul_kernel" and (arguments["HEIGHT"], arguments["ACTIVATION"]) == (16, activation):
            arguments["out"][3] *= 1.01

    if gpu.chip.tall_instructions:
        pytest.skip("this GPU has no tile of 16 rows")
    with pytest.raises(DeviceError, match=r"the experts' .* give different sums"):
        run_one_row(watched(gpu, spoil))
