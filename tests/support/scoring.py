"""The contract for scoring: a score has the bits that generation stored, however the engine runs it."""

from dataclasses import replace

import numpy as np

from tests.support.contract import HALF_BATCHES, TREE, ShapedDrafter, run_out_of_blocks
from tests.support.engines import content, generate, make_engine, request
from tests.support.tiny import VOCABULARY


def to_score(prompt, continuation, key, **settings):
    return replace(request(prompt, key=key, **settings), continuation=continuation)


class ScoringContract:
    """Children of two prompts that begin alike. Each is generated, and then its first tokens are scored."""

    def __init__(self, model, device="cpu", prompt=61, output=40, lengths=(1, 40, 3, 1, 18), **engine):
        self.model, self.device = model, device
        first = np.random.default_rng(0).integers(5, VOCABULARY, prompt).tolist()
        self.prompts = [first, [*first[:-9], 9, 8, 7]]
        settings = {"temperature": 4, "logprobs": 2, "ignore_eos": True, "max_tokens": output}
        self.sampling = [
            request(tokens, len(lengths) * index + child, **settings)
            for index, tokens in enumerate(self.prompts)
            for child in range(len(lengths))
        ]
        self.generated = content(generate(self.engine(**engine), self.sampling))
        self.scoring, self.expected = [], []
        for asked, answer, length in zip(self.sampling, self.generated, lengths * 2, strict=True):
            self.scoring.append(to_score(asked.prompt, answer.token_ids[:length], f"score {asked.key}", logprobs=2))
            self.expected.append((answer.token_ids[:length], answer.logprobs[:length], answer.top_logprobs[:length]))

    def engine(self, drafter=None, **engine):
        return make_engine(self.model, drafter, device=self.device, **engine)

    def holds(self, preempt_every=0, generating=False, **engine):
        """`generating` samples the children again in the same steps, with drafts. Returns the counters."""
        drafter = ShapedDrafter({one.key: one.token_ids for one in self.generated}, TREE) if generating else None
        engine = self.engine(drafter, **engine)
        if preempt_every:
            run_out_of_blocks(engine, preempt_every)
        mixed = [one for pair in zip(self.scoring, self.sampling, strict=True) for one in pair]
        done = content(generate(engine, mixed if generating else self.scoring))
        scored = done[::2] if generating else done
        assert [(one.token_ids, one.logprobs, one.top_logprobs) for one in scored] == self.expected
        assert not generating or (done[1::2] == self.generated and engine.counters.accepted_tokens)
        return engine.counters

    @property
    def least_prefill(self):
        """Each prompt once. Each continuation then brings the prompt's last token, and all its own but the last."""
        return sum(len(prompt) - 1 for prompt in self.prompts) + sum(len(one.continuation) for one in self.scoring)


def check_scoring_contract(model):
    """Each way on its own, on the CPU."""
    contract = ScoringContract(model)
    contract.holds(max_sequences=1, prefix_cache=False)
    assert contract.holds(prefix_cache=False, threads=2).prefill_tokens == contract.least_prefill
    assert contract.holds().prefill_tokens < contract.least_prefill
    contract.holds(max_step_tokens=7)
    assert contract.holds(max_step_tokens=11, preempt_every=3).preemptions
    contract.holds(kv_blocks=7)
    contract.holds(max_step_tokens=32, **HALF_BATCHES)
    contract.holds(generating=True, max_step_tokens=48, preempt_every=7, **HALF_BATCHES)


def check_random_scoring(model, seeds):
    """Pairs cut from a few texts, in random orders and engines, against each pair alone. Returns the preemptions."""
    random = np.random.default_rng(0)
    start = random.integers(5, VOCABULARY, 70).tolist()
    texts = [start[:cut] + random.integers(5, VOCABULARY, 90 - cut).tolist() for cut in (70, 48, 33, 0)]
    requests = []
    for _ in range(10):
        cut = random.choice([1, 2, 16, 17, 33, 49, 60])
        prompt = texts[random.integers(4)][:cut]
        for text in texts[: random.integers(1, 5)]:
            requests.append(to_score(prompt, text[cut : cut + random.choice([1, 2, 16, 30])], len(requests)))
    expected = content(generate(make_engine(model, max_sequences=1, prefix_cache=False), requests))
    preemptions = 0
    for seed in seeds:
        random = np.random.default_rng(seed)
        engine = make_engine(
            model,
            max_sequences=int(random.choice([2, 5, 32])),
            max_step_tokens=int(random.choice([5, 16, 64, 512])),
            kv_blocks=int(random.choice([6, 9, 200])),
            prefix_cache=random.random() < 0.7,
            **(HALF_BATCHES if random.random() < 0.4 else {}),
        )
        if random.random() < 0.4:
            run_out_of_blocks(engine, int(random.integers(2, 6)))
        order = random.permutation(len(requests)) if random.random() < 0.3 else range(len(requests))
        assert content(generate(engine, [requests[i] for i in order])) == [expected[i] for i in order], seed
        preemptions += engine.counters.preemptions
    return preemptions
