"""The `run` command as a Hydra application: Hydra calls `Application.task` for each job, maybe in another process."""

from __future__ import annotations

import contextlib
import copy
import shlex
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.command import printable, terminal
from pipeline.job.job_config import PRIMARY_CONFIG, JobConfig, dated_folder
from pipeline.job.keys.composed import job_config_of
from pipeline.job.keys.composer import Composer, has_hydra_folder, hydra_errors
from pipeline.job.keys.overrides import native_words, to_overrides
from pipeline.job.keys.quoting import literal
from pipeline.job.keys.setting import Word, last_text
from pipeline.job.keys.sweep import SweepLoader

if TYPE_CHECKING:  # a bad key is reported before the slow imports
    from pipeline.data.store.folder import RunFolder

_MAX_NAME = 200  # of a sweep's subfolder


class Application:
    def __init__(self, composer: Composer, words: Sequence[Word]) -> None:
        self._composer, self._words = composer, words
        self._hydra = Hydra("reprise", composer.loader)
        self._sweeping = False
        self._new_folder = dated_folder()
        self._resume_words: list[set[str]] = []  # of each job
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
        """What to add to the command line, so that it resumes these jobs: what the clock decided this time."""
        return sorted(set.intersection(*self._resume_words), reverse=True) if self._resume_words else []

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

    def _job(self, config: DictConfig) -> tuple[JobConfig, RunFolder]:
        """The job and its folder. It also notes the words that would give the same again at a later time."""
        job = job_config_of(config)

        from pipeline.data.store.folder import RunFolder

        hydra: Any = HydraConfig.get()
        mode = "sweep" if self._sweeping else "run"
        resume: set[str] = set()
        self._resume_words.append(resume)
        if job.date and last_text("date", self._words) is None:
            resume.add(f"date={job.date}")
        if OmegaConf.is_interpolation(hydra[mode], "dir"):
            resume.add(f"hydra.{mode}.dir={literal(hydra[mode].dir)}")
        if job.output.dir is None and has_hydra_folder(hydra, self._sweeping):
            return job, RunFolder.at(hydra.runtime.output_dir)
        address = job.output.dir or self._new_folder
        if job.output.dir is None or (OmegaConf.is_interpolation(config.output, "dir") and "${now:" in str(config)):
            resume.add(f"output.dir={address}")
        folder = RunFolder.at(address)
        return job, RunFolder(folder.root / str(hydra.job.subfolder)[:_MAX_NAME]) if self._sweeping else folder

    def _run_job(self, config: DictConfig) -> int:
        job, folder = self._job(config)

        from pipeline.job.dry_run import dry_run
        from pipeline.job.launch import run_and_report

        if self._sweeping:
            hydra: Any = HydraConfig.get()
            print(f"Job {hydra.job.num}: {shlex.join(hydra.job.swept)}", flush=True)
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and stdout is for results
            report, errors = dry_run(job, folder) if job.dry_run else run_and_report(job, folder)
        print(printable(report), flush=True)
        return errors
