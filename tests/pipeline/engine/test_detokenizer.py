import numpy as np
import pytest
import transformers

from pipeline.engine.detokenizer import Detokenizer
from pipeline.engine.sampling.params import SamplingParams
from tests.support.engines import generate, make_engine, request
from tests.support.tiny import tiny_tokenizer


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    return transformers.LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")])


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece])
def test_a_stop_is_found_at_the_first_token_whose_whole_text_has_it(make):
    tokenizer, random, stopped = make(), np.random.default_rng(0), 0
    for _ in range(400):
        stops = tuple("".join(random.choice([*"ab é😀"], random.integers(1, 4))) for _ in range(2))
        least = int(random.choice([0, 0, 6]))
        tokens = tokenizer.encode("".join(random.choice([*"ab é😀", "the"], 20)), add_special_tokens=False)
        tokens.insert(0, 1)  # a special token, which has no text
        text = Detokenizer(tokenizer, 1, SamplingParams(stop=stops, min_tokens=least))
        early = len(tokenizer.decode(tokens[:least], skip_special_tokens=True).rstrip("\ufffd"))
        for count, token in enumerate(tokens, 1):
            whole = tokenizer.decode(tokens[:count], skip_special_tokens=True)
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
    assert Detokenizer(tokenizer, prompt[-1], SamplingParams()).decode([word]) == " a"


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [({}, "x😀y!z", "stop"), ({"stop": "y!"}, "x😀", "stop"), ({"max_tokens": 3}, "x\ufffd", "length")],
)
def test_an_emoji_over_several_tokens_decodes_as_the_whole_does(tiny_model, settings, text, reason):
    [found] = generate(make_engine(tiny_model), [request([5], choices=["x😀y!z"], **settings)])
    assert (found.text, found.finish_reason) == (text, reason)
