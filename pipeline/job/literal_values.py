"""A text key takes its value as it stands. Warn where the user more likely meant a file or an interpolation."""

from __future__ import annotations

import logging
import re
import shlex

from pipeline.job.job_config import PATH_KEYS, JobConfig

log = logging.getLogger(__name__)

_PROMPT_KEYS = ("dataset.system", "dataset.template", "sampling.regex")
_FILE_NAME = re.compile(r"@(\S+\.\w+|\S*/\S+)")
_INTERPOLATION = re.compile(r"\$\{\s*([\w.]+)(:?)[^{}]*\}")


def warn_of_literal_values(config: JobConfig) -> None:
    keys = config.redacted()
    for key, value in keys.items():
        if key in _PROMPT_KEYS and (file := _FILE_NAME.fullmatch(value or "")):
            log.warning(
                "%s is the text %r itself: only list and object keys read an @file. For the file's content, give %s.",
                key,
                value,
                _way_to_read(key, shlex.quote(file[1])),
            )
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        for found in (found for text in texts for found in _INTERPOLATION.finditer(text)):
            name, is_resolver = found.groups()
            if key in PATH_KEYS or name in keys or (is_resolver and name in ("oc.env", "now", "hydra")):
                log.warning(
                    "%s holds %r as plain text: words and job files do not interpolate. For that, put the key into a "
                    "Hydra config file, and name the file with --config-name or +experiment.",
                    key,
                    found[0],
                )
                break


def _way_to_read(key: str, file: str) -> str:
    if key == "dataset.template":
        return f"dataset.template_file={file}"
    return f'"{key}=$(cat {file})" in a shell, or put the text into a job file'
