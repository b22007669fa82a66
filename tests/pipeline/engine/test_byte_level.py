import numpy as np
import pytest
from tokenizers import AddedToken

from pipeline.engine.byte_level import ByteLevelDecoder
from tests.support.tiny import tiny_tokenizer

ADDED = ["<think>", "two words", "naïve", "😀", "Ġspelled", "\n\n", AddedToken("<|late|>", special=True)]


@pytest.fixture
def backend():
    backend = tiny_tokenizer().backend_tokenizer
    backend.add_tokens(ADDED)
    return backend


def test_each_token_has_the_text_that_the_library_gives(backend):
    decoder, tokens = ByteLevelDecoder(backend), range(backend.get_vocab_size() + 3)  # a head may be padded
    assert [decoder.decode([token]) for token in tokens] == [backend.decode([token]) for token in tokens]


def test_so_have_random_tokens_whose_bytes_are_seldom_valid(backend):
    decoder, random = ByteLevelDecoder(backend), np.random.default_rng(0)
    for length in random.integers(0, 30, 3000):
        tokens = random.integers(0, backend.get_vocab_size() + 3, length).tolist()
        assert decoder.decode(tokens) == backend.decode(tokens), tokens


def test_a_character_is_whole_across_a_special_token(backend):
    first, *rest = backend.encode("語", add_special_tokens=False).ids
    tokens = [first, backend.token_to_id("<|late|>"), *rest]
    assert ByteLevelDecoder(backend).decode(tokens) == backend.decode(tokens) == "語"
