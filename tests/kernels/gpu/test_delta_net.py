import pytest

from reprise_kernels.devices import open_kernels, standing_in
from reprise_kernels.interface import DeltaHeads
from tests.support.delta_suite import SMALL, DeltaSuite


class TestBfloat16(DeltaSuite):
    tolerance = 2**-8
    length = 10
    shapes = (SMALL, DeltaHeads(2, 2, 100, 24, 2))  # the second has two strips

    @pytest.fixture(autouse=True)
    def _gpu(self, engine_gpu):
        self.gpu = engine_gpu

    def open(self, limits):
        with standing_in(self.gpu):
            return open_kernels("cuda", "bfloat16", limits, 1)
