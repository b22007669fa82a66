"""`dry_run=true`: every check of a job, and what it would generate. Nothing is written, and no weights are loaded."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from pipeline.command import printable
from pipeline.data.chat import Prompt
from pipeline.data.pairs import encode_pairs
from pipeline.data.sample import Sample
from pipeline.data.store.folder import RunFolder
from pipeline.engine.request import checked_pair, checked_prompt
from pipeline.engine.sampling.params import SamplingParamsError
from pipeline.errors import RowError
from pipeline.generation.conversation import children_of, sampling_params_of
from pipeline.job.job_config import JobConfig
from pipeline.job.job_model import JobModel
from pipeline.job.prepare import prepare
from pipeline.model.checkpoint import Checkpoint
from reprise_kernels.interface import EXACT

_PROMPTS_SHOWN = 3
_ERRORS_SHOWN = 10
_CHARS_SHOWN = 2000


def dry_run(config: JobConfig, folder: RunFolder) -> tuple[str, int]:
    """The report, and how many rows would hold an error."""
    stats = _PromptStats(config.sampling.given())
    with prepare(config, folder, stats.add) as job:
        manifest = job.manifest
    scores = manifest.reading.get("continuations") is not None  # an older folder lacks the key
    lines = [
        *stats.prompts,
        f"Rows: {manifest.rows:,}",
        f"Completions: {manifest.completions:,}",
        f"Prompt tokens: {stats.prompt_tokens:,} in the rows' first turns; the longest has {stats.longest:,}",
        f"Scored tokens: {stats.scored_tokens:,}" if scores else f"Output tokens: at most {stats.output_tokens:,}",
        f"Shards: {manifest.shards:,} of up to {manifest.shard_rows:,} rows",
    ]
    if (checkpoint := stats.checkpoint) and (checkpoint.exact or checkpoint.quantization):
        numerics = f"the numerics {EXACT}" if checkpoint.exact else "the device's own numerics"
        lines.append(f"Model: {checkpoint.describe_weights()}, under {numerics}")
    if stats.failed:
        lines += [f"Errors: {stats.failed:,} of the rows. The first:", *stats.errors]
    return "\n".join([*lines, "Dry run: nothing was generated or written."]), stats.failed


class _PromptStats:
    """Counts each row's first turn only: a later turn's prompt holds an answer that is not generated yet."""

    def __init__(self, sampling: Mapping[str, Any]) -> None:
        self._sampling = sampling
        self.checkpoint: Checkpoint | None = None
        self.prompts: list[str] = []
        self.errors: list[str] = []
        self.failed = self.prompt_tokens = self.longest = self.output_tokens = self.scored_tokens = 0

    def add(self, sample: Sample, model: JobModel) -> None:
        self.checkpoint = model.checkpoint
        try:
            if not (error := sample.error):
                self._count(sample, model)
        except SamplingParamsError as problem:
            error = f"bad_setting: {problem}"
        except RowError as problem:
            error = str(problem)
        if error:
            self.failed += 1
            if len(self.errors) < _ERRORS_SHOWN:
                self.errors.append(f"  id {sample.id!r}: {' '.join(error.split()):.200}")

    def _count(self, sample: Sample, model: JobModel) -> None:
        checkpoint, renderer = model.checkpoint, model.renderer
        params = sampling_params_of(sample, self._sampling)
        model.params_compiler.check(params)
        if sample.continuations is not None:
            self._count_pairs(sample, model)
            return
        prompt = renderer.first_prompt(sample)
        checked_prompt(prompt.tokens, checkpoint.max_context, checkpoint.architecture.vocabulary)
        room = checkpoint.max_context - len(prompt.tokens)
        self.output_tokens += children_of(sample, self._sampling) * sample.answers * min(params.max_tokens, room)
        self._count_prompt(sample, prompt)

    def _count_pairs(self, sample: Sample, model: JobModel) -> None:
        """Counts the continuations that can be scored, and then raises the error of the first that cannot."""
        checkpoint, sound, errors = model.checkpoint, [], []
        for pair in encode_pairs(model.renderer, sample):
            try:
                if isinstance(pair, RowError):
                    raise pair
                checked_pair(
                    pair.prompt.tokens, pair.tokens, checkpoint.max_context, checkpoint.architecture.vocabulary
                )
                sound.append(pair)
            except RowError as error:
                errors.append(error)
        self.scored_tokens += sum(len(pair.tokens) for pair in sound)
        if sound:
            self._count_prompt(sample, sound[0].prompt, sound[0].text)
        if errors:
            raise errors[0]

    def _count_prompt(self, sample: Sample, prompt: Prompt, continuation: str | None = None) -> None:
        text, tokens = prompt
        self.prompt_tokens += len(tokens)
        self.longest = max(self.longest, len(tokens))
        if len(self.prompts) < _PROMPTS_SHOWN:
            if len(text) > _CHARS_SHOWN:
                text = f"{text[: _CHARS_SHOWN // 2]} [...] {text[-_CHARS_SHOWN // 2 :]}"
            shown = textwrap.indent(printable(text), "  ")
            if continuation is not None:
                shown += f"\nIts first continuation: {continuation!r:.200}"
            self.prompts.append(f"Prompt of id {sample.id!r} ({len(tokens):,} tokens):\n{shown}")
