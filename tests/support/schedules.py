"""The contract as a property: under a random schedule, each completion equals its plain run."""

import numpy as np

from tests.support.engines import Oracle, content, make_engine, plainly, request
from tests.support.kv_invariants import check_block_manager
from tests.support.tiny import END, VOCABULARY

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}, "why": {"type": "string"}}, "required": ["ok"]}


def random_settings(random, max_tokens):
    def token():
        return int(random.integers(5, VOCABULARY))

    most = int(random.integers(1, max_tokens + 1))
    options = [
        {"top_k": int(random.choice([1, 3, 50]))},
        {"top_p": float(random.choice([0.2, 0.9]))},
        {"min_p": 0.1},
        {"repetition_penalty": float(random.choice([0.7, 1.5]))},
        {"frequency_penalty": float(random.uniform(-2, 2))},
        {"presence_penalty": float(random.uniform(-2, 2))},
        {"logit_bias": {END: 12, token(): 10, token(): -100}},
        {"min_tokens": int(random.integers(0, most + 1))},
        {"stop": ["e", "th", "\n"]},
        {"stop_token_ids": [token() for _ in range(20)]},
        {"bad_words": ["ZZ", "a", "ZY"], "logit_bias": {62: 16, 61: 15}},
        {"logprobs": int(random.choice([0, 1, 20]))},
        [{"ignore_eos": True}, {"regex": "(ab|c+d){2,9}!"}, {"choices": ["yes, sure", "no"]}, {"json_schema": SCHEMA}][
            random.integers(4)
        ],
    ]
    settings = {"max_tokens": most, "temperature": float(random.choice([0, 0.7, 1, 3, 3]))}
    for option in options:
        settings |= option if random.random() < 0.22 else {}
    return settings


def random_requests(random, count, max_tokens, max_prompt):
    """Some prompts repeat an earlier one, and some start as it does."""
    prompts = []
    for _ in range(count):
        earlier = prompts[random.integers(len(prompts))] if prompts else []
        fresh = random.integers(2, VOCABULARY, random.integers(1, max_prompt)).tolist()
        choices = [fresh, earlier or fresh, (earlier[: random.integers(max_prompt)] + fresh)[:max_prompt]]
        prompts.append(choices[random.integers(3)])
    return [request(prompt, int(random.integers(2**63)), **random_settings(random, max_tokens)) for prompt in prompts]


def check_random_schedule(model, seed, *, count=24, max_tokens=40, max_prompt=60, **engine):
    """Returns the engine's counters, so that a caller can see that drafts were accepted and sequences preempted."""
    random = np.random.default_rng(seed)
    requests = random_requests(random, count, max_tokens, max_prompt)
    expected = plainly(model, requests, **engine)
    engine = make_engine(
        model,
        Oracle({completion.key: completion.token_ids for completion in expected}, random),
        max_draft=int(random.choice([1, 5, 20])),
        # The budget goes by the clock, so in a short schedule it might draft nothing.
        adaptive=bool(random.random() < 0.25) and count >= 20,
        max_sequences=int(random.choice([2, 5, 32])),
        max_step_tokens=int(random.choice([3, 17, 64, 256])),
        kv_blocks=-(-(max_prompt + max_tokens) // 16) * int(random.choice([1, 2, 50])),
        prefix_cache=bool(random.random() < 0.7),
        split_from=int(random.choice([2, 4])),
        **{"threads": int(random.integers(1, 4)), "overlap": seed % 2 == 1} | engine,
    )
    queue, found = [requests[i] for i in random.permutation(count)], {}
    while queue or not engine.idle:
        for _ in range(min(random.choice([0, 0, 1, 8]), len(queue))):
            engine.submit(queue.pop(), urgent=random.random() < 0.2)
        found |= {completion.key: completion for completion in content(engine.step())}
        check_block_manager(engine.block_manager)
    for one, completion in zip(requests, expected, strict=True):
        assert found[one.key] == completion, one
    assert engine.drafter is not None
    return engine.counters
