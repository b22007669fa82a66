"""From the run seed to the seed of each completion."""

from __future__ import annotations

import hashlib
import re
import secrets
from typing import Any

from pipeline.errors import RowError

_SEEDS = 2**63


def draw_seed() -> int:
    return secrets.randbelow(_SEEDS)


def own_seed(value: Any) -> int | None:
    """The sample seed that a row's `sampling.seed` gives, or None if it gives none."""
    is_integer_text = isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,100}", value)
    if is_integer_text or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        value = int(value)
    if value is not None and type(value) is not int:
        raise RowError("bad_setting", f"sampling.seed must be an integer or null, not {value!r:.80}.")
    return None if value in (None, -1) else value % _SEEDS


def completion_seed(run_seed: int, sample_id: str, own: int | None, child: int, turn: int) -> int:
    seed = _derive(run_seed, sample_id) if own is None else own
    if child:
        seed = _derive(seed, "child", child)
    return _derive(seed, "turn", turn) if turn else seed


def _derive(*parts: int | str) -> int:
    """BLAKE2b of the parts, each as a tag for its type, its length in eight bytes and its UTF-8 text; 63 bits of it."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        text = str(part).encode()
        hasher.update((b"s" if isinstance(part, str) else b"i") + len(text).to_bytes(8, "little") + text)
    return int.from_bytes(hasher.digest(), "little") % _SEEDS
