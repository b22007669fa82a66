"""Sampling parameters, and their checks. The names and meanings are vLLM's."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from reprise_kernels.interface import MAX_ALTERNATIVES

MAX_CHILDREN = 65_536
CONSTRAINTS = ("json_schema", "regex", "choices", "required_call")
# Stored identities lack these keys, so they are left out of the JSON form while they have their defaults.
_ADDED_KEYS = ("required_call", "constrain_after_reasoning", "thinking_budget", "keep_special_tokens")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}")
_MAX_INT = 2**31 - 1
_SURROGATE = re.compile("[\ud800-\udfff]")


class SamplingParamsError(ValueError):
    """A sampling key has a bad value. For the job that is exit 2; for a row, that row's error."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)

    def __str__(self) -> str:
        return f"sampling.{self.args[0]} {self.args[1]}"


@dataclass(frozen=True)
class SamplingParams:
    """Checked parameters in one canonical form, so that equal ones compare, hash and serialise equal.

    Make them from outside values with `SamplingParams().updated(values)`.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 1024
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    bad_words: tuple[str, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None
    json_schema: str | None = None  # JSON text, as the order of its properties matters
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    required_call: str | None = None  # JSON text: `tools`, each with its `name` and `parameters`, and `parallel`
    constrain_after_reasoning: bool = False
    thinking_budget: int | None = None
    keep_special_tokens: bool = False

    @property
    def constraint(self) -> str | None:
        """The key of the constraint that is set."""
        return next((key for key in CONSTRAINTS if getattr(self, key) is not None), None)

    @property
    def constrains_only_the_answer(self) -> bool:
        """Whether there is a constraint that leaves the model free to reason first."""
        waits = self.constrain_after_reasoning or self.thinking_budget is not None or self.required_call is not None
        return waits and self.constraint is not None

    def updated(self, *layers: Mapping[str, Any]) -> SamplingParams:
        """These parameters, with layers of JSON values laid over them in turn. A null leaves its key as it is.

        A constraint in a layer replaces one of any kind below it.
        """
        merged = replace(self, **{key: value for layer in layers for key, value in _read(layer).items()})
        if merged.min_tokens > merged.max_tokens:
            raise SamplingParamsError(
                "min_tokens", f"is {merged.min_tokens}, above max_tokens ({merged.max_tokens}). Change one of them."
            )
        return merged

    def as_json(self) -> dict[str, Any]:
        """JSON values from which `updated` makes these parameters again."""
        values = {key.name: getattr(self, key.name) for key in fields(self)}
        for key in _ADDED_KEYS:
            if values[key] == getattr(SamplingParams, key):
                del values[key]
        values["logit_bias"] = {str(token): bias for token, bias in self.logit_bias}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def _read(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for key, value in values.items():
        if key not in _READERS:
            raise SamplingParamsError(key, f"is not a setting. The settings are: {', '.join(_READERS)}.")
        if value is not None:
            try:
                given[key] = _READERS[key](value)
            except ValueError as wanted:
                raise SamplingParamsError(key, f"must be {wanted}, not {value!r:.80}.") from None
    constraints = [key for key in CONSTRAINTS if key in given]
    if len(constraints) > 1:
        raise SamplingParamsError(constraints[0], f"cannot be combined with sampling.{constraints[1]}. Keep one.")
    return dict.fromkeys(CONSTRAINTS) | given if constraints else given


def _integer(low: int, high: int = _MAX_INT) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"an integer from {low} to {high}")
        return value

    return read


def _number(low: float, high: float, *, above: bool = False) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= high or (above and value == low):
            raise ValueError(f"a number above {low} and at most {high}" if above else f"a number from {low} to {high}")
        return value + 0.0  # also turns -0.0 into 0.0

    return read


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value or _SURROGATE.search(value):
        raise ValueError("Unicode text that is not empty")
    return value


def _list_of(read_item: Callable[[Any], Any], *, least: int = 0) -> Callable[[Any], tuple[Any, ...]]:
    def read(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) < least:
            raise ValueError("a list that is not empty")
        try:
            return tuple(dict.fromkeys(map(read_item, items)))
        except ValueError as wanted:
            raise ValueError(f"a list, each item {wanted}") from None

    return read


def _top_k(value: Any) -> int:
    return max(_integer(-1)(value), 0)  # -1 is "off" in other engines


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    try:
        biases = {
            _integer(0)(int(token) if isinstance(token, str) else token): _number(-100, 100)(bias)
            for token, bias in value.items()
        }
    except (AttributeError, ValueError):
        raise ValueError("an object that maps token ids to numbers from -100 to 100") from None
    return tuple(sorted(biases.items()))


def _json_schema(value: Any) -> str:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if isinstance(schema, dict):
            return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError("a JSON object")


def _required_call(value: Any) -> str:
    try:
        wanted = json.loads(_json_schema(value))
    except ValueError:
        wanted = {}
    tools, parallel = wanted.get("tools"), wanted.get("parallel", False)
    if not (
        tools and isinstance(tools, list) and isinstance(parallel, bool) and wanted.keys() <= {"tools", "parallel"}
    ):
        raise ValueError("an object with a list of `tools`, and perhaps `parallel`, which is true or false")
    functions = list(map(_function, tools))
    if len({function["name"] for function in functions}) < len(functions):
        raise ValueError("tools with different names")
    return json.dumps({"tools": functions, "parallel": parallel})


def _function(tool: Any) -> dict[str, Any]:
    """A tool, with or without OpenAI's wrapper. As in that API, one without `parameters` takes no arguments."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not _TOOL_NAME.fullmatch(str(function.get("name") or "")):
        raise ValueError("tools that are functions, each with a name of letters, digits, `_`, `-` and `.`")
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError("tools whose `parameters` are the JSON schema of an object")
    return {"name": str(function["name"]), "parameters": {"type": "object"} | parameters}


_READERS: dict[str, Callable[[Any], Any]] = {
    "n": _integer(1, MAX_CHILDREN),
    "temperature": _number(0, 10**6),
    "top_k": _top_k,
    "top_p": _number(0, 1, above=True),
    "min_p": _number(0, 1),
    "max_tokens": _integer(1),
    "min_tokens": _integer(0),
    "stop": _list_of(_text),
    "stop_token_ids": _list_of(_integer(0)),
    "ignore_eos": _flag,
    "bad_words": _list_of(_text),
    "logit_bias": _logit_bias,
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.001, 1000),
    "logprobs": _integer(0, MAX_ALTERNATIVES),
    "json_schema": _json_schema,
    "regex": _text,
    "choices": _list_of(_text, least=1),
    "required_call": _required_call,
    "constrain_after_reasoning": _flag,
    "thinking_budget": _integer(0),
    "keep_special_tokens": _flag,
}
