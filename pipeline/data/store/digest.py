"""The digest of a run: a sum of its records' hashes, so shards of any size, in any order, add up to the same."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable
from typing import Any

from pipeline.data.store.parts import RECORD_COLUMNS, Record

_BYTES = 256  # a sum of short hashes is easy to forge
_MODULUS = 1 << 8 * _BYTES


def record_sum(records: Iterable[Record]) -> int:
    return hash_sum(map(record_hash, records))


def hash_sum(hashes: Iterable[bytes], start: int = 0) -> int:
    return sum((int.from_bytes(one, "little") for one in hashes), start) % _MODULUS


def digest(total: int) -> str:
    """The digest of the records whose sums add up to `total`."""
    return hashlib.sha256((total % _MODULUS).to_bytes(_BYTES, "little")).hexdigest()


def record_hash(record: Record) -> bytes:
    tops = record.top_logprobs
    plain: tuple[Any, ...] = record._replace(logprobs=None, top_logprobs=None)[: len(RECORD_COLUMNS)]
    if record.answer is not None:
        plain = (*plain, record.reasoning, record.answer, record.tool_calls)
    scores = [*(record.logprobs or ()), *(top["logprob"] for position in tops or () for top in position)]
    shape = [
        None if record.logprobs is None else len(record.logprobs),
        None if tops is None else [[top["token_id"] for top in position] for position in tops],
    ]
    encoded = json.dumps([plain, shape], separators=(",", ":")).encode() + struct.pack(f"<{len(scores)}f", *scores)
    return hashlib.shake_256(encoded).digest(_BYTES)
