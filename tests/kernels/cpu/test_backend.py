import torch

from reprise_kernels.cpu.backend import CpuKernels
from tests.support.kernel_suite import KernelSuite


class TestBfloat16OnThreeThreads(KernelSuite):
    def open(self, limits):
        return CpuKernels(limits, threads=3)


class TestFloat16OnOneThread(KernelSuite):
    dtype = torch.float16

    def open(self, limits):
        return CpuKernels(limits, threads=1)
