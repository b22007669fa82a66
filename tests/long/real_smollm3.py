"""SmolLM3-3B on a few MT-bench questions: `pytest -s tests/long/real_smollm3.py`. It fetches 6 GB, and takes 8."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.data.sources.mt_bench import fetch_questions
from tests.support.jobs import Jobs, Result

MODEL = "HuggingFaceTB/SmolLM3-3B"
# By question id, words that a right answer has.
EXPECTED = {102: ["Washington"], 122: ["fibonacci(n - 1)"], 144: ["DNA", "RNA", "protein"]}
KEYS = ("sampling.temperature=0", "sampling.max_tokens=100", "sampling.logprobs=5", "drafter=none")


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """From a process of its own, so that its weights have left memory before transformers loads them."""
    questions = map(json.loads, fetch_questions().read_text().splitlines())
    rows = [
        {"id": one["question_id"], "prompt": one["turns"][0]} for one in questions if one["question_id"] in EXPECTED
    ]
    jobs = Jobs(MODEL, tmp_path_factory.mktemp("smollm3"))
    folder = jobs.new_folder()
    with jobs.start(rows, *KEYS, "model.template_args={enable_thinking: false}", folder=folder) as driver:
        assert driver.wait(3600) == 0, driver.stderr
    return Result(folder).rows


def float32_model():
    """Each module is in float32 only while it runs, which halves the memory. The weights are the same numbers."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="eager")

    def widen(module, _):
        module.stored, module.weight.data = module.weight.data, module.weight.data.float()

    def restore(module, *_):
        module.weight.data = module.stored

    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(restore)
    return model


def test_the_answers_are_sensible(answers):
    assert len(answers) == len(EXPECTED)
    for answer in answers:
        print(f"\n--- {answer['id']}\n{answer['text']}")
    for answer in answers:
        assert all(word in answer["text"] for word in EXPECTED[int(answer["id"])]), answer["text"]


def test_log_probabilities_are_within_two_hundredths_of_transformers(answers):
    tokenizer, model, errors = AutoTokenizer.from_pretrained(MODEL), float32_model(), []
    for answer in answers:
        prompt = tokenizer.encode(answer["prompt"], add_special_tokens=False)
        tokens = torch.tensor([prompt + answer["token_ids"][:-1]])
        with torch.no_grad():
            logits = model(tokens, logits_to_keep=len(answer["token_ids"])).logits[0]
        assert logits.dtype == torch.float32
        for row, top in zip(logits.log_softmax(1), answer["top_logprobs"], strict=True):
            errors += [abs(row[one["token_id"]].item() - one["logprob"]) for one in top]
    print(f"\nThe largest difference among {len(errors)} log-probabilities is {max(errors):.4f}.")
    assert max(errors) < 0.02
