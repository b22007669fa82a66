"""An engine on a pretend decoder, for tests of the cache's accounting with any mix of windows and recurrence.

The decoder stores in each KV slot and state slot a hash of the tokens that it stands for, and fails on reading a wrong
one. It keeps to the kernel interface's rules on who may write what, and fails on a step that does not.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np

from drafters.model import ModelDrafter
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.engine import Engine
from pipeline.engine.kv.block_manager import BlockManager
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.draft_model_runner import DraftModelRunner
from pipeline.engine.speculation.spec_decoder import SpecDecoder
from reprise_kernels.interface import Limits, SamplerOutput
from tests.support.engines import opened
from tests.support.tiny import VOCABULARY


def next_token(prefix_hash, seed):
    return 5 + hash((prefix_hash, seed)) % 200


def continuation(prompt, seed, count):
    """What the pretend decoder generates."""
    state, tokens = 0, []
    for token in prompt:
        state = hash((state, token))
    for _ in range(count):
        tokens.append(next_token(state, seed))
        state = hash((state, tokens[-1]))
    return tokens


class SymbolicDecoder:
    def __init__(self, shape, limits, wrong_every=0):
        """A draft model is wrong at one position in so many."""
        self.kernels = SimpleNamespace(limits=limits, numerics="symbolic")
        self.model = SimpleNamespace(draft_head=None)
        self.shape, self.wrong_every = shape, wrong_every
        self.kv = [None] * (shape.blocks * 16)  # (group, position, the hash before the token, the hash after it)
        self.states, self.kept = [None] * shape.slots, {}

    def submit(self, step):
        return partial(self.run, step)

    def run(self, step):
        for group, source, target in step.copies.tolist():
            assert self.kv[source][0] == group
            self.kv[target] = self.kv[source]
        self._replay(step.states)
        hashes = []
        for sequence in range(len(step.cached)):
            self._store(step, sequence, hashes)
        for sequence in range(len(step.cached)):  # after all have stored, as one may spoil another's slot
            self._attend(step, sequence, hashes)
        if self.shape.slots:
            self._advance_states(step, hashes)
        tokens = [
            next_token(hashes[row], seed) + bool(self.wrong_every and step.positions[row] % self.wrong_every == 0)
            for row, seed in zip(step.outputs.tolist(), step.sampling.seeds.tolist(), strict=True)
        ]
        return SamplerOutput(np.array(tokens, np.int32), np.zeros(len(tokens), np.float32), None, None)

    def _slots(self, step, sequence, group, first, stop):
        indices = np.arange(first, stop)
        return (step.blocks[sequence, group, indices // 16] * 16 + indices % 16).tolist()

    def _store(self, step, sequence, hashes):
        cached, rows = int(step.cached[sequence]), range(*step.starts[sequence : sequence + 2])
        start = self.kv[self._slots(step, sequence, 0, cached - 1, cached)[0]][3] if cached else 0
        entries = []
        for row in rows:
            before = start if step.parents[row] < 0 else hashes[step.parents[row]]
            hashes.append(hash((before, int(step.tokens[row]))))
            entries.append((int(step.positions[row]), before, hashes[row]))
        for group in range(len(self.shape.windows)):
            for slot, entry in zip(
                self._slots(step, sequence, group, cached, cached + len(rows)), entries, strict=True
            ):
                self.kv[slot] = (group, *entry)

    def _attend(self, step, sequence, hashes):
        cached, (start, stop) = int(step.cached[sequence]), step.starts[sequence : sequence + 2]
        for group, window in enumerate(self.shape.windows):
            first = max(cached + 1 - window, 0) if window else 0
            seen = [self.kv[slot] for slot in self._slots(step, sequence, group, first, cached + stop - start)]
            assert [entry[3] for entry in seen[cached - first :]] == hashes[start:stop]
            chain = seen[: cached + 1 - first]
            assert [entry[:2] for entry in chain] == [(group, position) for position in range(first, cached + 1)]
            assert [entry[2] for entry in chain[1:]] == [entry[3] for entry in chain[:-1]]

    def _replay(self, states):
        for slot, first, stop in zip(states.replay_reads, states.replay_starts, states.replay_starts[1:], strict=False):
            state = self.states[slot]
            for output, written in zip(
                states.replay_outputs[first:stop], states.replay_writes[first:stop], strict=True
            ):
                state = hash((state, self.kept[output]))
                if written >= 0:
                    self.states[written] = state

    def _advance_states(self, step, hashes):
        reads, writes = step.states.reads.tolist(), step.states.writes.tolist()
        written = [slot for slot in writes if slot >= 0]
        assert len(set(written)) == len(written)
        kept_at = {row: step.states.keep_from + output for output, row in enumerate(step.outputs.tolist())}
        for sequence, (start, stop) in enumerate(zip(step.starts, step.starts[1:], strict=False)):
            state = self.states[reads[sequence]] if step.cached[sequence] else 0
            assert hash((state, int(step.tokens[start]))) == hashes[start]
            own = [row for row in range(start, stop) if writes[row] >= 0]
            for row in own:
                assert writes[row] not in reads[:sequence] + reads[sequence + 1 :]
                self.states[writes[row]] = hashes[row]
            self.kept |= {kept_at[row]: int(step.tokens[row]) for row in range(own[-1] + 1, stop)}


def symbolic_engine(
    model,
    shape,
    drafter=None,
    *,
    max_sequences=8,
    context=512,
    prefix_cache=True,
    max_draft=8,
    overlap=None,
    reserve_from=None,
):
    """`model` lends its tokenizer. `drafter` may be a `CacheShape`, for a draft model."""
    checkpoint, tokenizer = opened(model)
    compiler, limits = ParamsCompiler(checkpoint, tokenizer), Limits(*[shape.step_tokens] * 2, max_sequences, context)

    def runner(shape, wrong_every=0):
        manager = BlockManager(
            Sequences(max_sequences, context, VOCABULARY), shape, prefix_cache=prefix_cache, reserve_from=reserve_from
        )
        return ModelRunner(SymbolicDecoder(shape, limits, wrong_every), manager)

    target = runner(shape)
    if isinstance(drafter, type(shape)):
        drafter = ModelDrafter(DraftModelRunner(runner(drafter, wrong_every=7), compiler))
    spec_decoder = SpecDecoder(target, drafter, max_draft, adaptive=False)
    return Engine(target, spec_decoder, compiler, TextDecoder(tokenizer), "", "", overlap)
