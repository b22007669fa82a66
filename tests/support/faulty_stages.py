"""Stages and GPUs that are broken on purpose. They are here so that the GPU check's processes can import them."""

import os
import signal
import time

from tests.support.interpreter import InterpretedGpu


def crash(gpu, scale):
    print("so far")
    os.kill(os.getpid(), signal.SIGKILL)


def hang(gpu, scale):
    print("so far")
    time.sleep(600)


class WrongAttention(InterpretedGpu):
    def _interpret(self, kernel, programs, named):
        if kernel.fn.__name__ == "attend_kernel":
            named = named | {"scale": 2 * named["scale"]}
        super()._interpret(kernel, programs, named)


class NormThatSeesTheBatch(InterpretedGpu):
    def _interpret(self, kernel, programs, named):
        if kernel.fn.__name__ == "add_norm_kernel":
            named = named | {"eps": 1e-3 * int(named["count"][0])}
        super()._interpret(kernel, programs, named)
