"""The contract for one checkpoint: the same chats, run in each way that the engine can run them, give equal bits.

Each way also shows that it took place: that sequences were preempted, say, or that a tree's later branch was accepted.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.checking.teacher_forcing import TeacherForcer
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.speculation.drafter_config import DraftModelConfig
from tests.support.engines import Oracle, content, generate, make_engine, opened, request
from tests.support.kv_invariants import check_block_manager
from tests.support.tiny import VOCABULARY

HALF_BATCHES = {"overlap": True, "split_from": 2}
# Each node's parent, and whether its token is right. The tree's right path is not stored in its own order.
PATH = [(-1, True), (0, True), (1, False), (2, True)]
TREE = [(-1, False), (-1, True), (0, True), (1, False), (1, True), (4, True), (5, False)]


class ShapedDrafter(Oracle):
    """Drafts one shape each time, so that some nodes are accepted and some rejected."""

    def __init__(self, continuations, shape):
        super().__init__(continuations)
        self.shape = shape

    def propose(self, seq_ids, limits, min_prob):
        drafts = Drafts.empty(len(seq_ids), len(self.shape))
        drafts.counts[:], drafts.probs[:] = len(self.shape), 1
        for i, seq_id in enumerate(seq_ids):
            truth, depths = self.ahead[seq_id] + [5] * len(self.shape), {-1: -1}
            for node, (parent, right) in enumerate(self.shape):
                depths[node] = depths[parent] + 1
                drafts.parents[i, node] = parent
                drafts.tokens[i, node] = (truth[depths[node]] + (not right)) % VOCABULARY
        return drafts


def run_out_of_blocks(engine, every):
    """Have the youngest of several sequences preempted every so many steps, however little memory the model needs."""
    scheduler, step = engine._scheduler, engine.step

    def preempt_and_step():
        if engine.counters.steps % every == 0:
            engine.cancel([])  # which waits for the steps in flight
            if len(scheduler._running) > 1:
                scheduler._preempt_youngest()
        return step()

    engine.step = preempt_and_step


class Chats(NamedTuple):
    """A prompt with several children, and one that starts as it does. Some of them get a second turn."""

    prompt: int = 61  # tokens: more than any tiny model's window and a block
    children: int = 3
    output: int = 24
    second_turns: int = 2
    temperature: float = 4

    def request(self, prompt, seed):
        settings = {"temperature": self.temperature, "logprobs": 2, "ignore_eos": True, "presence_penalty": 0.5}
        return request(prompt, seed, max_tokens=self.output, **settings)

    def run(self, engine):
        """The requests of both turns, and their completions."""
        prompt = np.random.default_rng(0).integers(5, VOCABULARY, self.prompt).tolist()
        prompts = [*[prompt] * self.children, [*prompt[:-9], 9, 8, 7]]
        first = [self.request(tokens, seed) for seed, tokens in enumerate(prompts)]
        answers = generate(engine, first)
        second = [
            self.request([*asked.prompt, *answer.token_ids, 7, 8], len(first) + asked.seed)
            for asked, answer in zip(first[-self.second_turns :], answers[-self.second_turns :], strict=True)
        ]
        return first + second, content(answers + generate(engine, second))

    @property
    def blocks(self):
        """Just enough for a second turn."""
        return -(-(self.prompt + 2 * self.output + 2) // 16)


class Contract:
    """The first run is the standard for the others. By default it takes one request at a time, with nothing cached."""

    def __init__(self, model, chats, device="cpu", **first_run):
        self.model, self.chats, self.device = model, chats, device
        engine = self.engine(**first_run or {"max_sequences": 1, "prefix_cache": False})
        self.requests, self.expected = chats.run(engine)
        self.prompt_tokens = sum(len(one.prompt) for one in self.requests)
        assert len({tuple(one.token_ids) for one in self.expected}) == len(self.expected), "children are all alike"

    def engine(self, drafter=None, **engine):
        return make_engine(self.model, drafter, device=self.device, **engine)

    def holds(self, drafter=None, preempt_every=0, **engine):
        """Returns the engine's counters."""
        engine = self.engine(drafter, **engine)
        if preempt_every:
            run_out_of_blocks(engine, preempt_every)
        assert self.chats.run(engine)[1] == self.expected
        assert (engine.drafter is None) == (drafter is None)
        return engine.counters

    def holds_with_drafts(self, shape, **engine):
        counters = self.holds(ShapedDrafter({one.key: one.token_ids for one in self.expected}, shape), **engine)
        assert 0 < counters.accepted_tokens < counters.draft_tokens
        return counters

    def holds_with_draft_model(self, folder, **engine):
        return self.holds(DraftModelConfig(name=str(folder), adaptive=False, max_draft=4), **engine)

    def verifies(self, **engine):
        """Teacher forcing finds nothing in the right tokens, and finds a changed one."""
        checkpoint, tokenizer = opened(self.model)
        forcer = TeacherForcer(self.engine(**engine), ParamsCompiler(checkpoint, tokenizer), tokenizer)
        for one, completion in zip(self.requests, self.expected, strict=True):
            forcer.submit(one, completion.token_ids)
        right = self.expected[0].token_ids
        forcer.submit(replace(self.requests[0], key="changed"), [*right[:2], (right[2] + 1) % VOCABULARY, *right[3:]])
        done = {}
        while not forcer.engine.idle:
            done |= {one.completion.key: one for one in forcer.step()}
            check_block_manager(forcer.engine.block_manager)
        assert done.pop("changed").mismatches[0][:2] == (2, right[2])
        assert content(done[one.key].completion for one in self.requests) == self.expected
        assert not any(one.mismatches for one in done.values())


def check_contract(model):
    """Each way on its own, on the CPU."""
    chats = Chats()
    contract = Contract(model, chats)
    assert contract.holds(max_sequences=2, threads=2).prefill_tokens < contract.prompt_tokens / 2
    uncached = contract.holds(threads=3, prefix_cache=False)
    assert uncached.prefill_tokens == contract.prompt_tokens - (chats.children - 1) * (chats.prompt - 1)
    contract.holds(max_step_tokens=7)
    assert contract.holds(preempt_every=9).preemptions
    contract.holds(kv_blocks=chats.blocks)
    contract.holds_with_drafts(PATH)
    contract.holds_with_drafts(TREE)
    contract.holds_with_drafts(TREE, kv_blocks=chats.blocks, max_step_tokens=19, preempt_every=5)
    contract.holds(overlap=True)
    contract.holds_with_drafts(TREE, **HALF_BATCHES)
    own_drafts = contract.holds_with_draft_model(model)
    assert own_drafts.accepted_tokens == own_drafts.draft_tokens > 0
    contract.verifies()


def check_contract_briefly(model, device, temperature=4):
    """Several ways at once, in few steps, for Triton's interpreter."""
    chats = Chats(prompt=45, children=2, output=7, second_turns=1, temperature=temperature)
    contract = Contract(model, chats, device, max_step_tokens=128, prefix_cache=False, overlap=False)
    cramped = contract.holds_with_drafts(TREE, preempt_every=5, max_step_tokens=27, **HALF_BATCHES)
    assert cramped.preemptions
    assert cramped.prefill_tokens < contract.prompt_tokens
    contract.verifies(max_step_tokens=128)
