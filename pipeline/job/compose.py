"""From `key=value` words to a JobConfig. Hydra composes the groups under conf/; `values` reads the values."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from importlib.resources import files
from typing import Any, NamedTuple, get_type_hints

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.config import CHOICES, PLAIN_GROUPS, JobConfig
from pipeline.job.values import KeyType, any_value, checked, from_text

GROUPS = (*CHOICES, *PLAIN_GROUPS)


class Override(NamedTuple):
    key: str
    text: str | None  # None, from `~key`, restores the default

    @staticmethod
    def parse(word: str) -> Override:
        key, equals, text = word.partition("=")
        if key.startswith("~"):
            return Override(key[1:], None)
        if not equals or not key.lstrip("+"):
            raise UsageError(f"{redact(word)!r} is not of the form key=value. See --help.")
        return Override(key.lstrip("+"), text)


def compose_job(words: Sequence[str]) -> JobConfig:
    """The job that these words of a command line describe. Of two words for one key, the later holds."""
    overrides = list(map(Override.parse, words))
    picked = {key: text for key, text in dict(overrides).items() if key in GROUPS and text is not None}
    values, choices = _compose_groups(picked)
    kinds = PLAIN_GROUPS | {group: CHOICES[group][choices[group]] for group in CHOICES}
    types = key_types(kinds)
    for key in values:
        values[key] = checked(key, values[key], types.get(key) or _refuse(key, types, choices))
    for key, text in overrides:
        if key in GROUPS:
            continue
        parent, _, entry = key.rpartition(".")
        if text is not None and parent in types and types[parent].kind is dict:
            values[parent] = (values.get(parent) or {}) | {entry: any_value(text)}
        elif key not in types:
            _refuse(key, types, choices)
        elif text is None:
            values.pop(key, None)
        else:
            values[key] = from_text(key, text, types[key])
    groups = {group: kind(**_under(group, values)) for group, kind in kinds.items()}
    return JobConfig(**{key: value for key, value in values.items() if "." not in key}, **groups)


def key_types(kinds: dict[str, type]) -> dict[str, KeyType]:
    """The type of every key, by its dotted name, when each group has the given class."""
    hints = {name: hint for name, hint in get_type_hints(JobConfig).items() if name not in GROUPS}
    for group, kind in kinds.items():
        hints |= {f"{group}.{name}": hint for name, hint in get_type_hints(kind).items()}
    return {key: KeyType.of(hint) for key, hint in hints.items()}


def choices_of(group: str) -> list[str]:
    names = (file.name for file in (files("conf") / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _compose_groups(picked: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that conf/ sets, by dotted name, and the choice of each group."""
    for group, choice in picked.items():
        if choice not in choices_of(group):
            hint = " For any other checkpoint, use model.name." if group == "model" else ""
            raise UsageError(f"{group} must be one of {', '.join(choices_of(group))}, not {redact(choice)!r}.{hint}")
    from hydra import compose, initialize_config_module
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    callers = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("conf", version_base="1.3"):
            composed = compose("config", [f"{group}={choice}" for group, choice in picked.items()], True)
    finally:
        GlobalHydra.instance().hydra = callers
    values: dict[str, Any] = {}
    for name in map(str, composed):
        if name in GROUPS:
            keys: Any = OmegaConf.to_container(composed[name])
            values |= {f"{name}.{key}": value for key, value in keys.items()}
        elif name != "hydra":
            values[name] = composed[name]
    return values, dict(composed.hydra.runtime.choices)


def _under(group: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{group}.")}


def _refuse(key: str, known: Iterable[str], choices: dict[str, str]) -> Any:
    group, _, name = key.partition(".")
    owners = [choice for choice, kind in CHOICES.get(group, {}).items() if name in {f.name for f in fields(kind)}]
    if owners:
        raise UsageError(f"{key} is a key of {group}={' or '.join(owners)}, but this job has {group}={choices[group]}.")
    known = [*known, *GROUPS]
    close = [other for other in known if other.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    advice = f"Did you mean {' or '.join(close)}?" if close else "See --help for the keys."
    raise UsageError(f"{redact(key)} is not a key. {advice}")
