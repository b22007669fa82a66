"""The keys in `--help`, described from the config classes and the comments on their fields."""

from __future__ import annotations

import inspect
import json
import re
from dataclasses import Field, fields, is_dataclass
from typing import Any

from pipeline.job.job_config import GROUPS, KINDS, PLAIN_GROUPS, JobConfig, presets
from pipeline.job.keys.schema import default_of, kinds_with_key


def describe_keys() -> str:
    lines = [_line(JobConfig, "", key) for key in fields(JobConfig) if key.name not in GROUPS]
    lines += ["\n" + describe_group(key.name) for key in fields(JobConfig) if key.name in GROUPS]
    return "\n".join(lines)


def describe_group(group: str) -> str:
    choices = list(KINDS.get(group) or presets(group))
    lines = [f"{group}={'|'.join(choices)}" if len(choices) > 1 else group]
    classes = list(KINDS[group].values()) if group in KINDS else [PLAIN_GROUPS[group]]
    keys = {key.name: (config_class, key) for config_class in classes for key in fields(config_class)}
    for name, (config_class, key) in keys.items():
        owners = kinds_with_key(group, name)
        only = f" [{', '.join(owners)}]" if 0 < len(owners) < len(classes) else ""
        lines.append(_line(config_class, f"  {group}.", key) + only)
    return "\n".join(lines)


def _line(config_class: type, prefix: str, key: Field[Any]) -> str:
    default = default_of(key)
    shown = "" if default in (None, "") else f"={default if isinstance(default, str) else json.dumps(default)}"
    source = "".join(_source(base) for base in config_class.__mro__ if is_dataclass(base))
    meaning = re.search(rf"^    {key.name}: .*?  # (.*)$", source, re.MULTILINE)
    return f"{prefix + key.name + shown:<34}  {meaning[1] if meaning else ''}"


def _source(config_class: type) -> str:
    """The class's own lines. `inspect.getsource` would parse the whole module for each."""
    module = inspect.getsource(inspect.getmodule(config_class))  # type: ignore[arg-type]
    body = re.search(rf"^class {config_class.__name__}\b.*?(?=^\S|\Z)", module, re.MULTILINE | re.DOTALL)
    return body[0] if body else ""
