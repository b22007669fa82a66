"""`dataset.split_special_tokens`: a row's `<|im_end|>` is encoded as text, while the chat template's stays a token.

A marker goes into each special token's name in the row, before the template is applied, so that the tokenizer does not
find the name. Its normalizer, which runs after that search, then drops the marker.
"""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

import tokenizers

from pipeline.errors import RowError
from pipeline.model.tokenizer import Tokenizer

MARKER = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


class SpecialTokenSplitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        names = [re.escape(name) for name in special if len(name) > 1]  # one character has no inside for a marker
        self._names = re.compile("|".join(names) or "(?!)")

    def first_in(self, value: Any) -> str | None:
        """The first special token in the texts of a JSON value."""
        found = self._names.search(json.dumps(value, ensure_ascii=False))
        return found[0] if found else None

    def marked(self, value: Any) -> Any:
        """A JSON value, with markers in its texts."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.marked, value))
        if not isinstance(value, str):
            return value
        if MARKER in value:
            raise RowError("bad_prompt", "the prompt holds U+FDD0, which dataset.split_special_tokens reserves.")
        while self._names.search(value):  # one name may hold another
            value = self._names.sub(lambda name: name[0][0] + MARKER + name[0][1:], value)
        return value

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        saved = json.loads(self._tokenizer.backend_tokenizer.to_str())
        drop_marker = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
        saved["normalizer"] = {"type": "Sequence", "normalizers": [drop_marker, *filter(None, [saved["normalizer"]])]}
        for token in saved["added_tokens"]:
            if token["special"]:
                token["normalized"] = False  # or it would be searched for once the marker is gone
        return tokenizers.Tokenizer.from_str(json.dumps(saved))
