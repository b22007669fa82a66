"""A key's value, read by the key's type.

Hydra's grammar guesses a type from the spelling, so it rejects or alters ordinary text such as `Grüße.csv`, `007` or
`${x}`. Here the type is known first, and text is never looked into.
"""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

from pipeline.errors import UsageError

# Text keys for which `null` could only mean "unset". For the others, such as dataset.system, it is four letters.
_UNSET_BY_NULL = (
    *("job", "date", "output.dir", "executor.address", "tracking.uri", "model.revision"),
    *(f"dataset.{key}" for key in ("path", "name", "config", "split", "revision", "prompt", "template", "format")),
)
DEFAULT: Any = object()  # a value that gives its key back to its default
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_WANTED = {int: "an integer", float: "a number", bool: "true or false", str: "text", list: "a list", dict: "an object"}


class KeyType(NamedTuple):
    kind: type
    item: type  # of a list
    optional: bool

    @staticmethod
    def of(hint: Any) -> KeyType:
        optional = isinstance(hint, UnionType)
        if optional:
            (hint,) = (option for option in get_args(hint) if option is not NoneType)
        return KeyType(get_origin(hint) or hint, (get_args(hint) or (object,))[-1], optional)


def from_text(key: str, text: str, wanted: KeyType) -> Any:
    """The value that the command line gives a key."""
    if wanted.kind is str:
        return None if text == "null" and key in _UNSET_BY_NULL else checked(key, text, wanted)
    if text == "null" and wanted.optional:
        return None
    if wanted.kind not in (list, dict):
        return checked(key, scalar(text), wanted)
    from_file = text.startswith("@") and len(text) > 1
    source = _read(key, text[1:]) if from_file else text
    try:
        as_written = {"parse_int": str, "parse_float": str, "parse_constant": str} if wanted.item is str else {}
        value = json.loads(source, strict=False, **as_written)  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        if from_file:
            raise UsageError(f"{key} names {text[1:]}, which is not JSON: {error}.") from None
        value = _hydra_form(key, text, wanted)
    if wanted.item is str and not from_file and not isinstance(value, list | str):
        value = text
    if wanted.item is str and isinstance(value, list):
        value = [json.dumps(item) if item is None or isinstance(item, bool) else item for item in value]
    return checked(key, value, wanted)


def checked(key: str, value: Any, wanted: KeyType) -> Any:
    """A value from JSON or YAML, as the key's type. A list key takes a single item too."""
    if value is None and wanted.optional:
        return None
    if wanted.kind is list and value is not None:
        item = KeyType(wanted.item, object, False)
        return [checked(f"Each item of {key}", each, item) for each in (value if isinstance(value, list) else [value])]
    if wanted.kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if wanted.kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not wanted.kind or (isinstance(value, float) and math.isnan(value)):
        raise UsageError(f"{key} must be {_WANTED[wanted.kind]}, not {value!r:.80}.")
    return value


def scalar(text: str) -> Any:
    """What a word spells: null, true, false, a number, or else itself."""
    word = text.strip().lower()
    if word in ("null", "true", "false"):
        return json.loads(word)
    if re.fullmatch(r"[+-]?[0-9][0-9_]{0,99}", word) and "__" not in word and not word.endswith("_"):
        return int(word)
    return float(word) if re.fullmatch(r"[+-]?(inf|([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?)", word) else text


def any_value(text: str) -> Any:
    """The value of an entry of an object key, which has no declared type."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        value = scalar(text)
        return value if isinstance(value, bool) else text


def split_at_commas(text: str) -> list[str]:
    """Commas within brackets, within a quoted item or after a backslash do not split."""
    items, depth, quote = [""], 0, ""
    for piece in re.findall(r"\\.|.", text, re.DOTALL):
        if quote:
            quote = "" if piece == quote else quote
        elif piece in ("'", '"') and items[-1].rstrip()[-1:] in ("", "[", "{", ",", ":"):
            quote = piece
        elif piece == "," and depth <= 0:
            items.append("")
            continue
        else:
            depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        items[-1] += piece
    return items


def unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    return text.replace("\\,", ",")


def _hydra_form(key: str, text: str, wanted: KeyType) -> Any:
    """`[a,b]`, `{a:1}`, or one item. It is also what a shell leaves of JSON that was not quoted for it."""
    if wanted.kind is dict:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        try:
            return OverridesParser.create().parse_override(f"key={text}").value()
        except (HydraException, RecursionError):
            raise UsageError(f"{key} must be a JSON object, @file or {{name:value}}, not {text!r:.80}.") from None
    items = [text]
    if text.startswith("[") and text.endswith("]"):
        items = [unquoted(item.strip()) for item in split_at_commas(text[1:-1])]
    elif text.startswith(('["', "['")):
        raise UsageError(f"{key} starts as a list but does not end as one: {text!r:.80}.")
    if wanted.item is not str:
        return list(map(scalar, items))
    if not key.startswith("sampling."):  # the other lists hold paths
        return items
    return [re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], item) for item in items]


def _read(key: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{key} names the file {path}, which cannot be read: {error}.") from None
