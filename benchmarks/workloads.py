"""The workloads that every engine is measured on. docs/benchmarks.md describes them."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

from pipeline.data.chat import Renderer
from pipeline.data.sources.mt_bench import fetch_questions

_DOCUMENTS = 32
_INSTRUCTION = """\
You are helping to write a study guide for people who are learning to program. Below is a passage from a reference \
manual. It may begin and end in the middle of a topic. Read all of it with care, and then write a summary for the guide.

Begin with one sentence that says what the passage is about. Then give its three most important rules, in the order in \
which they appear. State each rule in plain words, as you would explain it to a friend who has written a few small \
programs but has never read a manual. Where the passage gives an exception to a rule, mention that exception right \
after the rule. Where it uses a technical term, explain the term the first time that you use it.

Do not copy whole sentences from the passage, and do not add anything that it does not say. Keep the summary short \
enough to be read aloud in a minute. Use no headings and no tables. End with one question that a teacher could ask to \
find out whether a student has understood the passage, but leave out its answer.

Here is the passage:

"""

Chat = list[dict[str, str]]


class Workload(NamedTuple):
    """Prompts through the chat template, sampled with no filters, every sample seeded."""

    stride: int  # every so many questions or documents
    samples: int  # of each
    in_flight: int
    max_tokens: int = 256
    # MT-bench's first turns; those joined into one prompt; or an instruction before each of some passages of prose
    source: Literal["questions", "joined", "documents"] = "questions"
    prompt_tokens: int = 0  # to which the last two are cut
    temperature: float = 0.7
    ignore_eos: bool = False

    def chats(self, tokenizer: Any) -> list[Chat]:
        render = Renderer(tokenizer, {}).chat

        def cut(text: str) -> str:
            ends = range(min(len(text), 10 * self.prompt_tokens))
            return text[: bisect_left(ends, self.prompt_tokens, key=lambda end: len(render(_chat(text[:end])).tokens))]

        if self.source == "documents":
            return [_chat(text) for text in _documents(cut)][:: self.stride]
        lines = fetch_questions().read_text("utf-8").splitlines()[:: self.stride]
        texts = [json.loads(line)["turns"][0] for line in lines]
        return [_chat(cut("\n\n".join(texts)))] if self.source == "joined" else [_chat(text) for text in texts]

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        """The token ids of each sample's prompt."""
        render = Renderer(tokenizer, {}).chat
        return [render(chat).tokens for chat in self.chats(tokenizer) for _ in range(self.samples)]

    def sampling(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "max_tokens": self.max_tokens, "ignore_eos": self.ignore_eos}

    def counted_tokens(self, prompts: int, outputs: int) -> int:
        """What its rate is of, given the tokens of all its prompts and of all its outputs."""
        if self.source == "documents":
            return prompts + outputs
        return prompts if self.max_tokens == 1 and self.source == "joined" else outputs

    def shrunk(self, times: int) -> Workload:
        """With so many times fewer prompts and tokens, to try a set-up."""
        max_tokens = max(self.max_tokens // times, 1)
        if self.source == "joined":
            return self._replace(prompt_tokens=max(self.prompt_tokens // times, 64), max_tokens=max_tokens)
        return self._replace(stride=self.stride * times, max_tokens=max_tokens)


def _chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def _documents(cut: Callable[[str], str]) -> Iterator[str]:
    """The prose is that of the Python language reference, which comes with the interpreter. No passage repeats."""
    paragraphs = [paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n")]
    sentences_only = [" ".join(text.split()) for text in paragraphs if re.fullmatch(r"[A-Z].{100,}\.", text, re.DOTALL)]
    prose = "\n\n".join(dict.fromkeys(sentences_only))
    for _ in range(_DOCUMENTS):
        document = cut(_INSTRUCTION + prose)
        prose = prose[len(document) - len(_INSTRUCTION) :].partition("\n\n")[2]
        yield document


WORKLOADS = {
    "chat": Workload(1, 1, 80),
    "best-of-8": Workload(8, 8, 80),
    "single": Workload(8, 1, 1),
    "prefill": Workload(1, 1, 1, max_tokens=1, source="joined", prompt_tokens=4000),
    "documents": Workload(1, 1, 32, max_tokens=128, source="documents", prompt_tokens=1000),
    "long-answers": Workload(5, 1, 16, max_tokens=1500, temperature=1.0, ignore_eos=True),
    "shared-prompt": Workload(1, 16, 16, max_tokens=128, source="joined", prompt_tokens=2000, ignore_eos=True),
}
