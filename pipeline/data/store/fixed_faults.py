"""Warn when a stored run is touched by a fault that later rules have fixed. See `pipeline.rules`."""

from __future__ import annotations

import json
import logging
from contextlib import suppress

from pipeline.data.reading import Reading
from pipeline.data.sources.encoding import OTHER_ENCODINGS, detect_encoding, warn_of_misread_input
from pipeline.data.sources.streams import HEAD_BYTES
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError
from pipeline.rules import CURRENT_RULES, RULES_BY_VERSION

log = logging.getLogger(__name__)

_FIXED_ERRORS = ("constraint_failed", "no_token_allowed", "bad_setting: sampling.json_schema cannot be compiled")


def warn_of_fixed_faults(run: Run) -> None:
    manifest = run.manifest
    encoding_was_detected = manifest.reading.get("rows") == "cells" and not manifest.job.get("dataset.encoding")
    if encoding_was_detected and not RULES_BY_VERSION[manifest.rules].refuse_other_encodings:
        encoding = detect_encoding(_input_as_cp1252(run))
        if encoding in OTHER_ENCODINGS:
            warn_of_misread_input(f"The input of {run.folder}", encoding)
    if manifest.rules != CURRENT_RULES.version and _has_outdated_prompts(run):
        warn_of_outdated_prompts(f"The input of {run.folder}")
    if manifest.rules != CURRENT_RULES.version and _has_spoiled_outputs(run):
        log.warning(
            "%s has failed constraints or broken characters, and keeps the rules that it began under. "
            "Today's rules may give those outputs: run the job into a new output.dir, with output.reuse.",
            run.folder,
        )


def warn_of_outdated_prompts(name: str) -> None:
    log.warning(
        "%s has rows that are now read differently, such as chats with tools, but this run keeps the rules that it "
        "began under. For today's prompts, run the job into a new output.dir, with output.reuse naming this one.",
        name,
    )


def _has_outdated_prompts(run: Run) -> bool:
    reading = Reading(**run.manifest.reading)
    with suppress(UsageError):  # a damaged part is for the command itself to report
        for stored in run.completions(["child", "turn", "input"]):
            if stored["child"] == stored["turn"] == 0 and reading.is_outdated_for(stored["input"]):
                return True
    return False


def _has_spoiled_outputs(run: Run) -> bool:
    with suppress(UsageError):  # a damaged part is for the command itself to report
        for stored in run.completions(["text", "finish_reason", "error"]):
            cut_in_a_run_of_bytes = stored["finish_reason"] == "length" and stored["text"].endswith("\ufffd" * 4)
            if cut_in_a_run_of_bytes or (stored["error"] or "").startswith(_FIXED_ERRORS):
                return True
    return False


def _input_as_cp1252(run: Run) -> bytes:
    """The first rows of the stored input. If they were read as Windows-1252, these are the file's own bytes."""
    head = bytearray()
    with suppress(UsageError):  # a damaged part is for the command itself to report
        for stored in run.completions(["child", "turn", "input"]):
            if stored["child"] == stored["turn"] == 0:
                head += json.dumps(stored["input"], ensure_ascii=False, default=str).encode("cp1252", "ignore") + b"\n"
            if len(head) > HEAD_BYTES:
                break
    return bytes(head)
