"""A tokenizer as llguidance needs it: the bytes of each token, and the tokens for a text that a grammar forces."""

from __future__ import annotations

from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.tokenizer import Tokenizer


def grammar_vocabulary(checkpoint: Checkpoint, tokenizer: Tokenizer) -> LLTokenizer:
    size, end_tokens = max(checkpoint.architecture.vocabulary, len(tokenizer)), list(checkpoint.end_tokens)
    vocabulary = LLTokenizer(tokenizer.backend_tokenizer.to_str(), size, end_tokens)
    if not checkpoint.rules.grammars_spell_added_tokens:
        return vocabulary
    added = tokenizer.added_tokens_decoder.items()
    text_tokens = {index for index, token in added if not token.special and index not in end_tokens}
    return LLTokenizer(TokenizerWrapper(_Vocabulary(vocabulary, text_tokens)), eos_token=end_tokens)


class _Vocabulary:
    """llguidance takes every added token in angle brackets for special, though `<think>` may be part of the text."""

    bos_token_id = None

    def __init__(self, original: Any, text_tokens: set[int]) -> None:
        self._original = original
        self.eos_token_id = original.eos_token
        every_token = range(original.vocab_size)
        self._special = set(filter(original.is_special_token, every_token)) - text_tokens
        self.special_token_ids = sorted(self._special)
        self.tokens = [original.decode_bytes([token]) for token in every_token]

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens, as far as they decode to this text."""
        tokens: list[int] = []
        for token in self._original.tokenize_bytes(text):
            tokens += self._spell(self.tokens[token]) if token in self._special else [token]
        was_normalised = b"".join(self.tokens[token] for token in tokens) != text
        return self._spell(text) if was_normalised else tokens

    def _spell(self, text: bytes) -> list[int]:
        return list(self._original.greedy_tokenize(text.decode()))
