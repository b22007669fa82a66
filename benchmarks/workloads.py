"""The workloads that every engine is measured on, all made of MT-bench's questions."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from pipeline.data.sources.mt_bench import fetch_questions

TEMPERATURE = 0.7
MAX_TOKENS = 256


class Workload(NamedTuple):
    """First turns through the chat template, at TEMPERATURE with no filters, every sample seeded."""

    stride: int  # every so many questions
    samples: int  # of each
    in_flight: int

    def questions(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in fetch_questions().read_text("utf-8").splitlines()[:: self.stride]]

    def chats(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": question["turns"][0]}] for question in self.questions()]

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        """The token ids of each sample's prompt."""
        encoded = tokenizer.apply_chat_template(self.chats(), add_generation_prompt=True, return_dict=False)
        return [prompt for prompt in encoded for _ in range(self.samples)]


class Measure(NamedTuple):
    """The clock covers prefill and decoding, and leaves out loading and a short warm-up."""

    output_tokens: int
    seconds: float
    detail: str = ""

    @property
    def rate(self) -> float:
        return self.output_tokens / self.seconds


WORKLOADS = {"chat": Workload(1, 1, 80), "best-of-8": Workload(8, 8, 80), "single": Workload(8, 1, 1)}
