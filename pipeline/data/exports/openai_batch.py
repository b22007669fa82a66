"""The output file of OpenAI's Batch API."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

from pipeline.data.exports.answers import TIMESTAMP, Answers, answers_of, model_name
from pipeline.data.reading import Reading
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.data.store.run_tokenizer import tokenizer_of
from pipeline.errors import UsageError

_MIN_LOGPROB = -9999.0  # the API's word for minus infinity, which JSON lacks


def check(sample_id: str, turns: int) -> None:
    if turns > 1:
        raise UsageError(
            f"The openai-batch format has one answer to a request, and id {sample_id!r:.80} has {turns} turns. "
            "Use the messages format, or dataset.turns=1."
        )


def lines(run: Run, failed: Counter[str], model: str | None) -> Iterator[dict[str, Any]]:
    reading, vocabulary = Reading(**run.manifest.reading), _Vocabulary(run, model)
    for answers in answers_of(run, failed, logprobs=True):
        check(answers.id, len(answers.children[0]))
        uid = answers.content_id
        line: dict[str, Any] = {"id": f"batch_req_{uid}", "custom_id": answers.id, "response": None, "error": None}
        if answers.error:
            failed["requests with an error"] += 1
            code, _, message = answers.error.partition(": ")
            line["error"] = {"code": code, "message": message}
        else:
            chat = reading.sample(answers.row, answers.input).text is None
            head = {
                "id": f"{'chatcmpl' if chat else 'cmpl'}-{uid}",
                "object": "chat.completion" if chat else "text_completion",
                "created": TIMESTAMP,
                "model": model_name(run),
                "system_fingerprint": run.manifest.numerics,
            }
            choice = _chat_choice if chat else _text_choice
            choices = [
                {"index": record.child, **choice(record, vocabulary), "finish_reason": record.finish_reason}
                for (record,) in answers.children
            ]
            body = head | {"choices": choices, "usage": _usage(answers)}
            line["response"] = {"status_code": 200, "request_id": f"req_{uid}", "body": body}
        yield line


class _Vocabulary:
    """Only log-probabilities name tokens, so the tokenizer is loaded only for a run that has them."""

    def __init__(self, run: Run, model: str | None) -> None:
        self._run, self._model = run, model

    @cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        tokenizer = tokenizer_of(self._run, self._model)
        return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        """A token may be part of a character, which only its bytes can say."""
        raw = self._tokens.decode_bytes([token]) if token < self._tokens.vocab_size else b""
        return {"token": raw.decode(errors="replace"), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(raw)}

    def entries(self, record: Record) -> list[dict[str, Any]]:
        tops: Any = record.top_logprobs or [[]] * len(record.token_ids)
        return [
            self.entry(token, logprob) | {"top_logprobs": [self.entry(top["token_id"], top["logprob"]) for top in best]}
            for token, logprob, best in zip(record.token_ids, record.logprobs or (), tops, strict=True)
        ]


def _chat_choice(record: Record, vocabulary: _Vocabulary) -> dict[str, Any]:
    logprobs = None if record.logprobs is None else {"content": vocabulary.entries(record), "refusal": None}
    return {"message": {"role": "assistant", "content": record.text, "refusal": None}, "logprobs": logprobs}


def _text_choice(record: Record, vocabulary: _Vocabulary) -> dict[str, Any]:
    if record.logprobs is None:
        return {"text": record.text, "logprobs": None}
    entries = vocabulary.entries(record)
    starts = (sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries[:-1])  # of UTF-8 characters
    logprobs = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries],
        "text_offset": list(accumulate(starts, initial=len(record.prompt))),
    }
    return {"text": record.text, "logprobs": logprobs}


def _usage(answers: Answers) -> dict[str, int]:
    prompt = answers.children[0][0].prompt_tokens
    output = sum(len(record.token_ids) for (record,) in answers.children)
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
