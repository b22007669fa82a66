"""From `key=value` words to a JobConfig. Hydra composes the groups under conf/; `values` reads the values."""

from __future__ import annotations

import datetime
import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.job_config import CHOICES, PLAIN_GROUPS, JobConfig
from pipeline.job.job_file import JobFile
from pipeline.job.values import DEFAULT, KeyType, any_value, checked, from_text

GROUPS = (*CHOICES, *PLAIN_GROUPS)
_CONF = Path(__file__).parents[2] / "conf"  # not by import: a user's own project may have a package of that name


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


class Setting(NamedTuple):
    """A key's value, from the command line, a job file or Python. It is read once the key's type is known."""

    key: str
    read: Callable[[KeyType | None], Any]  # no type: the key is an entry of an object key. May return DEFAULT
    place: str = ""  # in a job file


def compose_job(words: Sequence[str]) -> JobConfig:
    """The job that these words of a command line describe. Of two words for one key, the later holds."""
    return _compose([Setting(key, partial(_from_word, key, text)) for key, text in map(Override.parse, words)])


def compose_keys(keys: Mapping[str, Any]) -> JobConfig:
    """The job that these values describe."""
    return _compose([Setting(key, partial(_from_python, key, value)) for key, value in flattened(keys).items()])


def flattened(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys by their dotted names, also those that stand in a mapping under their group."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        nested = name in GROUPS and isinstance(value, Mapping)
        flat |= {f"{name}.{key}": item for key, item in value.items()} if nested else {name: value}
    return flat


def _from_word(key: str, text: str | None, wanted: KeyType | None) -> Any:
    if text is None:
        return DEFAULT
    return any_value(text) if wanted is None else from_text(key, text, wanted)


def _from_python(key: str, value: Any, wanted: KeyType | None) -> Any:
    def plain(item: Any) -> Any:
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    value = list(map(plain, value)) if isinstance(value, list | tuple) else plain(value)
    if value is None and wanted and not wanted.optional:
        return DEFAULT
    return value if wanted is None else checked(key, value, wanted)


def _compose(given: list[Setting]) -> JobConfig:
    filed = _filed_settings(given)
    settings = filed + given
    picked = {group: choice for group in GROUPS if (choice := _text_of(group, settings)) is not None}
    values, choices = _compose_groups(picked)
    kinds = PLAIN_GROUPS | {group: CHOICES[group][choices[group]] for group in CHOICES}
    types = key_types(kinds)
    for key in values:
        values[key] = checked(key, values[key], types.get(key) or _refuse(key, types, choices))
    replaced = _keys_left_behind(filed, choices) - types.keys()
    for key, read, place in settings:
        if key in GROUPS or (place and key in replaced):
            continue
        parent, _, entry = key.rpartition(".")
        with _placed(place):
            if parent in types and types[parent].kind is dict:
                entries = (values.get(parent) or {}) | {entry: read(None)}
                values[parent] = {name: value for name, value in entries.items() if value is not DEFAULT}
            else:
                values[key] = read(types.get(key) or _refuse(key, types, choices))
    values = {key: value for key, value in values.items() if value is not DEFAULT}
    groups = {group: kind(**_under(group, values)) for group, kind in kinds.items()}
    return JobConfig(**{key: value for key, value in values.items() if "." not in key}, **groups)


def _filed_settings(given: list[Setting]) -> list[Setting]:
    """Those of the job file, after one that fixes the date if the file uses it."""
    address, date = _text_of("job", given), _text_of("date", given)
    file = None if address is None else JobFile(address, GROUPS)
    if file is None or not file.dated:
        if date is not None:
            raise UsageError(
                "date stands for {date} in a job file's paths, and this job has none. Put {date} in the file's "
                "output.dir, or leave date out."
            )
    elif date is None:
        date = datetime.date.today().isoformat()
    elif not re.fullmatch(r"\w[\w:.+-]*", date):
        raise UsageError(f"date must be one such as 2026-12-25 or 2026-12-25T02:00, not {date!r}.")
    entries = file.entries if file else []
    settings = [Setting(entry.key, partial(entry.read, date), entry.place) for entry in entries]
    return [Setting("date", lambda _: date), *settings]


def _keys_left_behind(filed: list[Setting], choices: dict[str, str]) -> set[str]:
    """A job file's keys for a choice, such as executor.workers, go when the command line makes another choice."""
    default = JobConfig().flat()
    written = {group: _text_of(group, filed) or default[group] for group in CHOICES}
    kinds = {group: CHOICES[group].get(choice) for group, choice in written.items() if choice != choices[group]}
    return {f"{group}.{key.name}" for group, kind in kinds.items() if kind for key in fields(kind)}


def _text_of(key: str, settings: list[Setting]) -> str | None:
    for setting in reversed(settings):
        if setting.key == key:
            with _placed(setting.place):
                value = setting.read(KeyType(str, object, True))
            return None if value is DEFAULT else value
    return None


@contextmanager
def _placed(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In {place}: {error}" if place else str(error)) from None


def key_types(kinds: dict[str, type]) -> dict[str, KeyType]:
    """The type of every key, by its dotted name, when each group has the given class."""
    hints = {name: hint for name, hint in get_type_hints(JobConfig).items() if name not in GROUPS}
    for group, kind in kinds.items():
        hints |= {f"{group}.{name}": hint for name, hint in get_type_hints(kind).items()}
    return {key: KeyType.of(hint) for key, hint in hints.items()}


def choices_of(group: str) -> list[str]:
    names = (file.name for file in (_CONF / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _compose_groups(picked: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that conf/ sets, by dotted name, and the choice of each group."""
    for group, choice in picked.items():
        if choice not in choices_of(group):
            hint = " For any other checkpoint, use model.name." if group == "model" else ""
            raise UsageError(f"{group} must be one of {', '.join(choices_of(group))}, not {redact(choice)!r}.{hint}")
    from hydra import compose, initialize_config_dir
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    callers = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(_CONF), version_base="1.3"):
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
