"""A line of an OpenAI batch file, as a row's prompt and settings. A field that cannot be honoured is an error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.data import messages_v1
from pipeline.data.messages import REASONING_FIELDS, read_messages
from pipeline.data.row import parse_if_json
from pipeline.data.sample import Message
from pipeline.data.token_ids import looks_like_token_ids, read_token_ids
from pipeline.errors import RowError
from pipeline.rules import Rules

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"
TEXT_PROTOCOL = {"max_tokens": 16}  # that endpoint's own default

_SETTINGS = (
    *("n", "seed", "temperature", "top_p", "max_tokens", "stop", "logit_bias", "presence_penalty", "frequency_penalty"),
    # Not OpenAI's, but files for vLLM have them.
    *("top_k", "min_p", "min_tokens", "stop_token_ids", "ignore_eos", "bad_words", "repetition_penalty"),
)
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")  # they do not affect the answer
_WITHOUT_EFFECT: dict[str, list[Any]] = {
    "stream": [False],
    "store": [False],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
_ROLES, _MESSAGE_FIELDS = ("system", "user", "assistant"), ("role", "content")

# What `Rules.whole_chats` adds to each of these.
_MORE_LABELS = ("store", "service_tier", "prompt_cache_retention", "prompt_cache_options", "prediction")
_MORE_WITHOUT_EFFECT: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "function_call": ["none", "auto"],
}
_MORE_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "annotations", *REASONING_FIELDS)
_MORE_OF_A_CHAT = (
    *("tools", "functions", "tool_choice", "function_call"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),  # these are vLLM's
)


def body_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the body that are not null."""
    body = parse_if_json(request.get("body"))
    if not isinstance(body, dict):
        raise RowError("bad_request", "the request needs a `body` that is an object.")
    return {key: value for key, value in body.items() if value is not None}


def is_chat(request: Mapping[str, Any]) -> bool:
    method, url = request.get("method") or "POST", str(request.get("url")).rstrip("/")
    if str(method).upper() != "POST":
        raise RowError("unsupported", f"the method is {method!r:.40}, not POST.")
    if url.removeprefix("/v1") not in ("/chat/completions", "/completions"):
        raise RowError("unsupported", f"the url is {request.get('url')!r:.60}, not {CHAT_URL} or {TEXT_URL}.")
    return url.endswith("/chat/completions")


def sampling_keys_of(body: Mapping[str, Any], rules: Rules, *, chat: bool) -> dict[str, Any]:
    """The row's `sampling`. Its values are checked with those of any other row."""
    read = {"max_completion_tokens", "logprobs", "response_format"}
    read |= {"messages", "top_logprobs"} if chat else {"prompt"}
    without_effect = _WITHOUT_EFFECT
    if rules.whole_chats:
        read.update(_MORE_LABELS, ("skip_special_tokens", "thinking_token_budget"), _MORE_OF_A_CHAT if chat else ())
        without_effect = _WITHOUT_EFFECT | _MORE_WITHOUT_EFFECT
    for key, value in body.items():
        if key not in (*read, *_SETTINGS, *_LABELS) and value not in without_effect.get(key, ()):
            raise RowError("unsupported", f"body.{key:.60} cannot be honoured. Remove it from the request.")
    settings = {key: body[key] for key in _SETTINGS if key in body}
    if rules.whole_chats and settings.get("top_p") == 0:  # the smallest nucleus is the likeliest token
        settings |= {"top_p": 1, "top_k": 1}
    if not _flag(body, "skip_special_tokens", default=True):
        settings["keep_special_tokens"] = True
    if "thinking_token_budget" in body:
        settings["thinking_budget"] = body["thinking_token_budget"]
    if "max_completion_tokens" in body:
        most = body["max_completion_tokens"]
        if settings.setdefault("max_tokens", most) != most:
            raise RowError("bad_request", "max_tokens and max_completion_tokens differ. Keep one.")
    logprobs = body.get("logprobs")
    if chat and not isinstance(logprobs, bool | None):
        raise RowError("bad_request", "in a chat, logprobs is true or false, and top_logprobs is the number.")
    if chat and body.get("top_logprobs") and not logprobs:
        raise RowError("bad_request", "top_logprobs needs logprobs to be true.")
    if logprobs is not None and logprobs is not False:
        settings["logprobs"] = body.get("top_logprobs", 0) if chat else logprobs
    if "response_format" in body:
        settings["json_schema"] = _schema(body["response_format"])
    return settings


def continues_final(body: Mapping[str, Any]) -> bool:
    """Whether the chat's last message is to be continued."""
    continues = _flag(body, "continue_final_message", default=False)
    if _flag(body, "add_generation_prompt", default=not continues) == continues:
        raise RowError(
            "unsupported",
            "body.add_generation_prompt must be false with continue_final_message, and true without. Remove it.",
        )
    return continues


def messages_of(body: Mapping[str, Any], rules: Rules) -> list[Message]:
    """As the API does, this keeps an assistant's message at the end, and asks for another."""
    if not isinstance(body.get("messages"), list):
        raise RowError("bad_request", f"a request to {CHAT_URL} needs `messages`, as a list.")
    roles: tuple[str, ...] = _ROLES
    fields: tuple[str, ...] = _MESSAGE_FIELDS
    if rules.whole_chats:
        messages, roles, fields = read_messages(body["messages"]), (*roles, "tool"), fields + _MORE_MESSAGE_FIELDS
    else:
        messages = messages_v1.read_messages(body["messages"])
    for index, message in enumerate(messages):
        unknown = [key for key, value in message.items() if key not in fields and value]
        if message["role"] not in roles or unknown:
            named = f"`{unknown[0]:.40}`" if unknown else f"role, {message['role']:.40},"
            raise RowError("unsupported", f"the {named} of message {index} cannot be honoured.")
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise RowError("empty_prompt", "the chat has no message to answer.")
    return messages


def prompt_of(body: Mapping[str, Any], rules: Rules) -> str | list[int]:
    """A text or token ids. As in the API, either may stand in a list."""
    prompt = body.get("prompt", "")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        (prompt,) = prompt
    if rules.whole_chats and looks_like_token_ids(prompt):
        return read_token_ids(prompt, "body.prompt")
    if not isinstance(prompt, str):
        if rules.whole_chats:
            raise RowError(
                "unsupported", "the prompt must be one text or one list of token ids. Make a request of each."
            )
        # A released run holds this very message.
        raise RowError("unsupported", "the prompt must be one text, not token ids or several. Make a request of each.")
    if not prompt:
        raise RowError("empty_prompt", "the prompt is empty.")
    return prompt


def _flag(body: Mapping[str, Any], key: str, *, default: bool) -> bool:
    value = body.get(key, default)
    if not isinstance(value, bool):
        raise RowError("bad_request", f"body.{key} must be true or false, not {value!r:.60}.")
    return value


def _schema(wanted: Any) -> Any:
    kind = wanted.get("type") if isinstance(wanted, dict) else wanted
    if not isinstance(wanted, dict) or kind not in ("text", "json_object", "json_schema"):
        raise RowError("unsupported", f"response_format's type must be text, json_object or json_schema: {kind!r:.60}")
    if kind != "json_schema":
        return None if kind == "text" else {"type": "object"}
    described = wanted.get("json_schema")
    if not isinstance(described, dict) or described.get("schema") is None:
        raise RowError("bad_request", "response_format needs json_schema.schema.")
    return described["schema"]
