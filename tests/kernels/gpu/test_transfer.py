"""Two steps in flight."""

import gc

import numpy as np
import pytest
import torch

from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.interpreter import InterpretedGpu

SIZE = 700
BANS = (1, 2, 3, 4, 600, 5, 6, 7)  # the second step records the graphs, and the fifth outgrows the upload


class Picker:
    """Lower tokens are likelier, so a step that bans the first `n` picks the token `n`."""

    def __init__(self, gpu):
        self.kernels = GpuKernels(gpu, "bfloat16", Limits(1, 1, 1, 16))
        self.model = self.kernels.matrix([-torch.arange(SIZE)[:, None].bfloat16()])
        self.x = self.kernels.buffer(Rows.OUTPUTS, 1)
        self.logits = self.kernels.buffer(Rows.OUTPUTS, SIZE, float32=True)
        self.kernels.write(self.x, torch.ones(1, 1))

    def forward(self):
        self.kernels.linear(self.x, self.model, self.logits)
        self.kernels.sample(self.logits)

    def submit(self, bans):
        edits = {"edit_starts": [0, bans], "edit_tokens": range(bans), "edit_values": [[-np.inf, 1, 0]] * bans}
        step = plain_step([Piece([0])], logprobs=0, **edits)
        result = self.kernels.submit(step, self.forward)
        step.sampling.edit_tokens[:] = 0  # the caller may reuse its arrays at once
        return result

    def overlapped(self, bans):
        """Each step's token, waited for after the next step is submitted."""
        tokens, earlier = [], self.submit(bans[0])
        for count in bans[1:]:
            later = self.submit(count)
            tokens += earlier().tokens.tolist()
            earlier = later
        return (*tokens, *earlier().tokens.tolist())


def test_steps_in_flight_are_right_while_graphs_are_recorded_and_the_upload_grows(gpu):
    assert Picker(gpu).overlapped(BANS) == BANS


def test_an_output_holds_while_the_next_step_runs(gpu):
    picker = Picker(gpu)
    output = picker.submit(1)()
    logprob = output.logprobs[0]
    assert picker.submit(9)().logprobs[0] < logprob
    assert output.logprobs[0] == logprob


def test_an_abandoned_step_harms_no_other_and_its_overwritten_output_is_refused(gpu):
    picker = Picker(gpu)
    abandoned, *results = map(picker.submit, (1, 2, 3))
    assert [result().tokens[0] for result in results] == [2, 3]
    with pytest.raises(RuntimeError, match="output is gone"):
        abandoned()


def test_a_submit_waits_for_nothing_and_its_result_for_that_step_alone():
    gpu = InterpretedGpu()
    picker = Picker(gpu)
    picker.overlapped((1, 2))  # proves and records
    first = picker.submit(3)
    one_step = len(gpu.cuda.pending)
    second = picker.submit(4)
    assert len(gpu.cuda.pending) == 2 * one_step > 0
    first()
    assert len(gpu.cuda.pending) == one_step
    second()
    assert not gpu.cuda.pending


def test_without_the_wait_the_tokens_are_stale():
    gpu = InterpretedGpu()
    gpu.mark = lambda: lambda: None
    assert Picker(gpu).overlapped((1, 2, 3, 4)) != (1, 2, 3, 4)


def test_with_one_pinned_upload_a_step_runs_on_the_next_ones_words():
    picker = Picker(InterpretedGpu())
    first, second = picker.kernels._transfer._stagings
    second.words = first.words
    assert picker.overlapped((4, 3, 2, 1)) == (4, 2, 1, 1)


def test_with_one_pinned_download_an_output_is_lost_to_the_next_step():
    picker = Picker(InterpretedGpu())
    first, second = picker.kernels._transfer._stagings
    second.output = first.output
    output = picker.submit(1)()
    assert picker.submit(9)().logprobs[0] == output.logprobs[0]


def test_a_pass_that_waits_for_the_device_cannot_be_captured():
    gpu = InterpretedGpu()
    with pytest.raises(RuntimeError, match="capturing"):
        gpu.capture(gpu.empty((1,), torch.int32).item)
    assert gc.isenabled()
    gpu.wait()
