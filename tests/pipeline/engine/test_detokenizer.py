import numpy as np
import pytest

from pipeline.engine.detokenizer import Detokenizer, TextDecoder
from pipeline.engine.sampling.params import SamplingParams
from pipeline.rules import RULES_BY_VERSION
from tests.support.engines import generate, make_engine, request
from tests.support.tiny import sentencepiece, tiny_tokenizer


def text_of(tokenizer, tokens):
    """The whole characters, and one mark for a character that is cut."""
    texts = [tokenizer.decode(tokens[:end], skip_special_tokens=True) for end in range(len(tokens) + 1)[-4:]]
    whole = [text for text in texts if "\ufffd" not in text][-1]
    return whole if whole == texts[-1] else whole + "\ufffd"


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece])
def test_a_stop_is_found_at_the_first_token_whose_whole_text_has_it(make):
    tokenizer, random, stopped = make(), np.random.default_rng(0), 0
    for _ in range(400):
        stops = tuple("".join(random.choice([*"ab é😀"], random.integers(1, 4))) for _ in range(2))
        least = int(random.choice([0, 0, 6]))
        tokens = tokenizer.encode("".join(random.choice([*"ab é😀", "the"], 20)), add_special_tokens=False)
        tokens.insert(0, 1)  # a special token, which has no text
        text = Detokenizer(TextDecoder(tokenizer), 1, SamplingParams(stop=stops, min_tokens=least))
        early = len(text_of(tokenizer, tokens[:least]).rstrip("\ufffd"))
        for count, token in enumerate(tokens, 1):
            whole = text_of(tokenizer, tokens[:count])
            places = [
                i for stop in stops for i in range(len(whole)) if whole.startswith(stop, i) and i + len(stop) > early
            ]
            assert text.stops_at(token) == bool(places and count > least)
            if places and count > least:
                assert text.before_stop == whole[: min(places)]
                stopped += 1
                break
    assert stopped > 150


def test_a_raw_completion_keeps_its_leading_space():
    tokenizer = sentencepiece()
    *prompt, word = tokenizer.encode("b a", add_special_tokens=False)
    assert Detokenizer(TextDecoder(tokenizer), prompt[-1], SamplingParams()).decode([word]) == " a"


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [({}, "x😀y!z", "stop"), ({"stop": "y!"}, "x😀", "stop"), ({"max_tokens": 3}, "x\ufffd", "length")],
)
def test_an_emoji_over_several_tokens_decodes_as_the_whole_does(tiny_model, settings, text, reason):
    [found] = generate(make_engine(tiny_model), [request([5], choices=["x😀y!z"], **settings)])
    assert (found.text, found.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("prompt", "settings", "output", "kept", "text", "under_old_rules"),
    [
        ("ok 🦊", {}, " a", 9, " a", "a"),
        ("ok</s>", {"choices": [" a"]}, " a", 9, " a", "a"),
        ("ok</s>", {}, " a", 9, "a", "a"),
        ("a", {}, "漢字漢字", 10, "漢字漢\ufffd", "\ufffd" * 10),
        ("a\n", {}, "é\n🦊", 5, "é\n\ufffd", "\ufffd" * 5),
    ],
)
def test_byte_tokens_lose_no_space_and_spoil_no_character(prompt, settings, output, kept, text, under_old_rules):
    tokenizer, params = sentencepiece(), SamplingParams().updated(settings)
    last = tokenizer.encode(prompt, add_special_tokens=False)[-1]
    tokens = tokenizer.encode("a" + output, add_special_tokens=False)[1:][:kept]
    assert Detokenizer(TextDecoder(tokenizer), last, params).decode(tokens) == text
    assert Detokenizer(TextDecoder(tokenizer, RULES_BY_VERSION[1]), last, params).decode(tokens) == under_old_rules
