"""A value in Hydra's override grammar, written so that neither Hydra nor OmegaConf reads anything into it."""

from __future__ import annotations

import json
import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

_PLAIN_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][a-z0-9_./-]*", re.IGNORECASE | re.ASCII)
_SCALARS = (str, int, float, bool, type(None))
# OmegaConf takes the text ??? for a missing value, and has no escape for it. This interpolation gives that text.
_QUESTION_MARKS = "${oc.select:_,?}??"


def literal(value: Any) -> str:
    if isinstance(value, str):
        if _PLAIN_WORD.fullmatch(value):
            return value
        return quote(_QUESTION_MARKS if value == "???" else escape(value))
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        # The grammar cannot quote an entry's name. Other objects travel as JSON text, which an object key takes too.
        if all(_PLAIN_WORD.fullmatch(str(name)) and type(item) in _SCALARS for name, item in value.items()):
            return "{" + ",".join(f"{name}:{literal(item)}" for name, item in value.items()) + "}"
        return literal(json.dumps(value))
    return "null" if value is None else repr(value)


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def escape(text: str) -> str:
    """`${` would start an interpolation. The backslashes before one are escapes too, and are doubled."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)
