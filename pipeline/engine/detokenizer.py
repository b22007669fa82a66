"""An output's text, and the search for stop strings in it."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.engine.sampling.params import SamplingParams
from pipeline.model.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Decodes one output. Special tokens are left out."""

    def __init__(self, tokenizer: Tokenizer, last_prompt_token: int, params: SamplingParams) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._stops, self._min_tokens = params.stop, params.min_tokens
        self._longest_stop = max(map(len, params.stop), default=0)
        # SentencePiece drops a space at the start of a text, so an output is decoded after its prompt's last token.
        self._prefix, self._prefix_text = [last_prompt_token], self._decode([last_prompt_token])
        if _UNFINISHED in self._prefix_text:
            self._prefix, self._prefix_text = [], ""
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
