"""Python values as the rows of a JSON Lines file, so that they mean what they would to a job."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from pipeline.data.dataset_config import DatasetConfig
from pipeline.data.sample import Sample
from pipeline.data.sources.batch import in_batches
from pipeline.data.sources.columns import choose_columns
from pipeline.data.sources.json_rows import read_json
from pipeline.data.sources.source import Source
from pipeline.data.store.spool import Spool
from pipeline.errors import UsageError
from pipeline.job.scan import Scan, scan
from pipeline.rules import CURRENT_RULES

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_SOURCE_NAME = "The list of prompts"


def json_lines(prompts: Iterable[Prompt], *, numbers_are_texts: bool = False) -> list[str]:
    """A line for each prompt. A list of bare numbers is most likely one prompt's token ids, and so is refused."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise UsageError("generate takes a list of prompts. Put a single one in brackets.")
    lines = []
    for number, prompt in enumerate(prompts):
        if not numbers_are_texts and _is_number(prompt):
            raise UsageError(f"Prompt {number} is the number {prompt}. Put one prompt's token ids in brackets: [ids].")
        lines.append(_line(number, prompt))
    return lines


def _is_number(prompt: Any) -> bool:
    """An item of a tensor or of a numpy array too."""
    return isinstance(prompt.tolist() if hasattr(prompt, "tolist") else prompt, int)


def _line(number: int, prompt: Prompt) -> str:
    row = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    try:
        return json.dumps(row, default=_array_as_list) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"Prompt {number} must be a text, a list of token ids or of messages, or a row of JSON values: {error}"
        ) from None


def _array_as_list(value: Any) -> Any:
    """Token ids often come as a tensor or a numpy array."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a value of the type {type(value).__name__}.")
    return value.tolist()


def read_samples(
    lines: Sequence[str], dataset: DatasetConfig, sampling: Mapping[str, Any]
) -> tuple[list[Sample], Scan]:
    """What a job's workers would get of these lines, of which there is at least one."""
    rows = islice(read_json(io.StringIO("".join(lines)), "the prompts"), dataset.limit)
    placed = (row._replace(place=f"prompt {number}") for number, row in enumerate(rows))
    batches = in_batches(placed, pa.string())
    first = next(batches)
    reading = choose_columns(dataset, "json", [row.values for row in first.rows], _SOURCE_NAME, CURRENT_RULES)
    source = Source(chain([first], batches), reading, pa.string())
    with Spool(source.input_type) as spool:
        scanned = scan(source, sampling, spool, lambda sample: sample)
        return list(spool.samples()), scanned
