"""The output file of OpenAI's Batch API."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

from pipeline.data.exports.answers import TIMESTAMP, Answers, answers_of, model_name
from pipeline.data.openai_request import body_of
from pipeline.data.reading import Reading
from pipeline.data.row import JSON
from pipeline.data.sample import Sample
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.data.store.run_tokenizer import tokenizer_of
from pipeline.data.tool_choice import CallForm, call_form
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
            sample = reading.sample(answers.row, answers.input)
            chat = bool(sample.turns)
            head = {
                "id": f"{'chatcmpl' if chat else 'cmpl'}-{uid}",
                "object": "chat.completion" if chat else "text_completion",
                "created": TIMESTAMP,
                "model": model_name(run),
                "system_fingerprint": run.manifest.numerics,
            }
            records = [record for (record,) in answers.children]
            if chat:
                form = _call_form(reading, sample, answers.input)
                choices = [_chat_choice(record, form, uid, vocabulary) for record in records]
            else:
                choices = [_text_choice(record, vocabulary) for record in records]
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


def _call_form(reading: Reading, sample: Sample, stored_input: Any) -> CallForm:
    if reading.rows != "openai":
        return CallForm.PARALLEL
    if "tools" not in sample.template_args:
        return CallForm.NONE
    return call_form(body_of(JSON.decode(stored_input) if isinstance(stored_input, str) else stored_input))


def _chat_choice(record: Record, form: CallForm, uid: str, vocabulary: _Vocabulary) -> dict[str, Any]:
    """A run that parses gives the reasoning in a field of its own, which is vLLM's."""
    calls, finish_reason = record.tool_calls or [], record.finish_reason
    whole = record.answer is None or (calls and form is CallForm.NONE)
    message: dict[str, Any] = {"role": "assistant", "content": record.text if whole else record.answer, "refusal": None}
    if record.reasoning is not None and not whole:
        message["reasoning"] = record.reasoning
    if calls and not whole:
        message["content"] = record.answer or None
        if form is CallForm.FUNCTION:
            field, value = "function_call", calls[0]["function"]
        else:
            calls = calls if form is CallForm.PARALLEL else calls[:1]
            field, value = "tool_calls", [{"id": _call_id(uid, record, i), **call} for i, call in enumerate(calls)]
        message[field] = value
        if finish_reason == "stop":
            finish_reason = field
    logprobs = None if record.logprobs is None else {"content": vocabulary.entries(record), "refusal": None}
    return {"index": record.child, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}


def _call_id(uid: str, record: Record, index: int) -> str:
    """Nine letters and digits, as Mistral's chat templates take no other id back."""
    return hashlib.sha256(f"{uid} {record.child} {index}".encode()).hexdigest()[:9]


def _text_choice(record: Record, vocabulary: _Vocabulary) -> dict[str, Any]:
    logprobs = None if record.logprobs is None else _text_logprobs(record, vocabulary)
    return {"index": record.child, "text": record.text, "logprobs": logprobs, "finish_reason": record.finish_reason}


def _text_logprobs(record: Record, vocabulary: _Vocabulary) -> dict[str, Any]:
    entries = vocabulary.entries(record)
    starts = (sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries[:-1])  # of UTF-8 characters
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries],
        "text_offset": list(accumulate(starts, initial=len(record.prompt))),
    }


def _usage(answers: Answers) -> dict[str, int]:
    prompt = answers.children[0][0].prompt_tokens
    output = sum(len(record.token_ids) for (record,) in answers.children)
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
