"""Verify a run: load its model, audit the folder, recompute the chosen completions, and give the verdict."""

from __future__ import annotations

import math
import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata

from tqdm import tqdm

from pipeline.checking.audit import Audit
from pipeline.checking.console import print_line
from pipeline.checking.recompute import Recomputation
from pipeline.checking.record_checker import RecordChecker
from pipeline.checking.teacher_forcing import TeacherForcer
from pipeline.data.chat import Renderer
from pipeline.data.store.reader import Run
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.grammar import library_version
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.errors import UsageError
from pipeline.generation.conversation import numerics_key
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.lora.adapter import moved_to
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from pipeline.rules import CURRENT_RULES, RULES_BY_VERSION
from pipeline.signals import raise_if_stopped
from reprise_kernels.devices import resolve_device

_CPU_SEQUENCES = 32  # each brings many tokens to a step, so more would only take KV cache
_PROGRESS_LINE_S = 30.0


@dataclass(frozen=True)
class VerifyOptions:
    model: str | None  # another place for the run's model
    sample: float  # the share of the completions to recompute
    seed: int  # of that choice
    tolerance: float  # under other numerics
    partial: bool  # pass a run that is not whole, if all that it has holds
    device: str | None  # unset: a CPU for a CPU's run, else a GPU if there is one
    kv_cache_gb: float | None


def verify(run: Run, options: VerifyOptions) -> int:
    """Prints each difference, and returns the exit code. Raises UsageError or JobError if it cannot check."""
    manifest, differences = run.manifest, 0

    def report(line: str) -> None:
        nonlocal differences
        differences += 1
        print_line(line)

    forcer, renderer, parser = _load(run, options)
    ours = numerics_key(forcer.engine.numerics, forcer.engine.probe)
    theirs = numerics_key(manifest.numerics, manifest.probe)
    exact = ours == theirs
    if not exact:
        print_line(f"Other numerics: the run has {theirs}, and this machine {ours}. Near ties may fall the other way.")
    if (library := manifest.identity.get("grammar_library")) and library != library_version():
        print_line(f"Another grammar library: the run had {library}, and this is {library_version()}.")
    checker = RecordChecker(report, None if exact else options.tolerance, same_release=_is_this_release(run))
    stored = manifest.completions if run.summary is not None else sum(stats.completions for stats in run.stats())
    audit, in_sample = Audit(run, report), _sample(stored, options.sample, options.seed)
    crashed = 0
    began = time.monotonic()
    with closing(_Progress(checker, math.ceil(stored * options.sample))) as progress:
        recomputation = Recomputation(manifest, forcer, renderer, parser, checker, progress.show)
        for row in audit.rows():
            chosen = {key for key in row.keys if next(in_sample) and key in row.records}
            if row.records and all((record.error or "").startswith("crashed:") for record in row.records.values()):
                crashed += 1
                print_line(f"id {row.sample.id!r:.200}: not checked, as it is stored as `crashed`")
            elif chosen:
                recomputation.add(row, chosen)
            progress.show()
        recomputation.drain()
    print_line(
        f"Recomputed: {checker.completions:,} of {audit.counts['completions']:,} stored completions, "
        f"{checker.tokens:,} tokens in {time.monotonic() - began:,.1f} s"
    )
    if not exact:
        for line in checker.agreement():
            print_line(line)
    if differences:
        print_line(f"Failed: {differences:,} difference{'s' if differences > 1 else ''}.")
        return 1
    what = "the sample holds" if options.sample < 1 else "all holds"
    how = "bit for bit" if exact else f"within a tolerance of {options.tolerance:g}, which does not prove each token"
    if run.summary is not None and not crashed:
        print_line(f"Verified: {what}, {how}.")
        print_line(f"Digest: {audit.digest}")
        return 0
    gap = "the run is not finished" if run.summary is None else "rows that crashed have no completions"
    remedy = "" if options.partial else " Run its job again, or pass it as it is with --partial."
    print_line(f"Incomplete: {gap}. Of what it has, {what}, {how}.{remedy}")
    return 0 if options.partial else 2


def _load(run: Run, options: VerifyOptions) -> tuple[TeacherForcer, Renderer, ResponseParser | None]:
    device = options.device or resolve_device("cpu" if run.manifest.numerics.startswith("cpu") else "auto")
    sequences = _CPU_SEQUENCES if device == "cpu" else None
    config = EngineConfig(device, max_sequences=sequences, kv_cache_gb=options.kv_cache_gb)
    model = ModelConfig(**run.manifest.model)
    checkpoint = _checkpoint(run, model, options.model)
    tokenizer = load_tokenizer(checkpoint.folder)
    engine = load_engine(checkpoint, tokenizer, config, DrafterConfig())
    print(f"Verifying with {engine.description}", file=sys.stderr)
    forcer = TeacherForcer(engine, ParamsCompiler(checkpoint, tokenizer), tokenizer)
    rules = RULES_BY_VERSION[run.manifest.rules]
    parser = ResponseParser(tokenizer, model.template_args, rules) if run.manifest.parses else None
    return forcer, Renderer(tokenizer, model.template_args, rules, checkpoint.max_context), parser


def _checkpoint(run: Run, model: ModelConfig, moved: str | None) -> Checkpoint:
    try:
        if moved and moved != model.name:
            model = moved_to(model, moved, "--model")
        checkpoint = resolve(model, "--model" if moved else "model.name", rules=RULES_BY_VERSION[run.manifest.rules])
    except UsageError as error:
        raise UsageError(f"{error} The run's model is needed: --model names another place for it.") from None
    identity = run.manifest.identity
    changed = [key for key, value in checkpoint.fingerprint().items() if identity.get(f"model.{key}", value) != value]
    if checkpoint.adapter and "model.adapter" not in identity:
        changed.append("adapter")
    if changed:
        raise UsageError(
            f"{model.name} is not the run's model: it differs in {', '.join(changed)}. Name the run's own with --model."
        )
    checkpoint.warn_of_old_rules()
    return checkpoint


def _is_this_release(run: Run) -> bool:
    if run.manifest.rules != CURRENT_RULES.version:
        return False
    try:
        return run.manifest.versions.get("reprise-gen") == metadata.version("reprise-gen")
    except metadata.PackageNotFoundError:
        return "reprise-gen" not in run.manifest.versions


def _sample(total: int, share: float, seed: int) -> Iterator[bool]:
    """Whether each completion in turn is in the sample. Selection sampling takes exactly the share, rounded up."""
    uniform, wanted = random.Random(seed).random, math.ceil(total * share)
    for left in range(total, 0, -1):
        taken = uniform() * left < wanted
        wanted -= taken
        yield taken
    while True:  # a damaged folder may hold more than it says
        yield uniform() < share


class _Progress:
    """On stderr: a bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, checker: RecordChecker, total: int) -> None:
        self._checker, self._total, self._due = checker, total, time.monotonic() + _PROGRESS_LINE_S
        self._bar = tqdm(total=total, unit=" completions", leave=False, disable=None)

    def close(self) -> None:
        self._bar.close()

    def show(self) -> None:
        raise_if_stopped()
        if not self._bar.disable:
            self._bar.update(self._checker.completions - self._bar.n)
        elif time.monotonic() > self._due:
            self._due = time.monotonic() + _PROGRESS_LINE_S
            print(f"{self._checker.completions:,} of {self._total:,} completions", file=sys.stderr)
