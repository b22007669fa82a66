"""What an OpenAI request asks of tool calls: `tool_choice`, `parallel_tool_calls` and the older `function_call`."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from pipeline.errors import RowError


class CallForm(Enum):
    """How a response gives its calls."""

    NONE = auto()  # the request offers no tools, so the model's words stay text
    PARALLEL = auto()
    SINGLE = auto()
    FUNCTION = auto()  # as `function_call`, for a request with `functions`


def call_form(body: Mapping[str, Any]) -> CallForm:
    """Of a request that offers tools."""
    if body.get("functions") and not body.get("tools"):
        return CallForm.FUNCTION
    return CallForm.SINGLE if body.get("parallel_tool_calls") is False else CallForm.PARALLEL


def apply_tool_choice(
    body: Mapping[str, Any], template_args: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The template's variables, with the tools that the model is shown; and any `sampling.required_call`."""
    tools = template_args.get("tools")
    if not isinstance(tools, list):
        tools = []
    shown, required_call = _choose(body, tools)
    if shown == tools:
        return template_args, required_call
    others = {name: value for name, value in template_args.items() if name != "tools"}
    return others | ({"tools": shown} if shown else {}), required_call


def _choose(body: Mapping[str, Any], tools: list[Any]) -> tuple[list[Any], dict[str, Any] | None]:
    key = "tool_choice" if "tool_choice" in body else "function_call"
    choice = body.get(key, "auto")
    if tools and body.get("function_call", choice) != choice:
        raise RowError("bad_request", "tool_choice and function_call differ. Keep one.")
    if choice == "auto":
        return tools, None
    if choice == "none":
        return [], None
    if not tools:
        raise RowError("bad_request", f"body.{key} asks for a call, but the request has no tools. Add them.")
    parallel = call_form(body) is CallForm.PARALLEL
    if choice == "required":
        return tools, {"tools": tools, "parallel": parallel}
    allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
    if isinstance(allowed, dict) and allowed.get("mode") in ("auto", "required"):
        chosen = _chosen(key, allowed.get("tools"), tools)
        return (chosen, None) if allowed["mode"] == "auto" else (tools, {"tools": chosen, "parallel": parallel})
    return tools, {"tools": _chosen(key, [choice], tools), "parallel": False}


def _chosen(key: str, references: Any, tools: list[Any]) -> list[Any]:
    names = list(map(_name, references)) if isinstance(references, list) else []
    if not names or None in names:
        raise RowError(
            "unsupported",
            f'body.{key} must be none, auto, required, or name functions as {{"type": "function", "function": '
            '{"name": ...}}.',
        )
    offered = list(map(_name, tools))
    for name in names:
        if name not in offered:
            raise RowError("bad_request", f"body.{key} names {name!r:.80}, which is none of the request's tools.")
    return [tool for tool, name in zip(tools, offered, strict=True) if name in names]


def _name(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
