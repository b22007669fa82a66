"""The text of `--help`, made from the config classes and the comments on their fields."""

from __future__ import annotations

import inspect
import json
import re
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from pipeline.job.compose import GROUPS, choices_of
from pipeline.job.job_config import CHOICES, PLAIN_GROUPS, JobConfig

_INTRODUCTION = """\
Runs a job, or resumes the one in output.dir.

A text key takes its value as it is. A list or object key takes JSON, @file or [a,b]; a list key takes one item too.
With --multirun, commas sweep, and each job gets its own subfolder of output.dir.
Exit codes: 0 done; 2 bad configuration or input; 3 done, but some rows hold an error; 130, 143 stopped; 1 failed.
"""


def usage(command: str) -> str:
    lines = [f"usage: {command} [--multirun] [key=value ...]\n", _INTRODUCTION]
    lines += [_line(JobConfig, "", key) for key in fields(JobConfig) if key.name not in GROUPS]
    for group in (key.name for key in fields(JobConfig) if key.name in GROUPS):
        kinds = CHOICES.get(group) or {"": PLAIN_GROUPS[group]}
        names = list(CHOICES.get(group) or choices_of(group))
        lines.append(f"\n{group}={'|'.join(names)}" if len(names) > 1 else f"\n{group}")
        keys = {key.name: (kind, key) for kind in kinds.values() for key in fields(kind)}
        for name, (kind, key) in keys.items():
            owners = [choice for choice, other in kinds.items() if name in {each.name for each in fields(other)}]
            only = f" [{', '.join(owners)}]" if len(owners) < len(kinds) else ""
            lines.append(_line(kind, f"  {group}.", key) + only)
    return "\n".join(lines)


def _line(kind: type, prefix: str, key: Field[Any]) -> str:
    default = key.default if key.default_factory is MISSING else key.default_factory()
    shown = "" if default in (None, "") else f"={default if isinstance(default, str) else json.dumps(default)}"
    source = "".join(_source(base) for base in kind.__mro__ if is_dataclass(base))
    meaning = re.search(rf"^    {key.name}: .*?  # (.*)$", source, re.MULTILINE)
    return f"{prefix + key.name + shown:<34}  {meaning[1] if meaning else ''}"


def _source(kind: type) -> str:
    """The class's own lines. `inspect.getsource` would parse the whole module for each."""
    module = inspect.getsource(inspect.getmodule(kind))  # type: ignore[arg-type]
    body = re.search(rf"^class {kind.__name__}\b.*?(?=^\S|\Z)", module, re.MULTILINE | re.DOTALL)
    return body[0] if body else ""
