"""JSON that any reader takes."""

from __future__ import annotations

import json
import math
import re
from decimal import Decimal
from typing import Any

from pipeline.data.row import map_as_dict

_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # some readers end a line at the first three


def json_line(value: Any) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def input_object(stored: dict[str, Any] | str) -> Any:
    """A value of the `input` column, in JSON's own types."""
    return _plain(json.loads(stored) if isinstance(stored, str) else stored)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are null. Bytes are hexadecimal, as in an id, and dates are text."""
    value = map_as_dict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int) else str(value)
