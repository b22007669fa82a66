"""From a configuration to a checked job. All that can be refused is refused here, before the folder is touched."""

from __future__ import annotations

import json
import logging
import os
import platform
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from pipeline.cluster.attempt import Job
from pipeline.cluster.executor_config import RayConfig
from pipeline.data.chat import Renderer
from pipeline.data.exports.write import check_sample
from pipeline.data.sample import Sample
from pipeline.data.seeds import draw_seed
from pipeline.data.sources.source import open_source
from pipeline.data.store.credentials import redact
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import StorageError
from pipeline.data.store.manifest import FROM_PROTOCOL, Manifest, decisive_differences
from pipeline.data.store.output_config import default_shard_rows
from pipeline.data.store.reader import Run, open_run
from pipeline.data.store.spool import Spool
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import CONSTRAINTS, SamplingParamsError
from pipeline.engine.speculation.drafter_config import SuffixConfig
from pipeline.engine.speculation.drafter_factory import check_drafter
from pipeline.errors import UsageError
from pipeline.generation.task import JobSpec
from pipeline.job.job_config import JobConfig
from pipeline.job.job_file import PATH_KEYS
from pipeline.job.reuse import EarlierRuns
from pipeline.job.scan import Scan, scan
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from reprise_kernels.devices import resolve_device
from reprise_kernels.interface import DeviceError

log = logging.getLogger(__name__)

_VERSIONED = ("reprise-gen", "torch", "numba", "triton", "pyarrow", "transformers", "tokenizers", "llguidance", "ray")
_ADDRESS_KEYS = (*PATH_KEYS, "job", "tracking.uri", "executor.address")


class Model(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    renderer: Renderer


@contextmanager
def prepare(
    config: JobConfig, folder: RunFolder, watch: Callable[[Sample, Model], None] | None = None
) -> Iterator[Job]:
    """The job, with its input spooled for the length of the block. The quickest checks come first."""
    stored = _stored_manifest(folder)
    finished = stored is not None and folder.read_summary() is not None  # the runs that it drew on may be gone
    warming = config.drafter.warm_from if isinstance(config.drafter, SuffixConfig) else []
    warm_from = _open_runs("drafter.warm_from", [] if finished else warming)
    reuse = _open_runs("output.reuse", [] if finished else config.output.reuse)
    source = open_source(config.dataset)
    sampling, seed = config.sampling.given(), config.seed
    if seed is None:
        seed = stored.seed if stored and stored.seed_drawn else draw_seed()
    weights = not config.dry_run or bool(stored or reuse)  # a dry run needs them only to compare with another run's
    load = cache(lambda: _load(config, weights=weights))
    fingerprint = cache(lambda: load().checkpoint.fingerprint() if weights else {})
    with Spool(source.input_type) as spool:
        with ExitStack() as held:
            earlier = None
            if reuse:
                earlier = held.enter_context(closing(EarlierRuns(load().renderer, seed, sampling)))
                for run in reuse:
                    earlier.add(run, fingerprint())

            def visit(sample: Sample) -> Sample:
                check_sample(config.output.export, sample)
                sample = earlier.attach(sample) if earlier else sample
                if watch:
                    watch(sample, load())
                return sample

            found = scan(source, sampling, spool, visit)
        if earlier:
            log.info("Earlier runs have %s of the %s completions.", f"{earlier.found:,}", f"{found.completions:,}")
        checkpoint, tokenizer, _ = load()
        _check_against_model(config, load(), found)
        name = checkpoint.name if checkpoint.revision else os.path.abspath(checkpoint.folder)
        model = replace(config.model, name=name, revision=checkpoint.revision)
        manifest = Manifest(
            id=secrets.token_hex(16),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            job=_public(config.flat() | {"output.dir": folder.root.address}),
            identity=_identity(config, fingerprint(), found, spool.rows, seed),
            seed=seed,
            seed_drawn=config.seed is None,
            rows=spool.rows,
            completions=found.completions,
            shard_rows=config.output.shard_rows or default_shard_rows(spool.rows, found.completions),
            model=asdict(model),
            sampling=sampling,
            reading=asdict(source.reading),
            versions=_versions(),
        )
        if stored:
            _refuse_another_job(folder, stored, manifest)
        plan = JobSpec(folder, seed, sampling, model, config.engine, _absolute(config.drafter))
        yield Job(plan, stored or manifest, spool, fingerprint(), tokenizer, warm_from)


def _load(config: JobConfig, *, weights: bool) -> Model:
    checkpoint = resolve(config.model, weights=weights)
    tokenizer = load_tokenizer(checkpoint.folder)
    return Model(checkpoint, tokenizer, Renderer(tokenizer, config.model.template_args))


def _stored_manifest(folder: RunFolder) -> Manifest | None:
    try:
        if folder.root.exists() and not folder.root.is_folder():
            raise UsageError(f"output.dir names {folder}, which is a file. Name a folder.")
        stored = folder.read_manifest()
        if stored is None and folder.holds_results() and folder.read_manifest() is None:
            raise UsageError(
                f"{folder} has no manifest.json, but holds data/, stats/, attempts/ or summary.json, which a run "
                "would overwrite. Choose another output.dir."
            )
    except StorageError as error:
        raise UsageError(f"output.dir cannot be used. {error}") from None
    return stored


def _open_runs(key: str, addresses: list[str]) -> list[Run]:
    try:
        return list(map(open_run, addresses))
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def _absolute(drafter: Any) -> Any:
    """Workers may have another working folder."""
    name = os.path.expanduser(getattr(drafter, "name", ""))
    return replace(drafter, name=os.path.abspath(name)) if os.path.isdir(name) else drafter


def _check_against_model(config: JobConfig, model: Model, found: Scan) -> None:
    checkpoint, tokenizer, renderer = model
    own = {config.model.name.casefold(), os.path.basename(config.model.name.rstrip("/")).casefold()}
    if others := [name for name in found.models if name.casefold() not in own]:
        log.warning("The requests name %s, but the job's model answers them: %s.", ", ".join(others), config.model.name)
    if found.chats:
        renderer.check_template()
    try:
        ParamsCompiler(checkpoint, tokenizer).check(config.sampling.settings())
        if config.engine.device == "cuda" and not (isinstance(config.executor, RayConfig) and config.executor.address):
            resolve_device("cuda")
    except (SamplingParamsError, DeviceError) as error:
        raise UsageError(str(error)) from None
    check_drafter(checkpoint, config.drafter)


def _identity(config: JobConfig, model: dict[str, Any], found: Scan, rows: int, seed: int) -> dict[str, Any]:
    """Settings count by their effect: to spell out a default does not make another job."""
    given = config.sampling.given()
    settings = config.sampling.settings().as_json()
    settings |= dict.fromkeys(found.protocol_keys - given.keys(), FROM_PROTOCOL)
    identity = {
        "seed": seed,
        "input.rows": rows,
        "input.sha256": found.sha256,
        **{f"model.{key}": value for key, value in model.items()},
        "model.template_args": config.model.template_args,
        **{f"sampling.{key}": value for key, value in settings.items()},
    }
    if found.constrained or any(key in given for key in CONSTRAINTS):
        from pipeline.engine.sampling.grammar import library_version

        identity["grammar_library"] = library_version()
    return dict(json.loads(json.dumps(identity)))


def _refuse_another_job(folder: RunFolder, stored: Manifest, new: Manifest) -> None:
    changed = decisive_differences(stored, new)
    if not changed:
        return
    if "seed" in changed and new.seed_drawn:
        changed["seed"] = stored.seed, None
    lines = [
        f"\n  {key}: was {json.dumps(old):.70}, is now {json.dumps(now):.70}" for key, (old, now) in changed.items()
    ]
    raise UsageError(
        f"{folder} holds another job, and is left as it is. Undo the change, or choose another output.dir."
        + "".join(lines)
    )


def _public(keys: dict[str, Any]) -> dict[str, Any]:
    def clean(value: Any) -> Any:
        return list(map(clean, value)) if isinstance(value, list) else value and redact(value)

    return dict(json.loads(json.dumps({key: clean(v) if key in _ADDRESS_KEYS else v for key, v in keys.items()})))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _VERSIONED:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
