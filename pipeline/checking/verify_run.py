"""Verify a run: load its model, audit the folder, recompute the chosen completions, and give the verdict."""

from __future__ import annotations

import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata

from tqdm import tqdm

from pipeline.checking.audit import Audit
from pipeline.checking.judge import Judge
from pipeline.checking.recompute import Recomputation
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
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from pipeline.signals import raise_if_stopped
from reprise_kernels.devices import resolve_device

_CPU_SEQUENCES = 32  # each brings many tokens to a step, so more would only take KV cache
_LINE_S = 30.0


@dataclass(frozen=True)
class Options:
    model: str | None  # another place for the run's model
    sample: float  # the share of the completions to recompute
    seed: int  # of that choice
    tolerance: float  # under other numerics
    partial: bool  # pass a run that is not whole, if all that it has holds
    device: str | None  # unset: a CPU for a CPU's run, else a GPU if there is one
    kv_cache_gb: float | None


def verify(run: Run, options: Options, say: Callable[[str], None]) -> int:
    """Says each fault as it is found, and returns the exit code. Raises UsageError or JobError if it cannot check."""
    manifest, faults = run.manifest, 0

    def fault(line: str) -> None:
        nonlocal faults
        faults += 1
        say(line)

    retracer, renderer = _load(run, options)
    ours, theirs = (numerics_key(each.numerics, each.probe) for each in (retracer.engine, manifest))
    exact = ours == theirs
    if not exact:
        say(f"Other numerics: the run has {theirs}, and this machine {ours}. Near ties may fall the other way.")
    if (library := manifest.identity.get("grammar_library")) and library != library_version():
        say(f"Another grammar library: the run had {library}, and this is {library_version()}.")
    judge = Judge(fault, None if exact else options.tolerance, same_release=_is_this_release(run))
    stored = manifest.completions if run.summary is not None else sum(stats.completions for stats in run.stats())
    audit, choices, crashed = Audit(run, fault), _choices(stored, options.sample, options.seed), 0
    began = time.monotonic()
    with _Progress(judge, math.ceil(stored * options.sample)) as progress:
        work = Recomputation(manifest, retracer, renderer, judge, progress.show)
        for row in audit.rows():
            chosen = {key for key in row.keys if next(choices) and key in row.records}
            if row.records and all((record.error or "").startswith("crashed:") for record in row.records.values()):
                crashed += 1
                say(f"id {row.sample.id!r:.200}: not checked, as it is stored as `crashed`")
            elif chosen:
                work.add(row, chosen)
            progress.show()
        work.drain()
    say(
        f"Recomputed: {judge.completions:,} of {audit.counts['completions']:,} stored completions, "
        f"{judge.tokens:,} tokens in {time.monotonic() - began:,.1f} s"
    )
    if not exact:
        for line in judge.agreement():
            say(line)
    if faults:
        say(f"Failed: {faults:,} difference{'s' * (faults > 1)}.")
        return 1
    what = "the sample holds" if options.sample < 1 else "all holds"
    how = "bit for bit" if exact else f"within a tolerance of {options.tolerance:g}, which does not prove each token"
    if run.summary is not None and not crashed:
        say(f"Verified: {what}, {how}.")
        say(f"Digest: {audit.digest}")
        return 0
    gap = "the run is not finished" if run.summary is None else "rows that crashed have no completions"
    remedy = "" if options.partial else " Run its job again, or pass it as it is with --partial."
    say(f"Incomplete: {gap}. Of what it has, {what}, {how}.{remedy}")
    return 0 if options.partial else 2


def _load(run: Run, options: Options) -> tuple[TeacherForcer, Renderer]:
    device = options.device or resolve_device("cpu" if run.manifest.numerics.startswith("cpu") else "auto")
    config = EngineConfig(device, None, _CPU_SEQUENCES if device == "cpu" else None, kv_cache_gb=options.kv_cache_gb)
    model = ModelConfig(**run.manifest.model)
    checkpoint = _checkpoint(run, model, options.model)
    tokenizer = load_tokenizer(checkpoint.folder)
    engine = load_engine(checkpoint, tokenizer, config, DrafterConfig())
    print(f"Verifying with {engine.description}", file=sys.stderr)
    return TeacherForcer(engine, ParamsCompiler(checkpoint, tokenizer), tokenizer), Renderer(
        tokenizer, model.template_args
    )


def _checkpoint(run: Run, model: ModelConfig, moved: str | None) -> Checkpoint:
    try:
        if moved and moved != model.name:
            model = replace(model, name=moved, revision=None)
        checkpoint = resolve(model, "--model" if moved else "model.name")
    except UsageError as error:
        raise UsageError(f"{error} The run's model is needed: --model names another place for it.") from None
    identity = run.manifest.identity
    if changed := [
        key for key, value in checkpoint.fingerprint().items() if identity.get(f"model.{key}", value) != value
    ]:
        raise UsageError(
            f"{model.name} is not the run's model: it differs in {', '.join(changed)}. Name the run's own with --model."
        )
    return checkpoint


def _is_this_release(run: Run) -> bool:
    try:
        return run.manifest.versions.get("reprise-gen") == metadata.version("reprise-gen")
    except metadata.PackageNotFoundError:
        return "reprise-gen" not in run.manifest.versions


def _choices(total: int, share: float, seed: int) -> Iterator[bool]:
    """For each completion in turn, whether it is in the sample: the share of the total, rounded up, all as likely."""
    chance, wanted = random.Random(seed).random, math.ceil(total * share)
    for left in range(total, 0, -1):
        taken = chance() * left < wanted
        wanted -= taken
        yield taken
    while True:  # the total is the folder's word
        yield chance() < share


class _Progress:
    """On stderr: a bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, judge: Judge, total: int) -> None:
        self._judge, self._total, self._due = judge, total, time.monotonic() + _LINE_S
        self._bar = tqdm(total=total, unit=" completions", leave=False, disable=None)

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self) -> None:
        raise_if_stopped()
        if not self._bar.disable:
            self._bar.update(self._judge.completions - self._bar.n)
        elif time.monotonic() > self._due:
            self._due = time.monotonic() + _LINE_S
            print(f"{self._judge.completions:,} of {self._total:,} completions", file=sys.stderr)
