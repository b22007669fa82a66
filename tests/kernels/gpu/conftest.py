import pytest
import torch

from reprise_kernels.devices import open_kernels, standing_in
from tests.support.kernel_suite import LIMITS

pytest.importorskip("triton")


def real_or_interpreted(**chip):
    from reprise_kernels.gpu.device import open_gpu

    if torch.cuda.is_available():
        return open_gpu()
    from tests.support.interpreter import InterpretedGpu

    return InterpretedGpu(**chip)


@pytest.fixture(scope="session")
def gpu():
    """The real GPU where there is one, else the interpreter with the tiles of sm_80."""
    return real_or_interpreted(architecture=80, processors=4)


@pytest.fixture(scope="session")
def engine_gpu():
    """Likewise with the tiles of sm_90, and the largest of them, which the interpreter runs fastest."""
    return real_or_interpreted(architecture=90, processors=1)


@pytest.fixture
def kernels(gpu):
    with standing_in(gpu):
        return open_kernels("cuda", "bfloat16", LIMITS, 1)
