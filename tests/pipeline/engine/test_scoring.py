import numpy as np
import pytest
import torch
import transformers

from pipeline.engine.speculation.drafter_config import SuffixConfig
from tests.support.engines import content, generate, make_engine, request
from tests.support.families import save_family
from tests.support.scoring import check_random_scoring, check_scoring_contract, to_score
from tests.support.tiny import VOCABULARY, save_tiny


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, VOCABULARY, count).tolist()


def test_a_score_has_the_bits_of_generation_however_it_is_run(tiny_model):
    check_scoring_contract(tiny_model)


def test_so_it_has_with_sliding_windows(tmp_path):
    layers = ["sliding_attention", "full_attention"]
    check_scoring_contract(save_tiny(tmp_path, "gemma3_text", sliding_window=7, layer_types=layers))


def test_so_it_has_with_a_recurrence_and_experts(tmp_path):
    check_scoring_contract(save_family(tmp_path, "qwen3_5_moe_text"))


def test_random_pairs_and_schedules_change_nothing(tiny_model):
    assert check_random_scoring(tiny_model, range(8))


def test_scores_are_those_of_transformers_up_to_the_contexts_end(tiny_model):
    """The last token needs no place in the context of 512, as in a window of lm-eval's rolling perplexity."""
    text = tokens(513)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([text[:-1]])).logits[0].log_softmax(-1)[range(512), text[1:]].tolist()
    requests = [to_score(text[:cut], text[cut:], cut) for cut in (1, 200, 512)]
    for one in generate(make_engine(tiny_model, max_step_tokens=100), requests):
        assert (one.finish_reason, one.token_ids, one.top_logprobs) == ("scored", text[one.key :], None)
        assert one.logprobs == pytest.approx(expected[one.key - 1 :], abs=0.03)


def test_a_continuation_is_greedy_only_if_every_token_is(tiny_model):
    engine = make_engine(tiny_model, max_step_tokens=5)
    [best] = generate(engine, [request([7, 8], temperature=0, max_tokens=12, ignore_eos=True)])
    wrong_end = [*best.token_ids[:-1], best.token_ids[-1] ^ 1]
    [after] = generate(engine, [request([7, 8, wrong_end[0] ^ 1], temperature=0, max_tokens=11, ignore_eos=True)])
    wrong_start = [wrong_end[0] ^ 1, *after.token_ids]
    requests = [to_score([7, 8], one, key) for key, one in enumerate([best.token_ids, wrong_end, wrong_start])]
    assert [one.greedy for one in generate(engine, requests)] == [True, False, False]


def test_sampling_settings_and_end_tokens_leave_scores_alone(tiny_model):
    engine, continuation = make_engine(tiny_model), [9, 1, 9, 1, 40]
    settings = {"temperature": 3, "max_tokens": 1, "logit_bias": {9: -100}, "regex": "a", "stop_token_ids": [9]}
    plain, other = generate(engine, [to_score([7], continuation, 0), to_score([7], continuation, 1, **settings)])
    assert (other.token_ids, other.logprobs) == (continuation, plain.logprobs)


@pytest.mark.parametrize("step_tokens", [24, 512])
@pytest.mark.parametrize("length", [1, 9])
def test_each_context_and_a_few_shot_prefix_are_computed_once(tiny_model, step_tokens, length):
    shots, questions = tokens(64), [[5 + number, *tokens(20 + number % 7, number)] for number in range(30)]
    engine = make_engine(tiny_model, max_step_tokens=step_tokens, max_sequences=32)
    requests = [
        to_score(shots + question, tokens(length, choice), (number, choice))
        for number, question in enumerate(questions)
        for choice in range(4)
    ]
    generate(engine, requests)
    shared = len(shots) + sum(len(question) - 1 for question in questions)
    assert engine.counters.prefill_tokens == shared + len(requests) * length
    assert engine.counters.output_tokens == len(requests) * length


def test_only_scored_positions_go_through_the_head_in_bounded_pieces(tiny_model, monkeypatch):
    engine, outputs = make_engine(tiny_model, max_sequences=4, max_step_tokens=2048), []
    submit = engine.decoder.submit
    monkeypatch.setattr(engine.decoder, "submit", lambda step: outputs.append(len(step.outputs)) or submit(step))
    requests = [to_score(tokens(100, key), tokens(400, key), key) for key in range(4)]
    scored = content(generate(engine, requests))
    assert (sum(outputs), max(outputs)) == (1600, engine.decoder.kernels.limits.outputs)
    assert scored == content(generate(make_engine(tiny_model), requests))


@pytest.mark.parametrize(
    ("prompt", "continuation", "error"),
    [
        ([], [5], "empty_prompt: "),
        ([5], [], "empty_continuation: "),
        ([5, -1], [5], "unknown_token: the prompt "),
        ([5], [5, 6, VOCABULARY], "unknown_token: the continuation "),
        ([5], [2**32 + 5], "unknown_token: "),
        ([5], [10**30], "unknown_token: "),
        ([5] * 500, [5] * 14, "continuation_too_long: "),
        ([5] * 513, [5], "prompt_too_long: "),
    ],
)
def test_a_pair_that_cannot_be_scored_is_an_error_of_its_own(tiny_model, prompt, continuation, error):
    bad, good = generate(make_engine(tiny_model), [to_score(prompt, continuation, 0), to_score([5], [6], 1)])
    assert bad.error.startswith(error)
    assert (bad.finish_reason, good.finish_reason) == ("error", "scored")


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, tie_word_embeddings=False))
    model.model.embed_tokens.weight.data[9] = torch.nan
    model.save_pretrained(tmp_path)
    bad, good = generate(make_engine(tmp_path), [to_score([5], [6, 9, 7], 0), to_score([5], [6, 9], 1)])
    assert bad.error.startswith("logits_not_finite: the model gave NaN or infinity at token 2 of the continuation")
    assert good.error is None


def test_after_cancel_all_the_engine_is_idle_and_answers_as_before(tiny_model):
    engine = make_engine(tiny_model, SuffixConfig(), max_sequences=2, max_step_tokens=16, overlap=True)
    requests = [to_score(tokens(9), tokens(90), "long"), request([5, 6], 1), request([7], 2), request([], 3)]
    expected = content(generate(engine, requests))
    for steps in (0, 3):
        for one in requests:
            engine.submit(one)
        for _ in range(steps):
            engine.step()
        engine.cancel_all()
        assert engine.idle
        assert content(generate(engine, requests)) == expected


@pytest.mark.parametrize("family", ["llama3", "qwen3_5_moe_text"])
def test_a_reset_prefix_cache_serves_nothing(tmp_path, family):
    engine, requests = make_engine(save_family(tmp_path, family)), [request(tokens(70), logprobs=0)]

    def prefill():
        before = engine.counters.prefill_tokens
        return content(generate(engine, requests)), engine.counters.prefill_tokens - before

    first, cached = prefill(), prefill()
    engine.reset_prefix_cache()
    assert prefill() == first
    assert cached[1] < first[1] == 70


def test_the_prefix_cache_is_not_reset_under_a_running_request(tiny_model):
    engine = make_engine(tiny_model)
    engine.submit(request([5], ignore_eos=True))
    engine.step()
    with pytest.raises(RuntimeError, match="while a request is running"):
        engine.reset_prefix_cache()
