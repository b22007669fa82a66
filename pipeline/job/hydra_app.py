"""The `run` command as a Hydra application: Hydra calls `Application.task` for each job, maybe in another process."""

from __future__ import annotations

import contextlib
import copy
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.command import terminal
from pipeline.job.job_config import PRIMARY_CONFIG, JobConfig, dated_folder
from pipeline.job.keys.composed import job_config_of
from pipeline.job.keys.composer import Composer, has_hydra_folder, hydra_errors
from pipeline.job.keys.overrides import native_words, to_overrides
from pipeline.job.keys.quoting import literal
from pipeline.job.keys.setting import Word, last_text
from pipeline.job.keys.sweep import SweepLoader

_MAX_NAME = 200  # of a sweep's subfolder


class Application:
    def __init__(self, composer: Composer, words: Sequence[Word]) -> None:
        self._composer, self._words = composer, words
        self._hydra = Hydra("reprise", composer.loader)
        self._sweeping = False
        self._new_folder = dated_folder()
        self._pins: list[set[str]] = []  # for each job, words that fix what the clock decided
        self._failure: Exception | None = None

    def show_config(self, part: str, package: str | None, resolve: bool) -> None:
        with hydra_errors():
            self._hydra.show_cfg(self._composer.config_name, self._overrides(), part, package, resolve)

    def show_info(self, topic: str) -> None:
        with hydra_errors():
            self._hydra.show_info(topic, self._composer.config_name, self._overrides())

    def run(self, multirun: bool) -> int:
        """Runs the job or the sweep, and returns how many completions hold an error."""
        name = self._composer.config_name
        native = list(map(str, native_words(self._composer, self._words)))
        if not multirun and (native or name != PRIMARY_CONFIG):  # a config file may ask for a sweep
            multirun = self._hydra.get_mode(name, native) == RunMode.MULTIRUN
        self._sweeping = multirun
        with hydra_errors():
            returns = self._sweep() if multirun else [self._hydra.run(name, self.task, self._overrides())]
        outcomes = [job.return_value for job in returns]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return sum(outcomes)

    def resume_words(self) -> list[str]:
        """What to add to the command line, so that it resumes these jobs at any later time."""
        return sorted(set.intersection(*self._pins), reverse=True) if self._pins else []

    def task(self, config: DictConfig) -> int | Exception:
        """A failure is returned, and skips the later jobs. If raised, Hydra would print credentials and go on."""
        if self._failure is None:
            try:
                with terminal():
                    return self._run_job(config)
            except Exception as error:
                self._failure = error
        return self._failure

    def _overrides(self) -> list[str]:
        return to_overrides(self._composer, self._words)

    def _sweep(self) -> list[JobReturn]:
        with tempfile.TemporaryDirectory(prefix="reprise-") as scratch:
            loader = SweepLoader(self._composer, self._words, scratch, self._check)
            batches = Hydra("reprise", loader).multirun(self._composer.config_name, self.task, [])
        return [job for batch in batches or [] for job in batch]

    def _check(self, config: DictConfig) -> None:
        """Check a sweep's job before it is launched, with stand-ins for what only the launcher knows."""
        config = copy.deepcopy(config)
        config.hydra.job.id = config.hydra.job.num = 0
        config.hydra.runtime.output_dir = config.hydra.runtime.cwd
        current = HydraConfig.instance()
        before = current.cfg
        current.set_config(config)
        try:
            self._job(config)
        finally:
            current.cfg = before

    def _job(self, config: DictConfig) -> JobConfig:
        """The job, with its run folder named."""
        from pipeline.data.store.location import Location

        job = job_config_of(config)
        hydra: Any = HydraConfig.get()
        mode = "sweep" if self._sweeping else "run"
        pins = set()
        if job.date and last_text("date", self._words) is None:
            pins.add(f"date={job.date}")
        if OmegaConf.is_interpolation(hydra[mode], "dir"):
            pins.add(f"hydra.{mode}.dir={literal(hydra[mode].dir)}")
        if job.output.dir is None and has_hydra_folder(hydra, self._sweeping):
            folder = Location.of(hydra.runtime.output_dir)
        else:
            root = job.output.dir or self._new_folder
            if job.output.dir is None or (OmegaConf.is_interpolation(config.output, "dir") and "${now:" in str(config)):
                pins.add(f"output.dir={root}")
            folder = Location.of(root)
            if self._sweeping:
                folder /= str(hydra.job.subfolder)[:_MAX_NAME]
        self._pins.append(pins)
        return replace(job, output=replace(job.output, dir=folder.address))

    def _run_job(self, config: DictConfig) -> int:
        job = self._job(config)

        from pipeline.job.dry_run import dry_run
        from pipeline.job.launch import run_and_report

        if self._sweeping:
            numbered: Any = HydraConfig.get().job
            print(f"Job {numbered.num}: {shlex.join(numbered.swept)}", flush=True)
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and stdout is for results
            report, errors = dry_run(job) if job.dry_run else run_and_report(job)
        print(report, flush=True)
        return errors
