"""The step in front of Hydra: from one job's settings to its overrides.

A value is read by its key's type, and which keys a job has depends on its choices. So Hydra first composes the
choices alone. Each value then becomes a quoted override on top of them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.job_config import GROUPS, KINDS, PRIMARY_CONFIG, JobConfig, flattened
from pipeline.job.keys.composed import (
    check_config_files,
    job_config_of,
    schema_of,
    value_of,
    variables_of,
    written_keys,
)
from pipeline.job.keys.composer import Composer, has_hydra_folder
from pipeline.job.keys.job_file import FileEntry, read_job_file
from pipeline.job.keys.quoting import literal
from pipeline.job.keys.schema import KeyType, Schema, kinds_with_key
from pipeline.job.keys.setting import PythonKey, Setting, Word, last_text
from pipeline.job.keys.values import DEFAULT


def compose_keys(keys: Mapping[str, Any]) -> JobConfig:
    """The job that these Python values describe."""
    return compose_settings([PythonKey(key, value) for key, value in flattened(keys).items()])


def compose_settings(given: Sequence[Setting]) -> JobConfig:
    composer = Composer()
    return job_config_of(composer.compose(to_overrides(composer, given)))


def to_overrides(composer: Composer, given: Sequence[Setting], *, sweeping: bool = False) -> list[str]:
    """Of two settings for one key the later holds, and the job file's come first."""
    native = native_words(composer, given)
    job_file, date = last_text("job", given), last_text("date", given)
    entries = [] if job_file is None else read_job_file(job_file, date or composer.today)
    settings = [*entries, *(setting for setting in given if setting not in native)]
    choices = [*map(str, native), *_choices(composer, settings, native)]

    base = composer.base(choices)
    check_config_files(base)
    schema, variables = schema_of(base), variables_of(base)
    if "date" in variables or any(entry.uses_date for entry in entries):
        settings.append(PythonKey("date", composer.today if date is None else _checked_date(date)))
    elif date is not None:
        raise UsageError(
            "date stands for {date} in a job file's paths, and this job has none. Put {date} in the file's "
            "output.dir, or leave date out."
        )
    settings = [setting for setting in settings if not _is_of_replaced_choice(setting, settings, entries, schema)]

    values, edits = _read(settings, schema, variables)
    if not has_hydra_folder(base.hydra, sweeping):
        choices.append("hydra.output_subdir=null")  # or Hydra would save the config in the working folder
    values |= {f"{group}.kind": kind for group, kind in schema.kinds.items() if group not in base}
    for key, changes in edits.items():
        if key not in values:  # the entries go into the config files' own object
            values[key] = value_of(composer.compose([*choices, *_assignments(values, base)]), key, schema)
        values[key] = {name: item for name, item in ((values[key] or {}) | changes).items() if item is not DEFAULT}
    return [*choices, *_assignments(values, base)]


def native_words(composer: Composer, given: Sequence[Setting]) -> list[Word]:
    """The words that go to Hydra as they are: its own keys, and other groups than ours, such as `+experiment=NAME`."""
    words = [setting for setting in given if isinstance(setting, Word)]
    search_path = [str(word) for word in words if word.key == "hydra.searchpath"]

    def is_other_group(key: str) -> bool:
        group = key.partition("@")[0]
        if "." in group or group in JobConfig.__annotations__:
            return False
        return bool(composer.choices(group, search_path))

    return [word for word in words if word.key.startswith("hydra.") or is_other_group(word.key)]


def _choices(composer: Composer, settings: list[Setting], native: list[Word]) -> Iterator[str]:
    overrides = list(map(str, native))
    for group in GROUPS:
        choice = last_text(group, settings)
        if choice is None:
            continue
        folder, _, name = f"{group}/{choice}".rpartition("/")
        if name not in composer.choices(folder, overrides):
            known = ", ".join(composer.choices(group, overrides))
            hint = " For any other checkpoint, use model.name." if group == "model" else ""
            raise UsageError(f"{group} must be one of {known}, not {redact(choice)!r}.{hint}")
        # conf/config.yaml lists every group. Only a user's own primary config can lack one, and need the `+`.
        appended = composer.config_name != PRIMARY_CONFIG and Word(group, choice, "+") in settings
        yield f"{'+' if appended else ''}{group}={literal(choice)}"


def _checked_date(date: str) -> str:
    if not re.fullmatch(r"\w[\w:.+-]*", date):
        raise UsageError(f"date must be one such as 2026-12-25 or 2026-12-25T02:00, not {date!r}.")
    return date


def _is_of_replaced_choice(setting: Setting, settings: list[Setting], entries: list[FileEntry], schema: Schema) -> bool:
    """A job file's `executor.workers` is dropped, and not refused, if the command line says `executor=local`."""
    group, _, name = setting.key.partition(".")
    if not isinstance(setting, FileEntry) or group not in KINDS or setting.key in schema.types:
        return False
    in_file = last_text(group, entries)
    was_valid = (in_file or JobConfig().flat()[group]) in kinds_with_key(group, name)
    return was_valid and last_text(group, settings) != in_file


def _read(settings: list[Setting], schema: Schema, variables: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The value of each key, and for each object key the entries that were set one at a time after it."""
    values: dict[str, Any] = {}
    edits: dict[str, dict[str, Any]] = {}
    for setting in settings:
        key = setting.key
        parent, _, entry = key.rpartition(".")
        if key.startswith("tracking.tags."):  # a tag's name may have dots
            parent, entry = "tracking.tags", key.removeprefix("tracking.tags.")
        with setting.located():
            if key in schema.types:
                value = setting.read(schema.types[key])
                values[key] = schema.defaults[key] if value is DEFAULT else value
                edits.pop(key, None)
            elif parent in schema.types and schema.types[parent].type is dict:
                holds_texts = schema.types[parent].item is str and not isinstance(setting, PythonKey)
                edits.setdefault(parent, {})[entry] = setting.read(KeyType(str) if holds_texts else None)
            elif key.partition(".")[0] in variables:
                value = setting.read(None)
                values[key] = None if value is DEFAULT else value
            elif key not in GROUPS:
                raise schema.unknown_key(key)
    return values, edits


def _assignments(values: dict[str, Any], base: DictConfig) -> Iterator[str]:
    listed = written_keys(base)
    for key, value in values.items():
        is_object = isinstance(value, dict)
        prefix = "++" if is_object or key not in listed else ""  # for what no config file lists
        if is_object and listed.get(key):
            yield f"{key}=null"  # or Hydra would merge the object into the old one
        try:
            yield f"{prefix}{key}={literal(value)}"
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{key} must hold JSON values: {error}.") from None
