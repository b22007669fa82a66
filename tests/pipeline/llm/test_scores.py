import numpy as np
import pytest
import torch
import transformers

from pipeline.api import UsageError
from pipeline.llm.llm import loaded_model_of
from tests.support.tiny import VOCABULARY, tiny_tokenizer


def test_scores_are_transformers_in_the_pairs_order_for_texts_and_ids_alike(llm, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    encode = tiny_tokenizer().encode
    texts = [("Is it?", " Yes."), ("Why?", " So."), ("Is it?", " No, never."), ("Is it?", " Yes.")]
    pairs = [(encode(context), encode(answer, add_special_tokens=False)) for context, answer in texts]
    scores = llm.score(texts)
    for (context, answer), score in zip(pairs, scores, strict=True):
        logprobs = model(torch.tensor([context + answer])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        assert (score.token_ids, score.error) == (answer, None)
        assert score.logprobs == pytest.approx(logprobs[range(len(answer)), answer].tolist(), abs=0.02)
    assert llm.score(pairs) == scores
    assert llm.score((torch.tensor(ids), answer) for (ids, _), (_, answer) in zip(pairs, texts, strict=True)) == scores
    assert llm.score([text, np.array(ids)] for (text, _), (_, ids) in zip(texts, pairs, strict=True)) == scores
    assert llm.score([]) == []


def test_generated_tokens_score_the_very_bits_that_they_were_stored_with(llm):
    rows = [{"prompt": "Hi", "sampling": {"temperature": temperature}} for temperature in (0, 50)]
    records = llm.generate(rows, logprobs=0, ignore_eos=True)
    scores = llm.score((record.prompt_token_ids, record.token_ids) for record in records)
    assert [score.logprobs for score in scores] == [record.logprobs for record in records]
    assert [score.greedy for score in scores] == [True, False]


def test_a_context_is_computed_once_wherever_its_pairs_stand(llm):
    contexts = [[first, *range(20, 34)] for first in range(100, 120)]  # short of a block, so no cache keeps them
    counters = loaded_model_of(llm)._engine.counters
    before = counters.prefill_tokens
    llm.score([(context, [answer]) for answer in (7, 8, 9) for context in contexts])
    assert counters.prefill_tokens - before <= len(contexts) * (15 + 2)


def test_a_pair_that_cannot_be_scored_holds_its_own_error(llm):
    pairs = [("Hi", ""), ("Hi", [VOCABULARY]), ("Hi", " you"), ([-1], "a"), ("Hi", [9] * 600), ([], "a")]
    scores = llm.score(pairs)
    codes = [score.error and score.error.partition(":")[0] for score in scores]
    assert codes == [
        "empty_continuation",
        "unknown_token",
        None,
        "unknown_token",
        "continuation_too_long",
        "empty_prompt",
    ]
    assert [score.logprobs is None for score in scores] == [code is not None for code in codes]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (("Hi", "yo"), "item 0 is 'Hi'"),
        ([("a", "b"), ("a", "b", "c")], "item 1"),
        ([("a", None)], "The continuation of pair 0"),
        ([("a", ["b", "c"])], "The continuation of pair 0"),
        ([([{"role": "user", "content": "Hi"}], "b")], "The context of pair 0"),
        ([(torch.ones(1, 3, dtype=torch.long), "b")], "The context of pair 0"),
        (None, "list of"),
    ],
)
def test_what_is_no_pair_is_refused(llm, pairs, message):
    with pytest.raises(UsageError, match=message):
        llm.score(pairs)
