from reprise_kernels.cpu.backend import CpuKernels
from tests.support.delta_suite import DeltaSuite


class TestOnThreeThreads(DeltaSuite):
    def open(self, limits):
        return CpuKernels(limits, threads=3)
