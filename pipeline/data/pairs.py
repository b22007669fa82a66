"""The tokens of a prompt and a continuation to score.

Two texts are encoded as one, as the model has seen such text. The prompt keeps those of its own tokens with which the
whole begins, and the rest is scored. So a token that spans the two belongs to the continuation.
"""

from __future__ import annotations

from typing import NamedTuple

from pipeline.data.chat import Prompt, Renderer
from pipeline.data.sample import Continuation, Sample
from pipeline.errors import RowError

_ANCHOR = "\n"  # stands before a text that is encoded apart, so that it is not taken for the start of one


class Pair(NamedTuple):
    prompt: Prompt
    text: str  # this and `tokens` are the continuation's
    tokens: list[int]


def encode_pairs(renderer: Renderer, sample: Sample) -> list[Pair | RowError]:
    """A pair or an error for each of the sample's continuations. Raises RowError for a fault of its prompt."""
    encoder = _PairEncoder(renderer, sample)
    pairs: list[Pair | RowError] = []
    for continuation in sample.continuations or ():
        try:
            pairs.append(encoder.pair(continuation))
        except RowError as error:
            pairs.append(error)
    return pairs


class _PairEncoder:
    def __init__(self, renderer: Renderer, sample: Sample) -> None:
        self._renderer, self._sample = renderer, sample
        prompt = renderer.first_prompt(sample)
        self._framed = renderer.adds_special_tokens(prompt.text, sample)  # the tokenizer may put tokens around it
        self._added_at_end = self._count_added_at_end() if self._framed else 0
        self._prompt = prompt._replace(tokens=self._without_end(prompt.tokens))

    def pair(self, continuation: Continuation) -> Pair:
        """The engine refuses a side that has no tokens."""
        if not isinstance(continuation, str):
            return Pair(self._prompt, self._renderer.decode(continuation), continuation)
        try:
            return self._pair_of_text(continuation)
        except RowError as error:  # the renderer takes all text for a prompt
            code, message = error.args
            code = "continuation_too_long" if code == "prompt_too_long" else code
            raise RowError(code, f"with its continuation, {message}") from None

    def _pair_of_text(self, continuation: str) -> Pair:
        prompt, sample = self._prompt, self._sample
        text = self._renderer.marked(continuation, sample)
        if sample.token_ids is None:
            whole = self._renderer.encode_text(prompt.text + text, sample, add_special_tokens=self._framed)
            whole = self._without_end(whole)
            shared = _common_length(prompt.tokens, whole)
            if shared == len(prompt.tokens):  # as is usual, and the pairs then share one list
                return Pair(prompt, continuation, whole[shared:])
            if shared:  # else nothing would be left to score the first token after
                return Pair(prompt._replace(tokens=whole[:shared]), continuation, whole[shared:])
        return Pair(prompt, continuation, self._encode_apart(text))

    def _encode_apart(self, text: str) -> list[int]:
        """SentencePiece would put a space before the text, if that came first."""
        anchor, anchored = self._encode_bare(_ANCHOR), self._encode_bare(_ANCHOR + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else self._encode_bare(text)

    def _encode_bare(self, text: str) -> list[int]:
        return self._renderer.encode_text(text, self._sample, add_special_tokens=False)

    def _count_added_at_end(self) -> int:
        """Some tokenizers close a raw text with an end token, which must not stand between the two, or be scored."""
        last = self._encode_bare(_ANCHOR)[-1:]
        framed = self._renderer.encode_text(_ANCHOR, self._sample, add_special_tokens=True)
        return framed[::-1].index(last[0]) if last else 0

    def _without_end(self, tokens: list[int]) -> list[int]:
        return tokens[: -self._added_at_end] if self._added_at_end else tokens


def _common_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
