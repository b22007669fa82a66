"""Where a setting or a limit falls inside a draft."""

import pytest

from pipeline.engine.sampling.grammar import GrammarCursor
from pipeline.errors import RowError
from tests.support.engines import Oracle, content, generate, make_engine, opened, plainly, request

PROMPT = [0, 3, 70, 71, 72, 1, 4]
LETTERS = {"regex": "[a-z]{200}", "temperature": 30}


@pytest.fixture(scope="module")
def free(tiny_model):
    """An output that nothing limits. Drafting it is right until a setting takes effect."""
    return plainly(tiny_model, [request(PROMPT, temperature=4, max_tokens=60, ignore_eos=True)])[0].token_ids


def speculate(model, draft, *, max_context=None, **settings):
    one = request(PROMPT, **{"temperature": 4, "ignore_eos": "regex" not in settings, "max_tokens": 60} | settings)
    engine = make_engine(model, Oracle({0: draft}), max_draft=20, max_context=max_context)
    [found] = generate(engine, [one])
    assert content([found]) == plainly(model, [one], max_context=max_context)
    assert engine.counters.output_tokens == len(found.token_ids)
    assert (
        engine.counters.accepted_tokens
        == sum(found.spec_stats.accepted_per_position)
        == len(found.spec_stats.drafted)
        > 0
    )
    return found


def test_an_end_token_in_an_accepted_draft_ends_the_output(tiny_model, free):
    place = next(i for i in range(5, 20) if free[i] not in free[:i])
    found = speculate(tiny_model, free, stop_token_ids=[free[place]])
    assert (found.token_ids, found.finish_reason) == (free[: place + 1], "stop")
    assert found.text == opened(tiny_model)[1].decode(free[:place], skip_special_tokens=True)
    spec_stats = found.spec_stats
    assert (spec_stats.passes, spec_stats.drafts, spec_stats.draft_tokens, spec_stats.drafted) == (
        2,
        1,
        20,
        [*range(1, place + 1)],
    )


@pytest.mark.parametrize("max_tokens", [60, 9])
def test_a_stop_string_over_several_tokens_cuts_a_draft_even_at_the_last_token(tiny_model, max_tokens):
    letters, decode = plainly(tiny_model, [request(PROMPT, **LETTERS)])[0].token_ids, opened(tiny_model)[1].decode
    found = speculate(tiny_model, letters, **LETTERS, stop=[decode(letters[6:9])], max_tokens=max_tokens, logprobs=1)
    assert (found.token_ids, found.text, found.finish_reason) == (letters[:9], decode(letters[:6]), "stop")
    assert len(found.logprobs) == len(found.top_logprobs) == 9
    assert found.spec_stats.accepted_per_position == [1] * (8 if max_tokens > 9 else 7)


def test_max_tokens_falls_inside_a_draft(tiny_model, free):
    found = speculate(tiny_model, free, max_tokens=11)
    assert (found.token_ids, found.finish_reason, found.spec_stats.draft_tokens) == (free[:11], "length", 9)


def test_a_draft_is_shortened_at_the_end_of_the_context(tiny_model, free):
    found = speculate(tiny_model, free, max_context=len(PROMPT) + 10)
    assert (found.token_ids, found.finish_reason, found.spec_stats.draft_tokens) == (free[:10], "length", 8)


def test_min_tokens_runs_out_inside_a_draft(tiny_model, free):
    end = next(token for token in range(5, 99) if token not in free)
    found = speculate(tiny_model, free, min_tokens=7, stop_token_ids=[end], logit_bias={end: 100})
    assert found.token_ids == [*free[:7], end]


def test_a_penalty_counts_drafted_tokens(tiny_model):
    settings = {"temperature": 0, "logit_bias": {70: 45}}
    found = speculate(tiny_model, [70] * 60, **settings, frequency_penalty=2)
    first_other = next(i for i, token in enumerate(found.token_ids) if token != 70)
    assert first_other > 3


def test_a_banned_word_of_several_tokens_takes_effect_inside_a_draft(tiny_model):
    letters, tokenizer = plainly(tiny_model, [request(PROMPT, **LETTERS)])[0].token_ids, opened(tiny_model)[1]
    at = next(
        i for i in range(4, 16) if tokenizer.encode(tokenizer.decode(letters[i : i + 3]))[1:] == letters[i : i + 3]
    )
    found = speculate(tiny_model, letters, **LETTERS, bad_words=[tokenizer.decode(letters[at : at + 3])])
    assert found.token_ids[: at + 2] == letters[: at + 2]
    assert found.token_ids[at + 2] != letters[at + 2]


@pytest.mark.parametrize("right", [True, False], ids=["the output reaches it", "only a draft reaches it"])
def test_a_grammar_that_fails_inside_a_draft_fails_the_row_only_as_plain_decoding_would(tiny_model, monkeypatch, right):
    one = request(PROMPT, **LETTERS)
    letters = plainly(tiny_model, [one])[0].token_ids
    failing = letters[:6] if right else [*letters[:5], next(token for token in letters if token != letters[5])]
    mask, failures = GrammarCursor.mask, []

    def failing_mask(cursor, output):
        if output == failing:
            failures.append(output)
            raise RowError("constraint_failed", "too complex.")
        return mask(cursor, output)

    monkeypatch.setattr(GrammarCursor, "mask", failing_mask)
    [found] = generate(make_engine(tiny_model, Oracle({0: [*failing, *letters[6:]]}), max_draft=20), [one])
    assert len(failures) == 1 + right
    assert (found.error, found.token_ids) == (("constraint_failed: too complex.", []) if right else (None, letters))


def test_a_step_without_a_draft_is_not_counted_as_one(tiny_model):
    class Silent(Oracle):
        def propose(self, seq_ids, limits, min_prob):
            return super().propose(seq_ids, limits, min_prob)._replace(counts=seq_ids * 0)

    [found] = generate(make_engine(tiny_model, Silent({})), [request(PROMPT, ignore_eos=True)])
    assert (found.spec_stats.passes, found.spec_stats.drafts, found.spec_stats.draft_tokens) == (24, 0, 0)


@pytest.mark.parametrize("call", ["start", "extend", "propose", "finish"])
def test_a_failing_drafter_costs_one_warning(tiny_model, caplog, call):
    drafter = Oracle({})
    setattr(drafter, call, lambda *_: 1 / 0)
    requests = [request(PROMPT, seed) for seed in range(3)]
    assert content(generate(make_engine(tiny_model, drafter), requests)) == plainly(tiny_model, requests)
    assert caplog.text.count("The drafter failed") == 1


def test_the_drafter_gets_the_state_that_its_last_token_was_drawn_from(tiny_model):
    from safetensors.torch import load_file

    head, seen = load_file(tiny_model / "model.safetensors")["lm_head.weight"].float(), []

    class Watcher(Oracle):
        wants_hidden = True

        def extend(self, seq_ids, starts, tokens, hidden):
            seen.append(((hidden @ head.T).argmax(1).tolist(), tokens[starts[1:] - 1].tolist()))
            super().extend(seq_ids, starts, tokens, hidden)

    requests = [request([*PROMPT, 9 + seed], seed, temperature=0) for seed in range(3)]
    truth = {one.key: one.token_ids[:7] for one in plainly(tiny_model, requests)}
    generate(make_engine(tiny_model, Watcher(truth)), requests)
    assert len(seen) > 2
    assert all(best == last for best, last in seen)
