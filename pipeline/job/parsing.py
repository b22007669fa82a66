"""Whether a job parses its outputs, and what it is told of a format that is not known."""

from __future__ import annotations

import logging

from pipeline.data.store.manifest import Manifest
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.job.job_config import JobConfig
from pipeline.job.job_model import JobModel
from pipeline.job.scan import Scan

log = logging.getLogger(__name__)


def must_answer_with_calls(model: JobModel, scanned: Scan, stored: Manifest | None) -> bool:
    """Whether requests with tools turn parsing on. A run that began without it goes on so."""
    if not scanned.requests_with_tools or (stored and not stored.parses):
        return False
    if not model.parser.reads_calls:
        log.warning("Some requests have tools, but this model's syntax of calls is not known. Its calls stay text.")
        return False
    log.info("Some requests have tools, so all outputs are parsed into reasoning, answer and tool_calls.")
    return True


def warn_of_unknown_format(parser: ResponseParser, config: JobConfig, scanned: Scan) -> None:
    if not (parser.reads_calls or parser.reads_reasoning):
        log.warning("output.parse knows no tags of reasoning or tool calls for this model. `answer` is all its text.")
    elif not parser.reads_calls and "tools" in {*scanned.template_args, *config.model.template_args}:
        log.warning("output.parse does not know this model's syntax of tool calls. They stay in `answer`.")
