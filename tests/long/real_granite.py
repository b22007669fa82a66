"""Granite 3.1 1B-A400M on MT-bench's 80 first turns: `pytest -s tests/long/real_granite.py`. It fetches 2.7 GB."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tests.support.jobs import Driver, Result

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
KEYS = ("dataset=mt-bench", "dataset.turns=1", "sampling.temperature=0", "sampling.max_tokens=64", "drafter=none")
# By question id, words that an answer to the point has.
EXPECTED = {81: "Hawai", 102: "Washington", 122: "fibonacci", 144: "DNA"}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """From a process of its own, so that its weights have left memory before transformers loads them."""
    scratch = tmp_path_factory.mktemp("granite")
    words = [f"model.name={MODEL}", *KEYS, "sampling.logprobs=5", "executor=local", "tracking=none"]
    with Driver([*words, f"output.dir={scratch / 'run'}"], scratch / "log") as driver:
        assert driver.wait(3600) == 0, driver.stderr
    return Result(scratch / "run").rows


class Float16Cache(DynamicCache):
    """Rounds keys and values as our KV cache does."""

    def update(self, keys, values, *arguments, **keywords):
        return super().update(keys.half().float(), values.half().float(), *arguments, **keywords)


def log_probabilities(model, tokenizer, answer, cache=None):
    """A row for each token of the answer."""
    prompt, tokens = tokenizer.encode(answer["prompt"], add_special_tokens=False), answer["token_ids"]
    with torch.no_grad():
        output = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens), cache=cache)
    return output.logits[0].log_softmax(1)


def describe(errors):
    return f"median {np.median(errors):.4f}, {np.mean(np.less(errors, 0.02)):.0%} within 0.02, most {max(errors):.2f}"


def test_the_answers_are_sensible(answers):
    texts = {int(answer["id"]): answer["text"] for answer in answers}
    assert len(texts) == 80
    for question, text in texts.items():
        print(f"{question}: {text!r}")
        assert text.strip()
    assert all(word in texts[question] for question, word in EXPECTED.items())


@pytest.mark.timeout(1800)  # transformers takes nine minutes of one core
def test_log_probabilities_are_as_close_to_transformers_as_a_float16_kv_cache_allows(answers):
    """With 24 routers nearly every text has near ties, which any rounding can tip, so no fixed bound holds.

    The yardstick is how far transformers moves from itself when its keys and values are rounded.
    """
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ours, yardstick, same = [], [], []
    for answer in answers:
        # A token's error is the largest among its five alternatives.
        ids = torch.tensor([[one["token_id"] for one in top] for top in answer["top_logprobs"]])
        found = torch.tensor([[one["logprob"] for one in top] for top in answer["top_logprobs"]])
        exact = log_probabilities(model, tokenizer, answer)
        rounded = log_probabilities(model, tokenizer, answer, Float16Cache())
        ours += (found - exact.gather(1, ids)).abs().amax(1).tolist()
        yardstick += (rounded - exact).gather(1, ids).abs().amax(1).tolist()
        same += (exact.argmax(1) == torch.tensor(answer["token_ids"])).tolist()
    print(f"\n{len(same)} tokens, of which {np.mean(same):.2%} are transformers' best.")
    print(f"Ours: {describe(ours)}. The yardstick: {describe(yardstick)}.")
    assert np.mean(same) > 0.99
    for share in (0.5, 0.9):
        assert np.quantile(ours, share) < 1.5 * np.quantile(yardstick, share)
