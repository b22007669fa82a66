"""A step's one download and its uploads: one in all, or one for each KV group if there are several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.plan import group_copies, plan_attention
from reprise_kernels.interface import MAX_ALTERNATIVES, Ints, Limits, Rows, SamplerOutput, Step
from reprise_kernels.steps import plain_sampling
from reprise_kernels.walks import NO_WALKS, Walks

OUTPUT_WORDS = r.ALTERNATIVES.value + 2 * MAX_ALTERNATIVES
WORDS_PER_TOKEN = 512  # the first size of the upload's buffer, which grows when a step needs more
STEPS_IN_FLIGHT = 2
_NO_SAMPLING = plain_sampling(0)


class Division(NamedTuple):
    """What `plan_attention` must know of the model and the GPU."""

    task_rows: int
    lanes: int
    partials: int


def pack(step: Step, division: Division, walks: Walks = NO_WALKS, group: int = 0) -> list[Ints]:
    """The header and the sections of `records.py`, in order, with the slots and tasks of one KV group."""
    sampling = step.sampling
    rows, tasks, merges, tables = plan_attention(
        step.tokens, step.positions, step.parents, step.starts, step.cached, step.blocks, group, *division
    )
    copies = group_copies(step.copies)
    header = np.empty(r.HEADER.value, np.int32)
    outputs = np.empty((len(step.outputs), r.SAMPLING_WORDS.value), np.int32)
    edits = sampling.edit_values.view(np.int32)
    sections = [header, rows, outputs, tasks, merges, tables, copies, sampling.edit_tokens, edits, sampling.masks]
    sections += [walks.starts, walks.visits]
    starts = [0]
    for section in sections:
        starts.append(starts[-1] + section.size)
    header[: r.REPLAYS.value] = len(rows), len(tasks), len(merges), len(copies), len(outputs), *starts[2:7]
    header[r.REPLAYS.value :] = walks.replays, walks.sequences, *starts[-3:-1]
    edited_at, edits_at, masks_at = starts[7:10]

    fields, floats = outputs.T, outputs.view(np.float32).T
    fields[r.ROW.value] = step.outputs
    fields[r.SEED_LOW.value] = sampling.seeds
    fields[r.SEED_HIGH.value] = sampling.seeds >> 32
    fields[r.INDEX.value] = sampling.indices
    floats[r.TEMPERATURE.value] = sampling.temperature
    fields[r.TOP_K.value] = sampling.top_k
    floats[r.TOP_P.value] = sampling.top_p
    floats[r.MIN_P.value] = sampling.min_p
    fields[r.LOGPROBS.value] = sampling.logprobs
    fields[r.EDITS.value] = sampling.edit_starts[1:] - sampling.edit_starts[:-1]
    fields[r.EDITED_AT.value] = edited_at + sampling.edit_starts[:-1]
    fields[r.EDITS_AT.value] = edits_at + sampling.edit_starts[:-1] * r.EDIT_WORDS.value
    fields[r.MASK_AT.value] = 0
    if len(sampling.masks):
        fields[r.MASK_AT.value] = np.where(
            sampling.mask_rows < 0, 0, masks_at + sampling.mask_rows * sampling.masks.shape[1]
        )
    return sections


def _only_rows(step: Step) -> Step:
    """What attention reads of a step. All other kernels read the first group's words."""
    return step._replace(outputs=step.outputs[:0], copies=step.copies[:0], sampling=_NO_SAMPLING)


class Staging:
    """The pinned host memory of one step in flight."""

    def __init__(self, gpu: Gpu, limits: Limits) -> None:
        self.words: dict[int, Tensor] = {}  # for each KV group
        self.output = gpu.pinned((limits.outputs, OUTPUT_WORDS))
        self.wait: Callable[[], None] = lambda: None  # until the device is done with them


class Transfer:
    """A step's words and output on the device, and the pinned memory through which they pass.

    The device takes copies and launches in order, so one copy of each serves there. The host runs ahead of it, so
    steps take turns at two stagings. A group's words are replaced when a step outgrows them.
    """

    def __init__(self, gpu: Gpu, limits: Limits) -> None:
        self._gpu, self._first_size = gpu, WORDS_PER_TOKEN * limits.tokens
        self.group_words: dict[int, Tensor] = {}
        self._stagings = [Staging(gpu, limits) for _ in range(STEPS_IN_FLIGHT)]
        self._steps = 0  # whose download has been queued
        self.has_merges = False  # whether the last upload splits any task of attention
        self.add_groups(1)
        self.sampler_output = gpu.empty((limits.outputs, OUTPUT_WORDS), torch.int32)

    @property
    def words(self) -> Tensor:
        return self.group_words[0]

    @property
    def _staging(self) -> Staging:
        return self._stagings[self._steps % STEPS_IN_FLIGHT]

    def add_groups(self, groups: int) -> None:
        """Have words for so many KV groups."""
        for group in range(len(self.group_words), groups):
            self._reserve(group, self._first_size)

    def _reserve(self, group: int, words: int) -> None:
        with self._gpu.allocating("a step's description", 4 * words, "Lower engine.kv_cache_gb."):
            self.group_words[group] = self._gpu.empty((words,), torch.int32)
        for staging in self._stagings:
            staging.words[group] = self._gpu.pinned((words,))
        self.group_words[group][: r.HEADER.value].zero_()

    def count(self, rows: Rows) -> Tensor:
        """Points at the step's number of such rows."""
        return self.words[(r.TOKENS if rows == Rows.TOKENS else r.OUTPUTS).value :]

    def clear(self) -> None:
        """Make the step on the device an empty one, on which kernels change nothing."""
        for words in self.group_words.values():
            words[: r.HEADER.value].zero_()

    def upload(self, step: Step, divisions: Sequence[Division], walks: Walks = NO_WALKS) -> bool:
        """There is a division for each KV group. Returns whether any words were replaced, which leaves the GPU idle."""
        staging, replaced = self._staging, False
        staging.wait()  # at once, unless its last step was abandoned
        self.has_merges = False
        for group, division in enumerate(divisions):
            sections = pack(_only_rows(step), division, group=group) if group else pack(step, division, walks)
            self.has_merges |= bool(sections[0][r.MERGES.value])
            size = sum(section.size for section in sections)
            if size > len(self.group_words[group]):
                self._gpu.wait()  # a step in flight uses the old words, and a graph that points at them
                self._reserve(group, 2 * size)
                replaced = True
            staged = staging.words[group][:size]
            np.concatenate(sections, axis=None, out=staged.numpy())
            self.group_words[group][:size].copy_(staged, non_blocking=True)
        return replaced

    def download(self, outputs: int) -> Callable[[], SamplerOutput]:
        """Queue the download that ends a step. The returned call waits for it."""
        staging, number = self._staging, self._steps
        staged = staging.output[:outputs]
        staged.copy_(self.sampler_output[:outputs], non_blocking=True)
        staging.wait = self._gpu.mark()
        self._steps += 1

        def result() -> SamplerOutput:
            if self._steps > number + STEPS_IN_FLIGHT:
                raise RuntimeError(f"A step's output is gone once {STEPS_IN_FLIGHT} more steps have been submitted.")
            staging.wait()
            return _unpack(staged.numpy())

        return result


def _unpack(words: Ints) -> SamplerOutput:
    floats, middle = words.view(np.float32), r.ALTERNATIVES.value + MAX_ALTERNATIVES
    alternatives = words[:, r.ALTERNATIVES.value : middle]
    tokens = words[:, r.SAMPLED.value].copy()  # contiguous: for another layout numba would compile in mid-run
    return SamplerOutput(tokens, floats[:, r.SAMPLED_LOGPROB.value], alternatives, floats[:, middle:])
