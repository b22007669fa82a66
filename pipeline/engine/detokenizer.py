"""An output's text, and the search for stop strings in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby

from tokenizers import decoders

from pipeline.engine.sampling.params import SamplingParams
from pipeline.model.tokenizer import Tokenizer, byte_fallback
from pipeline.rules import CURRENT_RULES, Rules

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class TextDecoder:
    """Turns tokens into text. Special tokens are left out, unless they are to be kept."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules = CURRENT_RULES) -> None:
        from pipeline.engine.byte_level import ByteLevelDecoder  # it imports numba, which a driver does without

        backend = tokenizer.backend_tokenizer
        self._is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self._decode = ByteLevelDecoder(backend).decode if self._is_byte_level else backend.decode
        self._decode_all = partial(backend.decode, skip_special_tokens=False)
        self._special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._token_of_byte: dict[int, int] = {}
        self._letter: list[int] = []
        if rules.exact_byte_fallback and (byte_tokens := byte_fallback(tokenizer)):
            self._token_of_byte = byte_tokens
            self._letter = backend.encode("a", add_special_tokens=False).ids
        self._byte_of_token = {token: byte for byte, token in self._token_of_byte.items()}
        self.prefix = cache(self._prefix)  # most prompts end in the same token

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        decode = self._decode_all if keep_special else self._decode
        text: str = decode(tokens)
        if self._byte_of_token and _UNFINISHED in text:
            kept = tokens if keep_special else [token for token in tokens if token not in self._special]
            return str(decode(self._with_valid_bytes(kept)))
        return text

    def _prefix(self, last_prompt_token: int, constrained: bool, keep_special: bool) -> tuple[list[int], str]:
        """The tokens to decode an output after, and their text, since SentencePiece drops a space at a text's start.

        After a special token, as in a chat, that is right, unless a constraint has asked for the space.
        """
        if self._is_byte_level:
            return [], ""
        text = self.decode([last_prompt_token], keep_special)
        if _UNFINISHED in text or (constrained and self._letter):
            return self._letter, self.decode(self._letter)
        return [last_prompt_token], text

    def _with_valid_bytes(self, tokens: Sequence[int]) -> list[int]:
        """For one bad byte, the tokenizer would replace every character in that run of byte tokens."""
        valid: list[int] = []
        for are_bytes, run in groupby(tokens, self._byte_of_token.__contains__):
            if are_bytes:
                text = bytes(self._byte_of_token[token] for token in run).decode(errors="replace")
                valid += [self._token_of_byte[byte] for byte in text.encode()]
            else:
                valid += run
        return valid


class Detokenizer:
    """Decodes one output."""

    def __init__(self, decoder: TextDecoder, last_prompt_token: int, params: SamplingParams) -> None:
        keep_special = params.keep_special_tokens
        self._decode = partial(decoder.decode, keep_special=keep_special)
        self._stops, self._min_tokens = params.stop, params.min_tokens
        self._longest_stop = max(map(len, params.stop), default=0)
        self._prefix, self._prefix_text = decoder.prefix(last_prompt_token, bool(params.constraint), keep_special)
        self._tokens = list(self._prefix)
        self._window_start = 0  # the tokens from here on are decoded together
        self._read_offset = len(self._tokens)  # the tokens before here end on a whole character
        self._recent_text = ""  # the end of their text
        self.before_stop = ""

    def decode(self, output: Sequence[int]) -> str:
        return self._decode([*self._prefix, *output])[len(self._prefix_text) :]

    def stops_at(self, token: int) -> bool:
        """Add a token. If it completes a stop string, `before_stop` is the text to keep.

        Only the last few tokens are decoded, unless they hold a stop string. Then the whole text is searched.
        """
        tokens = self._tokens
        tokens.append(token)
        read_text = self._decode(tokens[self._window_start : self._read_offset])
        new_text = self._decode(tokens[self._window_start :])[len(read_text) :]
        recent_text = self._recent_text + new_text
        if new_text and not new_text.endswith(_UNFINISHED):
            self._window_start, self._read_offset = self._read_offset, len(tokens)
            self._recent_text = recent_text[-self._longest_stop :]
        if len(tokens) - len(self._prefix) <= self._min_tokens or not any(stop in recent_text for stop in self._stops):
            return False
        output = tokens[len(self._prefix) :]
        text = self.decode(output)
        # A stop string counts only if it ends after the text of the first `min_tokens` tokens.
        protected = len(self.decode(output[: self._min_tokens]).rstrip(_UNFINISHED))
        starts = [text.find(stop, max(protected - len(stop) + 1, 0)) for stop in self._stops]
        if max(starts) < 0:
            return False
        self.before_stop = text[: min(start for start in starts if start >= 0)]
        return True
