import torch

from reprise_kernels.cpu.backend import CpuKernels
from tests.support.expert_suite import ExpertSuite


class TestBfloat16OnThreeThreads(ExpertSuite):
    def open(self, limits):
        return CpuKernels(limits, threads=3)


class TestFloat16OnOneThread(ExpertSuite):
    dtype = torch.float16

    def open(self, limits):
        return CpuKernels(limits, threads=1)
