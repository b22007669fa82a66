"""Turns the scheduled sequences and their drafts into a `Step`, and runs it through the decoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.sampling.logit_edits import NO_EDITS, LogitEdits, write_edits
from pipeline.engine.scheduler import SchedulerOutput
from pipeline.engine.scoring import forcing_edits
from pipeline.errors import RowError
from reprise_kernels.compiling import compiled
from reprise_kernels.interface import NO_STATE_SLOTS, SamplerOutput, SamplingMetadata, Step
from reprise_kernels.steps import Piece, plain_step

if TYPE_CHECKING:
    from pipeline.model.decoder import Decoder

_FORBIDDEN = -1  # replaces a drafted token that must not be accepted
_NO_DRAFT = np.empty(0, np.int32)


class ModelRunnerOutput(NamedTuple):
    step: Step
    sampler_output: SamplerOutput
    output_starts: (
        np.ndarray
    )  # [S + 1] each sequence's output rows: its last token's, and then its draft's; or scored ones
    drafts: Drafts  # to verify: those that were run, without the tokens that a grammar forbids
    grammar_errors: dict[int, RowError]  # by seq_id: why no token could be allowed


class _StepEdits(NamedTuple):
    starts: np.ndarray  # all three as SamplingMetadata's `edit_` fields
    tokens: np.ndarray
    values: np.ndarray


def _joined(counts: np.ndarray, parts: list[LogitEdits]) -> _StepEdits:
    """`counts` is a zero, and then the number of edits of each output row."""
    tokens = np.concatenate([edits.tokens for edits in parts])
    values = np.concatenate([edits.values for edits in parts])
    return _StepEdits(counts.cumsum(dtype=np.int32), tokens, values)


class _GrammarMasks(NamedTuple):
    mask_rows: np.ndarray  # this and `masks` as in SamplingMetadata
    masks: np.ndarray
    drafts: Drafts
    errors: dict[int, RowError]


class SubmittedStep(NamedTuple):
    scheduled: SchedulerOutput
    step: Step
    output_starts: np.ndarray
    grammar: _GrammarMasks
    wait: Callable[[], SamplerOutput]


@compiled
def _flatten(
    scheduled: SchedulerOutput, drafts: Drafts, cached: np.ndarray, sequence_tokens: np.ndarray
) -> tuple[np.ndarray, ...]:
    """A Step's tokens, positions, parents, starts and outputs; then each output's seq_id, and `output_starts`."""
    rows, sequences = scheduled.counts.sum() + drafts.counts.sum(), len(scheduled.seq_ids)
    tokens, positions, parents = np.empty(rows, np.int32), np.empty(rows, np.int32), np.empty(rows, np.int32)
    outputs, output_seq_ids = np.empty(rows, np.int32), np.empty(rows, np.intp)  # numpy indexes fastest with intp
    starts, output_starts = np.zeros(sequences + 1, np.int32), np.zeros(sequences + 1, np.int32)
    row = output = 0
    for i, seq_id in enumerate(scheduled.seq_ids):
        for position in range(cached[i], cached[i] + scheduled.counts[i]):
            tokens[row], positions[row] = sequence_tokens[seq_id, position], position
            parents[row] = row - 1 if position > cached[i] else -1
            row += 1
        root = row - 1  # the sequence's last token, from which its draft branches
        for node in range(drafts.counts[i]):
            tokens[row] = drafts.tokens[i, node]
            parents[row] = root + 1 + drafts.parents[i, node]
            positions[row] = positions[parents[row]] + 1
            row += 1
        for output_row in range(root if scheduled.sampled[i] else row - scheduled.scored[i], row):
            outputs[output], output_seq_ids[output] = output_row, seq_id
            output += 1
        starts[i + 1], output_starts[i + 1] = row, output
    return tokens, positions, parents, starts, outputs[:output], output_seq_ids[:output], output_starts


class ModelRunner:
    def __init__(self, decoder: Decoder, block_manager: BlockManager) -> None:
        self.decoder, self.block_manager, self.sequences = decoder, block_manager, block_manager.sequences
        self._edit_scratch = np.full(self.sequences.vocabulary, -1, np.int32)
        self._no_masks = np.empty((0, -(-self.sequences.vocabulary // 32)), np.int32)

    def submit(self, scheduled: SchedulerOutput, drafts: Drafts) -> SubmittedStep:
        manager, sequences = self.block_manager, self.sequences
        cached = manager.computed[scheduled.seq_ids]
        tokens, positions, parents, starts, outputs, output_seq_ids, output_starts = _flatten(
            scheduled, drafts, cached, sequences.tokens
        )
        edits = self._logit_edits(scheduled, drafts, output_starts)
        grammar = self._grammar_masks(scheduled, drafts, output_starts)
        sampling = self._sampling(output_seq_ids, positions[outputs], edits, grammar.mask_rows, grammar.masks)
        max_outputs = self.decoder.kernels.limits.outputs
        blocks, copies, states = manager.begin_step(scheduled.seq_ids, scheduled.counts, starts, max_outputs)
        step = Step(tokens, positions, parents, starts, cached, blocks, outputs, copies, sampling, states)
        return SubmittedStep(scheduled, step, output_starts, grammar, self.decoder.submit(step))

    def wait(self, submitted: SubmittedStep) -> ModelRunnerOutput:
        _, step, output_starts, grammar, wait = submitted
        sampled = wait()
        if self.decoder.model.draft_head:  # whose steps reuse these arrays before the engine is done with them
            sampled = SamplerOutput._make(array.copy() for array in sampled)
        return ModelRunnerOutput(step, sampled, output_starts, grammar.drafts, grammar.errors)

    def apply_copies(self) -> None:
        """Run the KV copies that the next step would begin with. No step may be in flight."""
        if len(copies := self.block_manager.take_copies()):
            step = plain_step([Piece([0])], outputs=[], groups=self.block_manager.groups)
            self.decoder.copy_slots(step._replace(copies=copies, states=NO_STATE_SLOTS))

    def sampling_after(self, seq_ids: np.ndarray, paths: np.ndarray) -> SamplingMetadata:
        """How the target would sample after each of these drafted paths [S, depth], but without any constraint.

        It asks for the log-probability of each pick.
        """
        sequences, counts, parts = self.sequences, np.zeros(len(seq_ids) + 1, np.int32), [NO_EDITS]
        for i, seq_id in enumerate(seq_ids.tolist() if sequences.edits else ()):
            if (params := sequences.edits.get(seq_id)) is not None:
                known = np.append(sequences.all_tokens(seq_id), paths[i])
                prompt_length = sequences.prompt_length[seq_id]
                parts.append(write_edits(params, known, prompt_length, _NO_DRAFT, _NO_DRAFT, self._edit_scratch))
                counts[i + 1] = parts[-1].counts[0]
        positions = sequences.length[seq_ids] - 1 + paths.shape[1]
        unmasked = np.full(len(seq_ids), -1, np.int32)
        sampling = self._sampling(seq_ids, positions, _joined(counts, parts), unmasked, self._no_masks)
        return sampling._replace(logprobs=np.zeros(len(seq_ids), np.int32))

    def _sampling(
        self, seq_ids: np.ndarray, positions: np.ndarray, edits: _StepEdits, mask_rows: np.ndarray, masks: np.ndarray
    ) -> SamplingMetadata:
        """For output rows of these sequences, at these positions."""
        sequences = self.sequences
        return SamplingMetadata(
            seeds=sequences.seeds[seq_ids],
            indices=positions + 1 - sequences.prompt_length[seq_ids],
            temperature=sequences.temperature[seq_ids],
            top_k=sequences.top_k[seq_ids],
            top_p=sequences.top_p[seq_ids],
            min_p=sequences.min_p[seq_ids],
            logprobs=sequences.logprobs[seq_ids],
            edit_starts=edits.starts,
            edit_tokens=edits.tokens,
            edit_values=edits.values,
            mask_rows=mask_rows,
            masks=masks,
        )

    def _logit_edits(self, scheduled: SchedulerOutput, drafts: Drafts, output_starts: np.ndarray) -> _StepEdits:
        sequences = self.sequences
        counts = np.zeros(output_starts[-1] + 1, np.int32)  # a zero, and then each output row's
        if not (sequences.edits or sequences.scoring):
            return _StepEdits(counts, NO_EDITS.tokens, NO_EDITS.values)
        parts = [NO_EDITS]
        for i, seq_id in sorted(scheduled.sampled_among(sequences.edits) + scheduled.scoring()):
            if scheduled.scored[i]:
                edits = forcing_edits(sequences.next_to_score(seq_id, scheduled.scored[i]))
            else:
                known, prompt_length = sequences.all_tokens(seq_id), sequences.prompt_length[seq_id]
                draft, parents = drafts.tokens[i, : drafts.counts[i]], drafts.parents[i]
                edits = write_edits(sequences.edits[seq_id], known, prompt_length, draft, parents, self._edit_scratch)
            counts[output_starts[i] + 1 : output_starts[i + 1] + 1] = edits.counts
            parts.append(edits)
        return _joined(counts, parts)

    def _grammar_masks(self, scheduled: SchedulerOutput, drafts: Drafts, output_starts: np.ndarray) -> _GrammarMasks:
        sequences, words = self.sequences, self._no_masks.shape[1]
        mask_rows = np.full(output_starts[-1], -1, np.int32)
        if not sequences.grammars:
            return _GrammarMasks(mask_rows, self._no_masks, drafts, {})
        masks: list[np.ndarray] = []
        errors: dict[int, RowError] = {}
        drafts = drafts._replace(tokens=drafts.tokens.copy())
        for i, seq_id in scheduled.sampled_among(sequences.grammars):
            draft, parents = drafts.tokens[i, : drafts.counts[i]], drafts.parents[i]
            try:
                node_masks, forbidden = sequences.grammars[seq_id].draft_masks(
                    sequences.output_tokens(seq_id), draft, parents
                )
            except RowError as error:
                errors[seq_id] = error
                node_masks, forbidden = {-1: np.zeros(words, np.int32)}, list(range(len(draft)))
            for node in forbidden:
                draft[node] = _FORBIDDEN
            for node, mask in node_masks.items():
                mask_rows[output_starts[i] + 1 + node] = len(masks)
                masks.append(mask[:words])
        return _GrammarMasks(mask_rows, np.array(masks, np.int32).reshape(-1, words), drafts, errors)
