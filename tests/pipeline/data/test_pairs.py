import pytest
from tokenizers import processors

from pipeline.data.chat import Renderer
from pipeline.data.pairs import encode_pairs
from pipeline.data.sample import Sample
from tests.support.sources import user
from tests.support.tiny import END, START, sentencepiece, tiny_tokenizer


def split(tokenizer, continuation, **prompt):
    """The pieces of the prompt, and those of the continuation."""
    [pair] = encode_pairs(Renderer(tokenizer, {}), Sample("", continuations=[continuation], **prompt))
    return tuple(" ".join(tokenizer.convert_ids_to_tokens(ids)) for ids in (pair.prompt.tokens, pair.tokens))


@pytest.mark.parametrize(
    ("text", "continuation", "expected"),
    [
        ("x", " n", ("<|start|> x", "Ġn")),
        ("x ", "n", ("<|start|> x", "Ġn")),
        ("xt", "hx", ("<|start|> x", "th x")),
        ("", "x", ("<|start|>", "x")),
        ("<|start|>x", "y<|end|>", ("<|start|> x", "y <|end|>")),
        ("x", "", ("<|start|> x", "")),
        ("xt", [END], ("<|start|> x t", "<|end|>")),
    ],
)
def test_a_token_that_spans_the_two_is_scored(text, continuation, expected):
    assert split(tiny_tokenizer(), continuation, text=text) == expected


def test_a_chat_ends_with_its_generation_prompt_and_the_answer_gets_no_end_token():
    assert split(tiny_tokenizer(), "y", turns=[[user("x")]]) == ("<|start|> <|user|> x <|end|> <|assistant|>", "y")


def test_a_special_token_in_a_continuation_is_split_if_the_job_says_so():
    assert split(tiny_tokenizer(), "<|end|>", text="x", split_special_tokens=True)[1] == "< | en d | >"


@pytest.mark.parametrize(("frame", "expected"), [("$A", ("t", "h")), ("<|start|> $A <|end|>", ("<|start|>", "th"))])
def test_the_prompt_keeps_a_token_and_no_end_token_is_added(frame, expected):
    tokenizer, special = tiny_tokenizer(), [("<|start|>", START), ("<|end|>", END)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=frame, special_tokens=special)
    assert split(tokenizer, "h", text="t") == expected


@pytest.mark.parametrize("prompt", [{"text": "b"}, {"token_ids": [5]}])
def test_sentencepiece_puts_no_space_before_a_continuation(prompt):
    assert [split(sentencepiece(), text, **prompt)[1] for text in ("a", " a")] == ["a", "▁a"]


def test_a_text_that_cannot_be_encoded_is_an_error_of_its_own():
    sample = Sample("", text="x", continuations=["\ud800", "y " * 100_000, "y"])
    half, huge, sound = encode_pairs(Renderer(tiny_tokenizer(), {}, context=64), sample)
    assert (half.args[0], huge.args[0], sound.text) == ("bad_prompt", "continuation_too_long", "y")
