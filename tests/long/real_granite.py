"""Granite 3.1 1B-A400M on MT-bench's 80 first turns: `pytest -s tests/long/real_granite.py`. It fetches 2.7 GB."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def differences(model, tokenizer, answer):
    """For each token of the answer: the largest among its five alternatives, and whether it is transformers' best."""
    prompt, tokens = tokenizer.encode(answer["prompt"], add_special_tokens=False), answer["token_ids"]
    with torch.no_grad():
        rows = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].log_softmax(1)
    for row, token, top in zip(rows, tokens, answer["top_logprobs"], strict=True):
        yield max(abs(row[one["token_id"]].item() - one["logprob"]) for one in top), row.argmax().item() == token


def test_the_answers_are_sensible(answers):
    texts = {int(answer["id"]): answer["text"] for answer in answers}
    assert len(texts) == 80
    for question, text in texts.items():
        print(f"{question}: {text!r}")
        assert text.strip()
    assert all(word in texts[question] for question, word in EXPECTED.items())


def test_log_probabilities_are_those_of_transformers_but_for_near_ties(answers):
    """With 24 routers, nearly every prompt has a near tie. A token that takes the other expert differs by more."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    errors, same = np.array([pair for answer in answers for pair in differences(model, tokenizer, answer)]).T
    print(f"\n{len(errors)} tokens: median {np.median(errors):.4f}, largest {errors.max():.3f}, ", end="")
    print(f"within 0.02 {np.mean(errors < 0.02):.2%}, transformers' best token {same.mean():.2%}")
    assert np.median(errors) < 0.005
    assert np.mean(errors < 0.02) > 0.9
    assert same.mean() > 0.99
