"""The workloads that every engine is measured on, all made of MT-bench's questions."""

from __future__ import annotations

import json
from bisect import bisect_left
from typing import Any, NamedTuple

from pipeline.data.chat import Renderer
from pipeline.data.sources.mt_bench import fetch_questions

TEMPERATURE = 0.7
MAX_TOKENS = 256

Chat = list[dict[str, str]]


class Workload(NamedTuple):
    """First turns through the chat template, at TEMPERATURE with no filters, every sample seeded."""

    stride: int  # every so many questions
    samples: int  # of each
    in_flight: int
    max_tokens: int = MAX_TOKENS
    joined: int = 0  # if set, the questions are joined into one prompt of so many tokens

    def chats(self, tokenizer: Any) -> list[Chat]:
        lines = fetch_questions().read_text("utf-8").splitlines()[:: self.stride]
        texts = [json.loads(line)["turns"][0] for line in lines]
        if self.joined:
            whole, render = "\n\n".join(texts), Renderer(tokenizer, {}).chat
            end = bisect_left(range(len(whole)), self.joined, key=lambda n: len(render(_chat(whole[:n])).tokens))
            texts = [whole[:end]]
        return [_chat(text) for text in texts]

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        """The token ids of each sample's prompt."""
        render = Renderer(tokenizer, {}).chat
        return [render(chat).tokens for chat in self.chats(tokenizer) for _ in range(self.samples)]

    def shrunk(self, times: int) -> Workload:
        """With so many times fewer questions and tokens, to try a set-up."""
        if self.joined:
            return self._replace(joined=max(self.joined // times, 64))
        return self._replace(stride=self.stride * times, max_tokens=max(self.max_tokens // times, 1))


def _chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]


WORKLOADS = {
    "chat": Workload(1, 1, 80),
    "best-of-8": Workload(8, 8, 80),
    "single": Workload(8, 1, 1),
    "prefill": Workload(1, 1, 1, max_tokens=1, joined=4000),
}
