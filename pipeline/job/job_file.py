"""`job=FILE`: a job's keys in YAML.

The file is read as a tree of nodes, not of values, so that the key's type decides what a word means, as it does on
the command line. YAML's own guesses would turn `no` into false, `007` into 7 and `2026_12_25` into a number.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import yaml

from pipeline.errors import UsageError
from pipeline.job.job_config import PATH_KEYS
from pipeline.job.values import DEFAULT, KeyType, any_value, checked, from_text

_DATE = "{date}"
_MAX_BYTES = 16 << 20
_FLAGS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class Entry(NamedTuple):
    key: str
    node: yaml.Node
    place: str

    @property
    def dated(self) -> bool:
        items = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return self.key in PATH_KEYS and any(_DATE in item.value for item in items)

    def read(self, date: str | None, wanted: KeyType | None) -> Any:
        node = self.node
        if node.tag.endswith(":null"):
            return None if wanted is None or wanted.optional else DEFAULT
        if wanted is None or (wanted.kind is dict and not isinstance(node, yaml.ScalarNode)):
            try:
                value = _untyped(node)
            except RecursionError:
                raise UsageError(f"{self.key} refers to itself, or nests too deeply.") from None
            return value if wanted is None else checked(self.key, value, wanted)
        if wanted.kind is list and isinstance(node, yaml.SequenceNode):
            return [self._scalar(item, date, KeyType(wanted.item, object, False)) for item in node.value]
        if wanted.kind is list and not str(node.value).startswith("@"):
            return [self._scalar(node, date, KeyType(wanted.item, object, False))]
        return self._scalar(node, date, wanted)

    def _scalar(self, node: yaml.Node, date: str | None, wanted: KeyType) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{self.key} needs a single value here. Put text that begins with {{ or [ in quotes.")
        text = node.value.replace(_DATE, date) if date and self.key in PATH_KEYS else node.value
        if wanted.kind is str:
            return text
        return from_text(self.key, _FLAGS.get(text.lower(), text) if wanted.kind is bool else text, wanted)


class JobFile:
    """A key is dotted or stands under its group. A group's own value, or its entry under `defaults`, is its choice."""

    def __init__(self, address: str, groups: Collection[str]) -> None:
        from pipeline.data.store.location import Location, StorageError

        self._file, self._groups = Location.of(address), groups
        try:
            with self._file.open() as stream:
                root = yaml.compose(stream.read(_MAX_BYTES), yaml.SafeLoader)
        except FileNotFoundError:
            raise UsageError(f"job names {self._file}, which does not exist.") from None
        except StorageError as error:
            raise UsageError(str(error)) from None
        except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a credential
            where = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
            raise UsageError(f"Cannot read {where}{self._file} as YAML: {error.problem}.") from None
        except (yaml.YAMLError, RecursionError):
            raise UsageError(f"Cannot read {self._file} as YAML. Save it as UTF-8 text.") from None
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{self._file} must hold keys and their values, such as `sampling.n: 4`.")
        self.entries = list(self._entries(root, ""))
        first: dict[str, Entry] = {}
        for entry in self.entries:
            if entry.key in ("job", "date"):
                raise UsageError(f"In {entry.place}: {entry.key} can be given only on the command line.")
            if first.setdefault(entry.key, entry) is not entry:
                raise UsageError(f"{entry.key} is set in {first[entry.key].place} and in {entry.place}. Keep one.")
        self.dated = any(entry.dated for entry in self.entries)

    def _entries(self, mapping: yaml.MappingNode, prefix: str) -> Iterator[Entry]:
        for name, node in mapping.value:
            key, place = prefix + str(name.value), f"line {name.start_mark.line + 1} of {self._file}"
            if key in self._groups and isinstance(node, yaml.MappingNode):
                yield from self._entries(node, f"{key}.")
            elif key == "defaults" and isinstance(node, yaml.SequenceNode):
                for item in node.value:
                    if isinstance(item, yaml.MappingNode):
                        for entry in self._entries(item, ""):
                            yield entry._replace(key=entry.key.removeprefix("override ").lstrip("/"))
                    elif item.value != "_self_":
                        raise UsageError(f"In {place}: defaults takes only choices, such as `- dataset: file`.")
            else:
                yield Entry(key, node, place)


def _untyped(node: yaml.Node) -> Any:
    """A part of an object key's value, read as JSON would be: only its own spellings are not text."""
    if isinstance(node, yaml.MappingNode):
        return {str(name.value): _untyped(item) for name, item in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_untyped, node.value))
    if node.tag.endswith(":null"):
        return None
    return node.value if getattr(node, "style", None) else any_value(node.value)
