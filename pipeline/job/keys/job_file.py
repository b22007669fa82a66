"""`job=FILE`: a job's keys in YAML. It stands for words of a command line, and is no config file of Hydra's.

The file is read as a tree of nodes, not of values, so that the key's type decides what a scalar means. YAML's own
guesses would turn `no` into false, `007` into 7 and `2026_12_25` into a number.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from pipeline.errors import UsageError
from pipeline.job.job_config import COMMAND_LINE_ONLY, GROUPS, PATH_KEYS
from pipeline.job.keys.schema import KeyType
from pipeline.job.keys.setting import Setting
from pipeline.job.keys.values import DEFAULT, check_value, parse_untyped, parse_value

_DATE = "{date}"
_MAX_BYTES = 16 << 20
_YAML_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass(frozen=True)
class FileEntry(Setting):
    node: yaml.Node
    location: str
    date: str  # what {date} stands for

    @property
    def uses_date(self) -> bool:
        items = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return self.key in PATH_KEYS and any(_DATE in item.value for item in items)

    @contextmanager
    def located(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"In {self.location}: {error}") from None

    def read(self, wanted: KeyType | None) -> Any:
        node = self.node
        if node.tag.endswith(":null"):
            return None if wanted is None or wanted.optional else DEFAULT
        if wanted and wanted.type is dict and wanted.item is str and isinstance(node, yaml.MappingNode):
            return {str(name.value): self._scalar(item, KeyType(str)) for name, item in node.value}
        if wanted is None or (wanted.type is dict and not isinstance(node, yaml.ScalarNode)):
            try:
                value = _untyped(node)
            except RecursionError:
                raise UsageError(f"{self.key} refers to itself, or nests too deeply.") from None
            return value if wanted is None else check_value(self.key, value, wanted)
        if wanted.type is list and isinstance(node, yaml.SequenceNode):
            return [self._scalar(item, KeyType(wanted.item)) for item in node.value]
        if wanted.type is list and not str(node.value).startswith("@"):
            return [self._scalar(node, KeyType(wanted.item))]
        return self._scalar(node, wanted)

    def _scalar(self, node: yaml.Node, wanted: KeyType) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{self.key} needs a single value here. Put text that begins with {{ or [ in quotes.")
        text = node.value.replace(_DATE, self.date) if self.key in PATH_KEYS else node.value
        if wanted.type is bool:
            text = _YAML_BOOLEANS.get(text.lower(), text)
        return text if wanted.type is str else parse_value(self.key, text, wanted)


def read_job_file(address: str, date: str) -> list[FileEntry]:
    """A key is dotted or stands under its group. A group's own value, or its entry under `defaults`, is its choice."""
    from pipeline.data.store.location import Location, StorageError

    file = Location.of(address)
    try:
        with file.open() as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"job names {file}, which has over {_MAX_BYTES:,} bytes. An input goes in dataset.path.")
        root = yaml.compose(content, yaml.SafeLoader)
    except FileNotFoundError:
        raise UsageError(f"job names {file}, which does not exist.") from None
    except StorageError as error:
        raise UsageError(str(error)) from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a credential
        where = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise UsageError(f"Cannot read {where}{file} as YAML: {error.problem}.") from None
    except RecursionError:
        raise UsageError(f"Cannot read {file}: it nests too deeply. Flatten it.") from None
    except yaml.YAMLError:
        raise UsageError(f"Cannot read {file} as YAML. Save it as UTF-8 text.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{file} must hold keys and their values, such as `sampling.n: 4`.")

    entries: dict[str, FileEntry] = {}
    for key, node, location in _walk(root, str(file)):
        if key in COMMAND_LINE_ONLY:
            raise UsageError(f"In {location}: {key} can be given only on the command line.")
        if key in entries:
            raise UsageError(f"{key} is set in {entries[key].location} and in {location}. Keep one.")
        entries[key] = FileEntry(key, node, location, date)
    return list(entries.values())


def _walk(mapping: yaml.MappingNode, file: str, prefix: str = "") -> Iterator[tuple[str, yaml.Node, str]]:
    """Each dotted key, with its node and its location."""
    for name, node in mapping.value:
        key, location = prefix + str(name.value), f"line {name.start_mark.line + 1} of {file}"
        if key in GROUPS and isinstance(node, yaml.MappingNode):
            yield from _walk(node, file, f"{key}.")
        elif key == "defaults" and isinstance(node, yaml.SequenceNode):
            for item in node.value:
                if isinstance(item, yaml.MappingNode):
                    for group, choice, item_location in _walk(item, file):
                        yield group.removeprefix("override ").lstrip("/"), choice, item_location
                elif item.value != "_self_":
                    raise UsageError(
                        f"In {location}: defaults takes only choices, such as `- dataset: file`. To include a file, "
                        "write a Hydra config file, and name it with --config-name or +experiment."
                    )
        else:
            yield key, node, location


def _untyped(node: yaml.Node) -> Any:
    """A part of an object key's value. A scalar is text unless it is unquoted and JSON would read it otherwise."""
    if isinstance(node, yaml.MappingNode):
        return {str(name.value): _untyped(item) for name, item in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_untyped, node.value))
    if node.tag.endswith(":null"):
        return None
    return node.value if getattr(node, "style", None) else parse_untyped(node.value)
