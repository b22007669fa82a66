"""Turns a plan and its drafts into a step, and runs it through the decoder."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.sampling.logit_edits import write_edits
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.errors import RowError
from reprise_kernels.compiling import compiled
from reprise_kernels.interface import SamplerOutput, SamplingMetadata, Step

if TYPE_CHECKING:
    from pipeline.model.decoder import Decoder

_NO_EDITS = np.empty(0, np.int32), np.empty((0, 3), np.float32)
BARRED = -1  # in place of a drafted token that cannot be accepted


class ModelRunnerOutput(NamedTuple):
    sampler_output: SamplerOutput
    first_outputs: np.ndarray  # [S + 1] a sequence's output rows: its last known token's, then its draft's
    failures: dict[int, RowError]  # by slot: why no token could be allowed
    step: Step


@compiled
def _lay_out(
    slots: np.ndarray,
    counts: np.ndarray,
    sampled: np.ndarray,
    cached: np.ndarray,
    known: np.ndarray,
    draft_counts: np.ndarray,
    draft_tokens: np.ndarray,
    draft_parents: np.ndarray,
) -> tuple[np.ndarray, ...]:
    rows = counts.sum() + draft_counts.sum()
    tokens, positions, parents = np.empty(rows, np.int32), np.empty(rows, np.int32), np.empty(rows, np.int32)
    outputs, owners = np.empty(rows, np.int32), np.empty(rows, np.int32)
    starts, first_outputs = np.zeros(len(slots) + 1, np.int32), np.zeros(len(slots) + 1, np.int32)
    row = output = 0
    for i in range(len(slots)):
        for place in range(cached[i], cached[i] + counts[i]):
            tokens[row], positions[row] = known[slots[i], place], place
            parents[row] = row - 1 if place > cached[i] else -1
            row += 1
        root = row - 1
        for node in range(draft_counts[i]):
            tokens[row], parents[row] = draft_tokens[i, node], root + 1 + draft_parents[i, node]
            positions[row] = positions[parents[row]] + 1
            row += 1
        for drawn in range(root, row if sampled[i] else root):
            outputs[output], owners[output] = drawn, slots[i]
            output += 1
        starts[i + 1], first_outputs[i + 1] = row, output
    return tokens, positions, parents, starts, outputs[:output], owners[:output], first_outputs


class ModelRunner:
    def __init__(self, decoder: Decoder, block_manager: BlockManager) -> None:
        self.decoder, self.block_manager, self.sequences = decoder, block_manager, block_manager.sequences
        self._entries = np.full(self.sequences.vocabulary, -1, np.int32)

    def run(self, plan: SchedulerOutput, drafts: Drafts) -> ModelRunnerOutput:
        """Drafted tokens that a grammar forbids are replaced by BARRED in `drafts`."""
        block_manager, sequences = self.block_manager, self.sequences
        cached = block_manager.computed[plan.slots]
        tokens, positions, parents, starts, outputs, owners, first_outputs = _lay_out(
            *plan, cached, sequences.tokens, drafts.counts, drafts.tokens, drafts.parents
        )
        failures: dict[int, RowError] = {}
        sampling = SamplingMetadata(
            sequences.seeds[owners],
            positions[outputs] + 1 - sequences.prompt_length[owners],
            sequences.temperature[owners],
            sequences.top_k[owners],
            sequences.top_p[owners],
            sequences.min_p[owners],
            sequences.logprobs[owners],
            *self._edits(plan, drafts, first_outputs),
            *self._masks(plan, drafts, first_outputs, failures),
        )
        blocks = block_manager.blocks[plan.slots, : block_manager.held[plan.slots].max()]
        step = Step(tokens, positions, parents, starts, cached, blocks, outputs, block_manager.take_copies(), sampling)
        return ModelRunnerOutput(self.decoder.run(step), first_outputs, failures, step)

    def _edits(
        self, plan: SchedulerOutput, drafts: Drafts, first_outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sequences = self.sequences
        counts = np.zeros(first_outputs[-1] + 1, np.int32)
        if not sequences.edits:
            return counts, *_NO_EDITS
        tokens, values = [_NO_EDITS[0]], [_NO_EDITS[1]]
        for i, slot in among(plan, sequences.edits):
            draft = drafts.tokens[i, : drafts.counts[i]], drafts.parents[i]
            known = sequences.known(slot), sequences.prompt_length[slot]
            written = write_edits(*known, *draft, self._entries, *sequences.edits[slot])
            counts[first_outputs[i] + 1 : first_outputs[i + 1] + 1] = written[0]
            tokens.append(written[1])
            values.append(written[2])
        return counts.cumsum(dtype=np.int32), np.concatenate(tokens), np.concatenate(values)

    def _masks(
        self, plan: SchedulerOutput, drafts: Drafts, first_outputs: np.ndarray, failures: dict[int, RowError]
    ) -> tuple[np.ndarray, np.ndarray]:
        sequences, words = self.sequences, -(-self.sequences.vocabulary // 32)
        rows, masks = np.full(first_outputs[-1], -1, np.int32), list[np.ndarray]()
        for i, slot in among(plan, sequences.grammars):
            root, outputs = first_outputs[i] + 1, {-1: sequences.output(slot)}
            for node in range(-1, drafts.counts[i]):
                if node >= 0:
                    token, parent = int(drafts.tokens[i, node]), int(drafts.parents[i, node])
                    if rows[root + parent] < 0 or not masks[rows[root + parent]][token // 32] >> token % 32 & 1:
                        drafts.tokens[i, node] = BARRED
                    if drafts.tokens[i, node] == BARRED or sequences.is_end(slot, token):
                        continue
                    outputs[node] = [*outputs[parent], token]
                try:
                    masks.append(sequences.grammars[slot].mask(outputs[node])[:words])
                    rows[root + node] = len(masks) - 1
                except RowError as failure:
                    if node >= 0:  # if it is the right token, the failure comes again when it is the last known one
                        drafts.tokens[i, node] = BARRED
                        continue
                    failures[slot] = failure
                    rows[root + node] = len(masks)
                    masks.append(np.zeros(words, np.int32))
        return rows, np.array(masks, np.int32).reshape(-1, words)


def among(plan: SchedulerOutput, chosen: Container[int]) -> list[tuple[int, int]]:
    """The (index in the plan, slot) of the chosen slots that draw a token in this step."""
    if not chosen:
        return []
    return [(i, slot) for i, slot in enumerate(plan.slots.tolist()) if slot in chosen and plan.sampled[i]]
