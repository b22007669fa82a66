"""The step behind Hydra: from the config that it composed to a JobConfig."""

from __future__ import annotations

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.errors import UsageError
from pipeline.job.job_config import COMMAND_LINE_ONLY, GROUPS, KINDS, JobConfig, flattened
from pipeline.job.keys.composer import hydra_errors
from pipeline.job.keys.schema import Schema
from pipeline.job.keys.values import check_value, parse_value

_KIND_IF_UNNAMED = {"dataset": "file", "drafter": "suffix", "executor": "ray", "tracking": "mlflow", "grader": "none"}


def job_config_of(config: DictConfig) -> JobConfig:
    schema = schema_of(config)
    values = {key: value_of(config, key, schema) for key in schema.types}
    return schema.job_config(values)


def schema_of(config: DictConfig) -> Schema:
    """A group's `kind` names its config class. A user's own file may leave it out."""
    kinds, default = {}, JobConfig().flat()
    written = _unresolved(config)
    for group in GROUPS:
        if not isinstance(written.get(group, {}), dict):
            raise UsageError(f"In a config file, {group} holds keys. Make a choice in its `defaults:` list.")
    for group, classes in KINDS.items():
        keys = written.get(group)
        if keys is None:
            kinds[group] = default[group]
        else:
            unnamed = "hub" if group == "dataset" and "name" in keys else _KIND_IF_UNNAMED[group]
            kinds[group] = str(keys.get("kind", unnamed))
        if kinds[group] not in classes:
            raise UsageError(f"{group}.kind must be one of {', '.join(classes)}, not {kinds[group]!r}.")
    return Schema(kinds)


def value_of(config: DictConfig, key: str, schema: Schema) -> Any:
    """A key's value, with its interpolations resolved and its type checked."""
    group, _, name = key.rpartition(".")
    keys = config.get(group, {}) if group else config
    if name not in list(keys):  # `in` alone would also deny a key whose value is the missing `???`
        return schema.defaults[key]
    with hydra_errors():
        value = keys[name]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    wanted = schema.types[key]
    if isinstance(value, str) and wanted.type not in (str, list):
        return parse_value(key, value, wanted)  # a number from ${oc.env:NAME}, or an object as JSON text or @file
    return check_value(key, value, wanted)


def variables_of(config: DictConfig) -> set[str]:
    """The top-level names that interpolations refer to, such as `root` for ${root} or ${oc.select:root,.}."""
    names = re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*(\w+)(?![\w.]*:)", str(OmegaConf.to_container(config)))
    return set(names) - {*GROUPS, "hydra"}


def check_config_files(config: DictConfig) -> None:
    """Refuse an unknown key, unless it is a variable of the user's that some interpolation uses."""
    written, schema, variables = _unresolved(config), schema_of(config), variables_of(config)
    for name, value in written.items():
        if "." in str(name):
            raise UsageError(f"In a config file, {name} must be nested under its group. Only job files take dots.")
        if name in COMMAND_LINE_ONLY and value is not None:
            raise UsageError(f"In a config file: {name} can be given only on the command line.")
        if name == "experiment":
            raise UsageError("An experiment's file must begin with the line `# @package _global_`, with no BOM.")
    known = {*schema.types, *variables, *(f"{group}.kind" for group in KINDS)}
    for key in written_keys(config):
        if key not in known:
            raise UsageError(f"In a config file: {schema.unknown_key(str(key))}")


def written_keys(config: DictConfig) -> dict[str, Any]:
    """The job's keys that the config has, by their dotted names, with interpolations as they are written."""
    return flattened(_unresolved(config))


def _unresolved(config: DictConfig) -> dict[str, Any]:
    written: Any = OmegaConf.to_container(config)
    return {name: value for name, value in written.items() if name != "hydra"}
