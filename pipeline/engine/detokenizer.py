"""An output's text, and the search for stop strings in it."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.engine.sampling.params import SamplingParams
from pipeline.model.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Decodes one output. Special tokens are left out."""

    def __init__(self, tokenizer: Tokenizer, last_prompt_token: int, settings: SamplingParams) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._stops, self._min_tokens = settings.stop, settings.min_tokens
        self._reach = max(map(len, settings.stop), default=0)
        # SentencePiece drops a space at the start of a text, so an output is decoded after its prompt's last token.
        lead = self._decode([last_prompt_token])
        self._lead, self._skipped = ([], 0) if _UNFINISHED in lead else ([last_prompt_token], len(lead))
        self._tokens = list(self._lead)
        self._window = 0  # the tokens from here on are decoded together
        self._settled = len(self._tokens)  # the tokens before here end on a whole character
        self._tail = ""  # the end of their text
        self.before_stop = ""

    def whole(self, tokens: Sequence[int]) -> str:
        return self._decode([*self._lead, *tokens])[self._skipped :]

    def stops_at(self, token: int) -> bool:
        """Add a token. If it completes a stop string, `before_stop` is the text to keep.

        A short window of tokens gives the alarm, and the whole text decides.
        """
        tokens = self._tokens
        tokens.append(token)
        settled = self._decode(tokens[self._window : self._settled])
        added = self._decode(tokens[self._window :])[len(settled) :]
        recent = self._tail + added
        if added and not added.endswith(_UNFINISHED):
            self._window, self._settled, self._tail = self._settled, len(tokens), recent[-self._reach :]
        output = len(tokens) - len(self._lead)
        if output <= self._min_tokens or not any(stop in recent for stop in self._stops):
            return False
        text = self.whole(tokens[-output:])
        early = len(self.whole(tokens[-output:][: self._min_tokens]).rstrip(_UNFINISHED))
        found = [text.find(stop, max(early - len(stop) + 1, 0)) for stop in self._stops]
        if max(found) < 0:
            return False
        self.before_stop = text[: min(place for place in found if place >= 0)]
        return True
