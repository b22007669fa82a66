"""Decoding for a byte-level BPE, where each token stands for fixed bytes. It gives the tokenizers library's text.

That library handles each token as a string of its own, which takes ten times as long as to gather the bytes.
"""

from __future__ import annotations

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from reprise_kernels.compiling import compiled

# A token's name has a character for each byte. Printable bytes stand for themselves, and the others count from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_CHARACTERS = frozenset(map(chr, [*_PRINTABLE, *range(256, 256 + len(_OTHERS))]))
_BYTE_OF_CODE_POINT = np.array([*range(256), *_OTHERS], np.uint8)
_NAME_OF_BYTE = {byte: 256 + index for index, byte in enumerate(_OTHERS)}


@compiled
def _gather(tokens: np.ndarray, starts: np.ndarray, all_bytes: np.ndarray) -> np.ndarray:
    """A model may have more tokens than its tokenizer. Those have no bytes."""
    size = 0
    for token in tokens:
        if token < len(starts) - 1:
            size += starts[token + 1] - starts[token]
    gathered, size = np.empty(size, np.uint8), 0
    for token in tokens:
        if token < len(starts) - 1:
            for at in range(starts[token], starts[token + 1]):
                gathered[size] = all_bytes[at]
                size += 1
    return gathered


class ByteLevelDecoder:
    """Special tokens are left out."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special}
        names = []
        for token in range(max(backend.get_vocab().values()) + 1):
            name = backend.id_to_token(token)
            if name is None or name in special:
                name = ""
            names.append(name if _CHARACTERS.issuperset(name) else _spelled(name))
        self._starts = np.cumsum([0, *map(len, names)], dtype=np.int32)
        self._bytes = _BYTE_OF_CODE_POINT[np.frombuffer("".join(names).encode("utf-32-le"), "<u4")]

    def decode(self, tokens: ArrayLike) -> str:
        return str(_gather(np.asarray(tokens, np.int32), self._starts, self._bytes), errors="replace")


def _spelled(text: str) -> str:
    """The name that a token of this text would have. An added token may be given as plain text."""
    return text.encode().decode("latin-1").translate(_NAME_OF_BYTE)
