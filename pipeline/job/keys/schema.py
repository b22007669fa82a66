"""The keys that a job has, and their types. Both follow from the config classes of its groups."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.job_config import GROUPS, KINDS, PLAIN_GROUPS, JobConfig


class KeyType(NamedTuple):
    type: type
    item: Any = object  # the type of a list's items
    optional: bool = False

    @staticmethod
    def of(hint: Any) -> KeyType:
        optional = isinstance(hint, UnionType)
        if optional:
            (hint,) = (option for option in get_args(hint) if option is not NoneType)
        return KeyType(get_origin(hint) or hint, (get_args(hint) or (object,))[-1], optional)


class Schema:
    """For one kind of each group in KINDS, such as `{"dataset": "file", ...}`. Keys go by their dotted names."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        self._classes = PLAIN_GROUPS | {group: KINDS[group][kind] for group, kind in kinds.items()}
        self.types: dict[str, KeyType] = {}
        self.defaults: dict[str, Any] = {}
        for group, config_class in {"": JobConfig, **self._classes}.items():
            hints = get_type_hints(config_class)
            for field in fields(config_class):
                key = f"{group}.{field.name}" if group else field.name
                if key not in GROUPS:
                    self.types[key] = KeyType.of(hints[field.name])
                    self.defaults[key] = default_of(field)

    def job_config(self, values: Mapping[str, Any]) -> JobConfig:
        """The config classes check the values."""
        by_group: dict[str, dict[str, Any]] = {group: {} for group in ("", *GROUPS)}
        for key, value in values.items():
            group, _, name = key.rpartition(".")
            by_group[group][name] = value
        groups = {group: config_class(**by_group[group]) for group, config_class in self._classes.items()}
        return JobConfig(**by_group[""], **groups)

    def unknown_key(self, key: str) -> UsageError:
        group, _, name = key.partition(".")
        if owners := kinds_with_key(group, name):
            return UsageError(
                f"{key} is a key of {group}={' or '.join(owners)}, but this job has {group}={self.kinds[group]}."
            )
        known = [*self.types, *GROUPS]
        close = [other for other in known if other.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
        advice = f"Did you mean {' or '.join(close)}?" if close else "See --help for the keys."
        return UsageError(f"{redact(key)} is not a key. {advice}")


def default_of(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def kinds_with_key(group: str, name: str) -> list[str]:
    classes = KINDS.get(group, {})
    return [kind for kind in classes if any(field.name == name for field in fields(classes[kind]))]
