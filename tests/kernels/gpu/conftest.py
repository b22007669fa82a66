import pytest
import torch

from reprise_kernels.devices import open_kernels, standing_in
from tests.support.kernel_suite import LIMITS

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def gpu():
    """The real GPU where there is one, else the interpreter."""
    from reprise_kernels.gpu.device import open_gpu

    if torch.cuda.is_available():
        return open_gpu()
    from tests.support.interpreter import InterpretedGpu

    return InterpretedGpu()


@pytest.fixture
def kernels(gpu):
    with standing_in(gpu):
        return open_kernels("cuda", "bfloat16", LIMITS, 1)
