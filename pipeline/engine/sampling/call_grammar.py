"""The grammar of a required tool call, in the model's own syntax and in llguidance's dialect of Lark.

Qwen3.5 and Gemma 4 write strings without JSON's quotes. A value that cannot be held to its schema in that way, such as
a string with a `pattern`, is written as JSON, which the parser reads too.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from pipeline.engine.sampling.json_schema import JSON_LAYOUT, prepare_schema
from pipeline.engine.sampling.params import SamplingParamsError
from pipeline.engine.sampling.tool_schema import PlainString, Property, ToolSchema
from pipeline.model.response_format import CallSyntax, ResponseFormat

_KEY = "required_call"
_GEMMA_QUOTE = '<|"|>'
_GEMMA_DEPTH = 4  # deeper values are JSON, which also ends the walk through a recursive schema


def call_grammar(required_call: str, format: ResponseFormat) -> str:
    """Raises SamplingParamsError if the model or a tool's schema does not allow one."""
    if format.calls is None:
        raise SamplingParamsError(
            _KEY,
            "(a request's tool_choice) needs a chat template with a known syntax of tool calls, and this model has "
            "none. Choose another model.",
        )
    wanted = json.loads(required_call)
    tools = {tool["name"]: ToolSchema(tool["parameters"]) for tool in wanted["tools"]}
    grammar = _Lark(format, parallel=wanted["parallel"])
    try:
        for tool in tools.values():
            prepare_schema(json.dumps(tool.root))  # for its limits
        return grammar.source(_WRITERS[format.calls](grammar, tools))
    except SamplingParamsError as error:
        raise SamplingParamsError(_KEY, f"has a tool whose schema {error.args[1]}") from None


class _Lark:
    """Collects rules. Each method returns an expression that other rules can use."""

    def __init__(self, format: ResponseFormat, *, parallel: bool) -> None:
        self.format, self._parallel = format, parallel
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, *alternatives: str) -> str:
        return self._define("rule", " | ".join(alternatives))

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def tag(self, name: str) -> str:
        """A special token has no text that a grammar could match."""
        return f"<[{self.format.special[name]}]>" if name in self.format.special else _text(name)

    def json(self, schema: dict[str, Any], tool: ToolSchema) -> str:
        options = tool.root.get("x-guidance")
        lenient = isinstance(options, dict) and bool(options.get("lenient"))
        whole = schema | {"x-guidance": JSON_LAYOUT | {"lenient": lenient}}
        return self.rule(f"%json {prepare_schema(json.dumps(whole))}")

    def arguments(self, tool: ToolSchema) -> str:
        return self.json(tool.root, tool)

    def calls(self, call: str, separator: str = "") -> str:
        """One call, or with `parallel` any number of them."""
        return f"{call} ({separator} {call})*" if self._parallel else call

    def _define(self, kind: str, body: str) -> str:
        name = f"{kind}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


_Tools = dict[str, ToolSchema]  # by name


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_body(string: PlainString, end: str) -> str:
    """A terminal's expression for the string's characters, among which the text that ends it never is."""
    if string.choices:
        return f"({' | '.join(map(_text, string.choices))})"
    length = f"{{{string.min_length},{'' if string.max_length is None else string.max_length}}}"
    return f"(/(?s:.{length})/ & ~(/(?s:.*)/ {_text(end)} /(?s:.*)/))"


def _json_call(grammar: _Lark, tools: _Tools, arguments_key: str) -> str:
    """A call as a JSON object, without its closing brace."""
    heads = {name: _text(f'{{"name": "{name}", "{arguments_key}": ') for name in tools}
    return grammar.rule(*(f"{heads[name]} {grammar.arguments(tool)}" for name, tool in tools.items()))


def _in_tool_call_tags(grammar: _Lark, body: str) -> str:
    call = grammar.rule(rf"""{grammar.tag("<tool_call>")} "\n" {body} "\n" {grammar.tag("</tool_call>")}""")
    return grammar.calls(call, r'"\n"')


def _hermes(grammar: _Lark, tools: _Tools) -> str:
    return _in_tool_call_tags(grammar, _json_call(grammar, tools, "arguments") + ' "}"')


def _llama3_json(grammar: _Lark, tools: _Tools) -> str:
    """Its chat template takes one call to a message."""
    python_tag = grammar.tag("<|python_tag|>") + "?" if "<|python_tag|>" in grammar.format.special else ""
    return f'{python_tag} {_json_call(grammar, tools, "parameters")} "}}"'


def _mistral_list(grammar: _Lark, tools: _Tools) -> str:
    call_id = grammar.terminal(r'", \"id\": \"" /[a-zA-Z0-9]{9}/ "\""')
    call = grammar.rule(f'{_json_call(grammar, tools, "arguments")} {call_id}? "}}"')
    return f'{grammar.tag("[TOOL_CALLS]")} " "? "[" {grammar.calls(call, _text(", "))} "]"'


def _mistral_args(grammar: _Lark, tools: _Tools) -> str:
    has_ids = "[CALL_ID]" in grammar.format.template
    call_id = grammar.tag("[CALL_ID]") + " /[a-zA-Z0-9]{9}/" if has_ids else ""
    named = (
        f"{_text(name)} {call_id} {grammar.tag('[ARGS]')} {grammar.arguments(tool)}" for name, tool in tools.items()
    )
    return grammar.calls(grammar.rule(f"{grammar.tag('[TOOL_CALLS]')} {grammar.rule(*named)}"))


def _harmony(grammar: _Lark, tools: _Tools) -> str:
    """One call, as it ends the response. The model names the tool after the channel, and its template before it."""
    channel, message = grammar.tag("<|channel|>") + ' "commentary"', grammar.tag("<|message|>")
    content_type = f'" " {grammar.tag("<|constrain|>")}? "json"'
    calls = []
    for name, tool in tools.items():
        recipient = f'" to=functions." {_text(name)}'
        header = f"({channel} {recipient} | {recipient} {channel}) {content_type} {message}"
        calls.append(f"{header} {grammar.arguments(tool)}")
    return grammar.rule(*calls)


def _qwen3_xml(grammar: _Lark, tools: _Tools) -> str:
    functions = []
    for name, tool in tools.items():
        properties = tool.properties(tool.root)
        if properties is None or any(re.search("[>\n]|^$", one.name) for one in properties):
            raise SamplingParamsError(
                _KEY,
                f"cannot be written as this model's XML: that of {name}. At its top level, keep to properties, "
                "required and additionalProperties, and to names without `>`.",
            )
        parameters = (_xml_parameter(grammar, tool, one) + ("" if one.required else "?") for one in properties)
        opening = _text(f"<function={name}>\n")
        functions.append(f'{opening} {" ".join(parameters)} "</function>"')
    return _in_tool_call_tags(grammar, grammar.rule(*functions))


def _xml_parameter(grammar: _Lark, tool: ToolSchema, parameter: Property) -> str:
    opening, closing = _text(f"<parameter={parameter.name}>\n"), _text("\n</parameter>\n")
    if string := tool.plain_string(parameter.schema):
        null = ' | "None" | "null"' if string.nullable else ""
        value = grammar.terminal(f"({_string_body(string, '</parameter>')}{null}) {closing}")
        return grammar.rule(f"{opening} {value}")
    if tool.assertions(parameter.schema) == {"type": "boolean"}:  # the chat template spells them as Python does
        return grammar.rule(f'{opening} ("True" | "False" | "true" | "false") {closing}')
    return grammar.rule(f"{opening} {grammar.json(tool.standalone(parameter.schema), tool)} {closing}")


def _gemma4(grammar: _Lark, tools: _Tools) -> str:
    named = []
    for name, tool in tools.items():
        named.append(f"{_text(name)} {_gemma_value(grammar, tool, tool.root, _GEMMA_DEPTH)}")
    opening, closing = grammar.tag("<|tool_call>"), grammar.tag("<tool_call|>")
    return grammar.calls(grammar.rule(f'{opening} "call:" {grammar.rule(*named)} {closing}'))


def _gemma_value(grammar: _Lark, tool: ToolSchema, schema: Any, depth: int) -> str:
    if string := tool.plain_string(schema):
        return _gemma_string(grammar, string)
    properties, assertions = tool.properties(schema), tool.assertions(schema)
    if depth and properties and all(re.fullmatch(r"[\w.$-]+", one.name) for one in properties):
        return _gemma_object(grammar, tool, properties, depth)
    items = assertions.get("items")
    if depth and isinstance(items, dict) and assertions == {"type": "array", "items": items}:
        item = _gemma_value(grammar, tool, items, depth - 1)
        return grammar.rule(f'"[" ({item} ("," {item})*)? "]"')
    return grammar.json(tool.standalone(schema), tool)


def _gemma_string(grammar: _Lark, string: PlainString) -> str:
    quote, body = grammar.tag(_GEMMA_QUOTE), _string_body(string, _GEMMA_QUOTE)
    if _GEMMA_QUOTE in grammar.format.special:
        quoted = f"{quote} {grammar.terminal(body)} {quote}"
    else:  # one terminal, or the lexer would take the start of the closing quote for more of the string
        quoted = grammar.terminal(f"{quote} {body} {quote}")
    return grammar.rule(quoted, '"null"') if string.nullable else grammar.rule(quoted)


def _gemma_object(grammar: _Lark, tool: ToolSchema, properties: list[Property], depth: int) -> str:
    """Its chat template sorts the keys. The rules are built from the last key back."""
    from_here = '""'  # the pairs from this key on, if none came before
    after_a_pair = '""'  # the same, if one did
    for one in sorted(properties, key=lambda one: one.name.lower(), reverse=True):
        pair = grammar.rule(f"{_text(one.name + ':')} {_gemma_value(grammar, tool, one.schema, depth - 1)}")
        if one.required:
            from_here = grammar.rule(f"{pair} {after_a_pair}")
            after_a_pair = grammar.rule(f'"," {pair} {after_a_pair}')
        else:
            from_here = grammar.rule(f"{pair} {after_a_pair}", from_here)
            after_a_pair = grammar.rule(f'("," {pair})? {after_a_pair}')
    return grammar.rule(f'"{{" {from_here} "}}"')


_WRITERS: dict[CallSyntax, Callable[[_Lark, _Tools], str]] = {
    CallSyntax.HERMES: _hermes,
    CallSyntax.QWEN3_XML: _qwen3_xml,
    CallSyntax.LLAMA3_JSON: _llama3_json,
    CallSyntax.MISTRAL_LIST: _mistral_list,
    CallSyntax.MISTRAL_ARGS: _mistral_args,
    CallSyntax.GEMMA4: _gemma4,
    CallSyntax.HARMONY: _harmony,
}
