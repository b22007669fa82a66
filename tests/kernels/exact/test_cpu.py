from reprise_kernels.cpu.backend import CpuKernels
from tests.support.exact_suite import ExactSuite


class TestCpu(ExactSuite):
    def open(self, limits):
        return CpuKernels(limits, threads=2, exact=True)
