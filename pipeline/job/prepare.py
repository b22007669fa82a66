"""From a configuration to a checked job. All that can be refused is refused here, before the folder is touched.

Only `prepare` sees the whole configuration. It gives each part its own keys.
"""

from __future__ import annotations

import logging
import os
import platform
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata

from pipeline.cluster.attempt import Job
from pipeline.cluster.executor_config import ExecutorConfig, RayConfig
from pipeline.data.exports.write import check_sample
from pipeline.data.sample import Sample
from pipeline.data.seeds import draw_seed
from pipeline.data.sources.source import open_source
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from pipeline.data.store.manifest import Manifest
from pipeline.data.store.output_config import default_shard_rows
from pipeline.data.store.reader import Run, open_run
from pipeline.data.store.spool import Spool
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.engine.speculation.drafter_config import CheckpointDrafterConfig, DrafterConfig, DraftingConfig
from pipeline.engine.speculation.drafter_factory import check_drafter
from pipeline.errors import UsageError
from pipeline.generation.task import JobSpec
from pipeline.job.exporting import refuse_input_among_exports
from pipeline.job.grading import check_grader
from pipeline.job.identity import identity_of, refuse_another_job, stored_manifest
from pipeline.job.job_config import JobConfig
from pipeline.job.job_model import JobModel
from pipeline.job.literal_values import warn_of_literal_values
from pipeline.job.parsing import must_answer_with_calls, warn_of_unknown_format
from pipeline.job.reuse import reusing
from pipeline.job.scan import Scan, scan
from pipeline.rules import CURRENT_RULES, RULES_BY_VERSION
from reprise_kernels.devices import resolve_device
from reprise_kernels.interface import DeviceError

log = logging.getLogger(__name__)

_VERSIONED = ("reprise-gen", "torch", "numba", "triton", "pyarrow", "transformers", "tokenizers", "llguidance", "ray")


@contextmanager
def prepare(
    config: JobConfig, folder: RunFolder, on_sample: Callable[[Sample, JobModel], None] | None = None
) -> Iterator[Job]:
    """The job, with its input spooled for the length of the block. The quickest checks come first."""
    warn_of_literal_values(config)
    stored = stored_manifest(folder)
    finished = stored is not None and folder.read_summary() is not None  # the runs that it drew on may be gone
    warming = list(config.drafter.cache_sharing().warm_from)
    warm_from = _open_runs("drafter.warm_from", [] if finished else warming)
    reuse = _open_runs("output.reuse", [] if finished else config.output.reuse)
    rules = RULES_BY_VERSION[stored.rules] if stored else CURRENT_RULES
    source = open_source(config.dataset, rules)
    refuse_input_among_exports(folder, config.dataset.path)
    sampling, seed = config.sampling.given(), config.seed
    if seed is None:
        seed = stored.seed if stored and stored.seed_drawn else draw_seed()
    # A dry run needs the weights only to compare them with another run's.
    model = JobModel(config.model, rules, fetch_weights=not config.dry_run or bool(stored or reuse))

    with Spool(source.input_type) as spool:
        reuse_parser = model.parser if reuse and config.output.parse else None
        with reusing(reuse, model, seed, sampling, reuse_parser) as attach_reusable:

            def visit(sample: Sample) -> Sample:
                check_sample(config.output.export, sample)
                if on_sample:
                    on_sample(sample, model)
                return attach_reusable(sample)

            scanned = scan(source, sampling, spool, visit)
        check_grader(config.grader, spool.inputs())
        check_model(model, scanned, config.sampling.params())
        if config.output.parse:
            warn_of_unknown_format(model.parser, config, scanned)
        parse = config.output.parse or must_answer_with_calls(model, scanned, stored)
        if scanned.chats and not config.dataset.split_special_tokens:  # the scan ran before the tokenizer was fetched
            model.warn_of_special_tokens(spool.samples())
        _check_device(config.engine.device, config.executor, model.checkpoint.exact)
        check_drafter(model.checkpoint, config.drafter)

        manifest = Manifest(
            id=secrets.token_hex(16),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            job=replace(config, output=replace(config.output, dir=folder.root.address)).redacted(),
            identity=identity_of(
                seed, scanned, model.fingerprint, config.model.template_args, config.sampling, parse=parse
            ),
            seed=seed,
            seed_drawn=config.seed is None,
            rows=scanned.rows,
            completions=scanned.completions,
            shard_rows=config.output.shard_rows or default_shard_rows(scanned.rows, scanned.completions),
            model=asdict(model.pinned()),
            sampling=sampling,
            reading=asdict(source.reading),
            versions=_versions(),
            rules=rules.version,
            input_path=str(Location.of(config.dataset.path)) if config.dataset.path else "",
        )
        if stored:
            refuse_another_job(folder, stored, manifest)
        drafter = _drafter_for_workers(config.drafter, scanned)
        spec = JobSpec(folder, seed, sampling, model.pinned(), config.engine, drafter, rules=rules, parse=parse)
        yield Job(spec, stored or manifest, spool, model.fingerprint, model.tokenizer, warm_from)


def _open_runs(key: str, addresses: list[str]) -> list[Run]:
    try:
        return list(map(open_run, addresses))
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def check_model(model: JobModel, scanned: Scan, params: SamplingParams) -> None:
    """Every check of the rows and the keys against the model."""
    renderer = model.renderer  # making it checks model.template_args, which a job without chats may have too
    model.checkpoint.warn_of_old_rules()
    model.note_unused_scales()
    model.warn_of_other_models(scanned.models)
    if scanned.unused_sampling:
        log.warning(
            "A scoring job samples nothing, so %s will have no effect. Scores are those of the model's own "
            "distribution, at temperature 1.",
            ", ".join(f"sampling.{key}" for key in sorted(scanned.unused_sampling)),
        )
    if scanned.chats:
        renderer.check_template(scanned.template_args, scanned.message_fields)
        renderer.warn_of_dropped_roles(scanned.roles, scanned.template_args)
    try:
        model.params_compiler.check(params)
    except SamplingParamsError as error:
        raise UsageError(str(error)) from None


def _check_device(device: str, executor: ExecutorConfig, exact: bool) -> None:
    if isinstance(executor, RayConfig) and executor.use_cpu_nodes:
        if device != "auto":
            raise UsageError(f"executor.use_cpu_nodes mixes kinds of device, which engine.device={device} forbids.")
        if not exact:
            raise UsageError("executor.use_cpu_nodes needs the same bits from CPUs and GPUs. Set model.quantize=int8.")
    on_this_host = not (isinstance(executor, RayConfig) and executor.address)
    if device == "cuda" and on_this_host:
        try:
            resolve_device("cuda")
        except DeviceError as error:
            raise UsageError(str(error)) from None


def _drafter_for_workers(drafter: DrafterConfig, scanned: Scan) -> DrafterConfig:
    """They need not load or compile one that would never be called, and may have another working folder."""
    if isinstance(drafter, DraftingConfig) and not scanned.decodes:
        log.info("No row generates more than one token, so the drafter is not loaded.")
        return DrafterConfig()
    if isinstance(drafter, CheckpointDrafterConfig) and os.path.isdir(folder := os.path.expanduser(drafter.name)):
        return replace(drafter, name=os.path.abspath(folder))
    return drafter


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _VERSIONED:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
