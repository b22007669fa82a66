"""A setting is one key with its value, as a user gave it: a `Word`, a `PythonKey`, or a job file's `FileEntry`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.keys.schema import KeyType
from pipeline.job.keys.values import DEFAULT, check_value, parse_untyped, parse_value


@dataclass(frozen=True)
class Setting:
    key: str

    def read(self, wanted: KeyType | None) -> Any:
        """The value as the wanted type, or DEFAULT. An entry of an object key has no type."""
        raise NotImplementedError

    @contextmanager
    def located(self) -> Iterator[None]:
        """A UsageError in the block says where the setting stands, if that is in a file."""
        yield


@dataclass(frozen=True)
class Word(Setting):
    """`key=value`, `+key=value` or `~key` on a command line."""

    text: str | None  # None for `~key`
    prefix: str = ""

    @staticmethod
    def parse(word: str) -> Word:
        name, equals, text = word.partition("=")
        if name.startswith("~"):
            return Word(name[1:], None, "~")
        key = name.lstrip("+")
        if not equals or not key:
            raise UsageError(f"{redact(word)!r} is not of the form key=value. See --help.")
        return Word(key, text, name.removesuffix(key))

    def __str__(self) -> str:
        return self.prefix + self.key + ("" if self.text is None else f"={self.text}")

    def read(self, wanted: KeyType | None) -> Any:
        if self.text is None:
            return DEFAULT
        return parse_untyped(self.text) if wanted is None else parse_value(self.key, self.text, wanted)


@dataclass(frozen=True)
class PythonKey(Setting):
    value: Any

    def read(self, wanted: KeyType | None) -> Any:
        def plain(item: Any) -> Any:
            return os.fspath(item) if isinstance(item, os.PathLike) else item

        value = list(map(plain, self.value)) if isinstance(self.value, list | tuple) else plain(self.value)
        if value is None and wanted and not wanted.optional:
            return DEFAULT
        return value if wanted is None else check_value(self.key, value, wanted)


def last_text(key: str, settings: Sequence[Setting]) -> str | None:
    """The text that the last setting for a key gives it, if any."""
    for setting in reversed(settings):
        if setting.key == key:
            with setting.located():
                value = setting.read(KeyType(str, optional=True))
            return None if value is DEFAULT else value
    return None
