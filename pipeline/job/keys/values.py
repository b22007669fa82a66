"""A key's value, read by the key's type.

Hydra's grammar guesses a type from the spelling, so it rejects or alters ordinary text such as `Grüße.csv`, `007` or
`${x}`. Here the type is known first, and text is taken verbatim.
"""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from pipeline.errors import UsageError
from pipeline.job.keys.schema import KeyType

DEFAULT: Any = object()  # a value that resets its key to the default
# Text keys for which `null` could only mean "unset". For the others, such as dataset.system, it is ordinary text.
_UNSET_BY_NULL = (
    *("job", "date", "output.dir", "executor.address", "model.revision", "model.adapter"),
    *(f"tracking.{key}" for key in ("uri", "experiment", "run_name")),
    *(f"dataset.{key}" for key in ("path", "name", "config", "split", "revision", "prompt", "template", "format")),
    *(f"dataset.{key}" for key in ("template_file", "continuations", "encoding")),
    *(f"grader.{key}" for key in ("extract", "category", "function", "run")),
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
}


def parse_value(key: str, text: str, wanted: KeyType) -> Any:
    """The value that this text of a command line gives the key."""
    if wanted.type is str:
        return None if text == "null" and key in _UNSET_BY_NULL else text
    if text == "null" and wanted.optional:
        return None
    if wanted.type not in (list, dict):
        return check_value(key, _parse_scalar(text), wanted)

    from_file = text.startswith("@") and len(text) > 1
    number = str if wanted.item is str else None  # in a list of texts, 1.50 stays as it is written
    try:
        source = Path(text[1:]).expanduser().read_bytes() if from_file else text
        value = json.loads(source, strict=False, parse_int=number, parse_float=number, parse_constant=number)
    except OSError as error:
        raise UsageError(f"{key} names the file {text[1:]}, which cannot be read: {error}.") from None
    except (ValueError, RecursionError) as error:
        if from_file:
            raise UsageError(f"{key} names {text[1:]}, which is not JSON in UTF-8: {error}.") from None
        value = _parse_object(key, text) if wanted.type is dict else _parse_list(key, text, wanted.item)
    if wanted.item is str and isinstance(value, list):
        value = [json.dumps(item) if item is None or isinstance(item, bool) else item for item in value]
    elif wanted.item is str and wanted.type is list and not from_file and not isinstance(value, str):
        value = text  # one item that happens to be JSON, such as `{}`
    return check_value(key, value, wanted)


def check_value(key: str, value: Any, wanted: KeyType) -> Any:
    """A value from JSON, YAML or Python, as the key's type. A list key takes a single item too."""
    if value is None and wanted.optional:
        return None
    if wanted.type is list and value is not None:
        items = value if isinstance(value, list) else [value]
        return [check_value(f"Each item of {key}", item, KeyType(wanted.item)) for item in items]
    if wanted.type is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if wanted.type is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not wanted.type or (isinstance(value, float) and math.isnan(value)):
        raise UsageError(f"{key} must be {_TYPE_NAMES[wanted.type]}, not {value!r:.80}.")
    return value


def parse_untyped(text: str) -> Any:
    """For a value with no declared type, such as an entry of an object: JSON, a boolean in any case, or else text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        value = _parse_scalar(text)
        return value if isinstance(value, bool) else text


def split_at_commas(text: str) -> list[str]:
    """Commas within brackets, within a quoted item or after a backslash do not split."""
    items, depth, quote = [""], 0, ""
    for piece in re.findall(r"\\.|.", text, re.DOTALL):
        if quote:
            quote = "" if piece == quote else quote
        elif piece in ("'", '"') and items[-1].rstrip()[-1:] in ("", "[", "{", ",", ":"):
            quote = piece  # only at the start of an item, so that the apostrophe of `it's` opens nothing
        elif piece == "," and depth <= 0:
            items.append("")
            continue
        else:
            depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        items[-1] += piece
    return items


def unquote(item: str) -> str:
    if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"":
        return item[1:-1].replace("\\" + item[0], item[0])
    return item.replace("\\,", ",")


def _parse_scalar(text: str) -> Any:
    """null, true, false, a number, or else the text itself."""
    word = text.strip().lower()
    if word in ("null", "true", "false"):
        return json.loads(word)
    if re.fullmatch(r"[+-]?[0-9][0-9_]{0,99}", word) and "__" not in word and not word.endswith("_"):
        return int(word)
    return float(word) if re.fullmatch(r"[+-]?(inf|([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?)", word) else text


def _parse_object(key: str, text: str) -> Any:
    """Hydra's `{a:1}`, which is also what a shell leaves of JSON that was not quoted for it."""
    try:
        return OverridesParser.create().parse_override(f"key={text}").value()
    except (HydraException, RecursionError):
        raise UsageError(f"{key} must be a JSON object, @file or {{name:value}}, not {text!r:.80}.") from None


def _parse_list(key: str, text: str, item_type: type) -> list[Any]:
    """`[a,b]`, or one item."""
    items = [text]
    if text.startswith("[") and text.endswith("]"):
        items = [unquote(item.strip()) for item in split_at_commas(text[1:-1])]
    elif text.startswith(('["', "['")):
        raise UsageError(f"{key} starts as a list but does not end as one: {text!r:.80}.")
    if item_type is not str:
        return list(map(_parse_scalar, items))
    if not key.startswith("sampling."):  # the other lists hold paths, whose backslashes are no escapes
        return items
    return [re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], item) for item in items]
