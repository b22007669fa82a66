"""Engines for tests, and a drafter that knows the right outputs and lies about some."""

from dataclasses import replace
from functools import cache

import numpy as np

from drafters.protocol import Drafter, Drafts
from pipeline.engine.build import assemble, load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request, SpecDecodeStats
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DrafterConfig, DraftingConfig
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from tests.support.kv_invariants import check_block_manager


@cache
def opened(name, max_context=None, quantize="none"):
    checkpoint = resolve(ModelConfig(str(name), max_context=max_context, quantize=quantize))
    return checkpoint, load_tokenizer(checkpoint.folder)


def make_engine(
    name, drafter=None, *, kv_blocks=None, max_context=None, max_draft=8, adaptive=False, quantize="none", **engine
):
    """`drafter` is a config, or a drafter itself. `kv_blocks` counts blocks of 16 tokens, in every layer."""
    checkpoint, tokenizer = opened(name, max_context, quantize)
    if kv_blocks:
        model = checkpoint.architecture
        blocks, slot = kv_blocks * 16 * model.kv_bytes, model.cache_layout.slot_bytes
        engine["kv_cache_gb"] = (blocks + (slot and max(blocks, 2 * slot))) / 2**30
    config = EngineConfig(**{"device": "cpu", "threads": 1, "max_sequences": 16} | engine)
    if drafter is None or isinstance(drafter, DrafterConfig):
        return load_engine(checkpoint, tokenizer, config, drafter or DrafterConfig())
    weights, drafting = checkpoint.reader(), DraftingConfig(max_draft, adaptive)
    return assemble(checkpoint, weights, tokenizer, config, drafting, make=lambda *_: drafter)


def request(prompt, seed=0, key=None, **settings):
    return Request(seed if key is None else key, prompt, seed, SamplingParams().updated({"max_tokens": 24} | settings))


def generate(engine, requests):
    """The completions, in the requests' order. The block manager is checked after every step."""
    for one in requests:
        engine.submit(one)
    done = []
    while not engine.idle:
        done += engine.step()
        check_block_manager(engine.block_manager)
    assert engine.kv_use == 0
    by_key = {completion.key: completion for completion in done}
    assert len(by_key) == len(done) == len(requests)
    return [by_key[one.key] for one in requests]


def content(completions):
    return [replace(completion, spec_stats=SpecDecodeStats()) for completion in completions]


def plainly(name, requests, **engine):
    """Each request alone, with no drafter and nothing cached."""
    return content(generate(make_engine(name, max_sequences=1, prefix_cache=False, **engine), requests))


class Oracle(Drafter):
    """Drafts the given continuations, which it finds by seed. With `random`, in trees, among lies and nonsense."""

    def __init__(self, continuations, random=None):
        self.continuations, self.random, self.ahead = continuations, random, {}

    def start(self, seq_id, prompt, seed, params):
        assert seq_id not in self.ahead
        self.ahead[seq_id] = list(self.continuations.get(seed, []))

    def extend(self, seq_ids, starts, tokens, hidden):
        for seq_id, count in zip(seq_ids, np.diff(starts), strict=True):
            del self.ahead[seq_id][:count]

    def finish(self, seq_id):
        del self.ahead[seq_id]

    def propose(self, seq_ids, limits, min_prob):
        drafts = Drafts.empty(len(seq_ids), limits.max() + 2)
        for i, seq_id in enumerate(seq_ids):
            truth, tip, count = iter(self.ahead[seq_id]), -1, 0
            while count < limits[i] + 2:  # more than it may
                if self.random and self.random.random() < 0.35:
                    token = self.random.choice([-7, 10**6, *self.random.integers(0, 290, 40)])
                    drafts.tokens[i, count], drafts.parents[i, count] = token, self.random.integers(-1, count)
                else:
                    drafts.tokens[i, count], drafts.parents[i, count], tip = next(truth, 5), tip, count
                count += 1
            drafts.counts[i] = self.random.integers(0, count + 1) if self.random else count
            drafts.probs[i] = 0.9 ** np.arange(drafts.probs.shape[1])
        return drafts
