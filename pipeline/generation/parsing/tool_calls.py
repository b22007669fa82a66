"""Reads tool calls in each model's syntax. A call is read whole or not at all: nothing in it is guessed or skipped.

A call's end is found by reading it, so an argument may hold the tag that ends calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from pipeline.engine.sampling.tool_schema import ToolSchema, type_name
from pipeline.model.response_format import CallSyntax

ToolCall = dict[str, Any]  # in OpenAI's form, without an id
Tools = Mapping[str, ToolSchema]  # those of the chat, by name

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them in a chat template
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_GEMMA_STRING = r'<\|"\|>(?P<string>.*?)<\|"\|>'
_GEMMA_PIECE = re.compile(
    rf'{_GEMMA_STRING}|{_JSON_STRING}|(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:"<]++):|\b(?P<constant>True|False|None)\b',
    re.DOTALL,
)


class MalformedCallError(ValueError):
    pass


class _Number(NamedTuple):
    """Keeps the model's spelling, which a float could round or turn into infinity."""

    text: str


def _refuse_constant(name: str) -> NoReturn:
    raise MalformedCallError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_refuse_constant, strict=False)


class _Reader:
    """A place in a text. What does not find what it expects there raises ValueError."""

    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Passes over the white space before it."""
        found = re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        found = self.take(pattern)
        if found is None:
            raise MalformedCallError(f"expected {pattern}")
        return found

    def json(self) -> Any:
        self.take("")
        value, self.position = _JSON.raw_decode(self.text, self.position)
        return value


def split_calls(text: str, syntax: CallSyntax, tools: Tools) -> tuple[str, list[ToolCall]]:
    """The text around the calls, and the calls. `text` has its special tokens. Raises MalformedCallError."""
    opening, read = _SYNTAXES[syntax]
    if syntax is CallSyntax.LLAMA3_JSON and tools:  # without tools, a JSON object is only an answer
        opening += r'|\A\s*(?=\{\s*"(name"|type":\s*"function"))'
    reader, around, calls = _Reader(text), [], []
    while found := re.compile(opening).search(text, reader.position):
        around.append(text[reader.position : found.start()])
        reader.position = found.end()
        try:
            calls += read(reader, tools)
        except (ValueError, RecursionError) as error:
            raise MalformedCallError(str(error)) from None
    return "".join([*around, text[reader.position :]]), calls


def harmony_call(recipient: str, arguments: str) -> ToolCall:
    """Raises MalformedCallError, also for a call of the model's built-in tools, which are no functions."""
    namespace, _, name = recipient.partition(".")
    if namespace != "functions":
        raise MalformedCallError(f"{recipient} is no function")
    try:
        return tool_call(name, arguments)
    except (ValueError, RecursionError) as error:
        raise MalformedCallError(str(error)) from None


def tool_call(name: Any, arguments: Any) -> ToolCall:
    """`arguments` are an object, or its JSON text. Raises ValueError."""
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and name and name.isprintable() and isinstance(arguments, dict)):
        raise MalformedCallError("a call needs a name, and an object of arguments")
    # Half of a surrogate pair stays an escape, as Parquet cannot hold it.
    text = _to_json(arguments).encode(errors="backslashreplace").decode()
    return {"type": "function", "function": {"name": name, "arguments": text}}


def _to_json(value: Any) -> str:
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_json(key)}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_to_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _call_of_object(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        raise MalformedCallError("a call is an object")
    others = call.keys() - {"name", "id", "type"}
    if others not in ({"arguments"}, {"parameters"}, set()):
        raise MalformedCallError("a call has a name and arguments, and nothing else")
    return tool_call(call.get("name"), call[others.pop()] if others else {})


def _hermes(reader: _Reader, tools: Tools) -> list[ToolCall]:
    call = _call_of_object(reader.json())
    reader.expect(r"</tool_call>|\Z")  # the tag may have been a stop string
    return [call]


def _qwen3_xml(reader: _Reader, tools: Tools) -> list[ToolCall]:
    name = reader.expect(r"<function=([^>\n]+)>")[1]
    tool, arguments = tools.get(name, ToolSchema({})), {}
    while parameter := reader.take(r"<parameter=([^>\n]+)>"):
        # One line break on each side belongs to the tags. All other white space is the value's.
        value = re.compile(r"\n(?:(.*?)\n)??</parameter>|(.*?)</parameter>", re.DOTALL).match(
            reader.text, reader.position
        )
        if value is None:
            raise MalformedCallError("a parameter has no end")
        reader.position = value.end()
        arguments[parameter[1]] = _xml_value(value[1] or value[2] or "", tool, tool.argument(parameter[1]))
    reader.expect(r"</function>\s*(</tool_call>|\Z)")
    return [tool_call(name, arguments)]


def _xml_value(text: str, tool: ToolSchema, schema: Any) -> Any:
    """Only the tool's schema tells the string 5 from the number."""
    if string := tool.plain_string(schema):
        return None if string.nullable and text in ("None", "null") else text
    with suppress(ValueError):
        value = _JSON.decode(_PYTHON_CONSTANTS.get(text, text))
        if type_name(value) in tool.types(schema):
            return value
    return text


def _llama3_json(reader: _Reader, tools: Tools) -> list[ToolCall]:
    calls = [_call_of_object(reader.json())]
    while reader.take(r";?\s*(?=\{)"):
        calls.append(_call_of_object(reader.json()))
    return calls


def _mistral_list(reader: _Reader, tools: Tools) -> list[ToolCall]:
    calls = reader.json()
    if not (calls and isinstance(calls, list)):
        raise MalformedCallError("calls come in a list")
    return list(map(_call_of_object, calls))


def _mistral_args(reader: _Reader, tools: Tools) -> list[ToolCall]:
    name = reader.expect(r"([^\s\[]+)(\[CALL_ID\]\w+)?\[ARGS\]")[1]
    return [tool_call(name, reader.json())]


def _gemma4(reader: _Reader, tools: Tools) -> list[ToolCall]:
    """Its arguments are JSON, but for bare keys and for strings between two tokens, in which nothing is escaped."""
    name = reader.expect(r"call:([^\s{<]+)")[1]
    arguments = reader.expect(rf'(?:{_GEMMA_STRING}|{_JSON_STRING}|[^<"])++')[0]
    reader.expect(r"<tool_call\|>|\Z")
    return [tool_call(name, _GEMMA_PIECE.sub(_gemma_piece_as_json, arguments))]


def _gemma_piece_as_json(piece: re.Match[str]) -> str:
    if piece["string"] is not None:
        return json.dumps(piece["string"])
    if piece["key"] is not None:
        return json.dumps(piece["key"].strip()) + ":"
    return _PYTHON_CONSTANTS.get(piece[0], piece[0])


# The pattern that opens a call, and what reads on from there. Harmony's calls are messages of their own.
_SYNTAXES: dict[CallSyntax, tuple[str, Callable[[_Reader, Tools], list[ToolCall]]]] = {
    CallSyntax.HERMES: ("<tool_call>", _hermes),
    CallSyntax.QWEN3_XML: ("<tool_call>", _qwen3_xml),
    CallSyntax.LLAMA3_JSON: (r"<\|python_tag\|>", _llama3_json),
    CallSyntax.MISTRAL_LIST: (r"\[TOOL_CALLS\]", _mistral_list),
    CallSyntax.MISTRAL_ARGS: (r"\[TOOL_CALLS\]", _mistral_args),
    CallSyntax.GEMMA4: (r"<\|tool_call>", _gemma4),
}
