"""Hydra's composition, over conf/ and the user's own folders."""

from __future__ import annotations

import datetime
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.job_config import CONF, PRIMARY_CONFIG

log = logging.getLogger(__name__)


class Composer:
    """Unlike `hydra.initialize`, it leaves GlobalHydra alone: the caller may be a Hydra application itself."""

    def __init__(self, config_name: str = PRIMARY_CONFIG, config_dir: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(None)
        search_path.prepend("main", str(CONF))  # ahead of Hydra's own files, so that conf/hydra/ replaces them
        if config_dir is not None:
            if not os.path.isdir(config_dir):
                raise UsageError(f"--config-dir names {config_dir}, which is not a folder.")
            for name in (file.relative_to(CONF) for file in CONF.rglob("*.yaml")):
                if (own := Path(config_dir, name)).exists() and not own.samefile(CONF / name):
                    log.warning("%s is not used, as Reprise has a file of that name. Rename it.", own)
            folder = f"file://{os.path.abspath(config_dir)}"
            search_path.prepend("command-line", folder, anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)
        self.config_name = config_name
        self.today = datetime.date.today().isoformat()  # fixed here, as a sweep may run past midnight
        self._bases: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: list[str]) -> DictConfig:
        with hydra_errors():
            return self.loader.load_configuration(self.config_name, overrides, RunMode.RUN)

    def base(self, choices: list[str]) -> DictConfig:
        """The config before any value is overridden. The jobs of a sweep share it, so it is only to be read."""
        if tuple(choices) not in self._bases:
            self._bases[tuple(choices)] = self.compose(choices)
        return self._bases[tuple(choices)]

    def choices(self, group: str, overrides: Sequence[str] = ()) -> list[str]:
        """The names of a group's files. The overrides, or a user's primary config, may extend the search path."""
        primary = None if self.config_name == PRIMARY_CONFIG else self.config_name
        with hydra_errors():
            return self.loader.get_group_options(group, config_name=primary, overrides=list(overrides))


def has_hydra_folder(hydra: DictConfig, sweeping: bool) -> bool:
    """Whether the user has set hydra.run.dir, or for a sweep hydra.sweep.dir. In conf/hydra/ both are `.`."""
    folders = hydra.sweep if sweeping else hydra.run
    return OmegaConf.is_interpolation(folders, "dir") or folders.dir != "."


@contextmanager
def hydra_errors() -> Iterator[None]:
    """What Hydra raises for a bad override or config file is a UsageError."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f"A config file is not UTF-8 text, which Hydra needs: {error}.") from None
    except BrokenPipeError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        raise UsageError(redact(f"{error}\n{error.__cause__ or ''}".strip())) from None
