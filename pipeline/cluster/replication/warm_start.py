"""Earlier outputs for a drafter's cache. The driver gathers them, as only it may see the folders that hold them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.reader import Run
from pipeline.data.store.spool import write_table
from pipeline.errors import JobError, UsageError
from pipeline.model.tokenizer import Tokenizer

if TYPE_CHECKING:
    from drafters.protocol import OutputCache

log = logging.getLogger(__name__)

TOKENIZER_KEY = "model.tokenizer"  # in a manifest's identity
_MIN_OUTPUT_TOKENS = 16  # a shorter output counts as this many, since each takes a call to load
_FILE = "warm.arrow"


def gather_outputs(
    own: Run, finished: Iterable[int], earlier: Sequence[Run], tokenizer: Tokenizer, max_tokens: int
) -> None:
    """Spool up to `max_tokens` tokens: of the run's own finished shards, the latest first, then of earlier runs."""
    sources = [_outputs(own, sorted(finished, reverse=True), None)]
    for run in earlier:
        same_tokenizer = run.manifest.identity[TOKENIZER_KEY] == own.manifest.identity[TOKENIZER_KEY]
        sources.append(_outputs(run, None, None if same_tokenizer else tokenizer))
    outputs, room = [], max_tokens
    for tokens in chain(*sources):
        if room <= 0:
            break
        if tokens:
            outputs.append(pa.array([tokens[:room]], pa.list_(pa.int32())))
            room -= max(len(tokens), _MIN_OUTPUT_TOKENS)
    if outputs:
        # The cache evicts what it was given first, so the most wanted go last.
        write_table(own.folder.spool / _FILE, pa.table({"tokens": pa.concat_arrays(outputs[::-1])}))
        log.info("The drafter starts from %s earlier outputs.", f"{len(outputs):,}")


def load_outputs(cache: OutputCache, folder: RunFolder) -> None:
    """In a worker: add to its cache what the driver has gathered."""
    try:
        table = pa.ipc.open_stream((folder.spool / _FILE).read()).read_all()
    except FileNotFoundError:
        return
    except (JobError, OSError, pa.ArrowException) as error:
        log.warning("The drafter starts cold, which costs only speed: %s", error)
        return
    for output in table["tokens"]:
        cache.add(output.values.to_numpy())


def _outputs(run: Run, shards: Iterable[int] | None, tokenizer: Tokenizer | None) -> Iterator[list[int]]:
    """The stored tokens or, given a tokenizer, the stored text encoded by it."""
    try:
        for row in run.completions(["token_ids" if tokenizer is None else "text"], shards):
            if tokenizer is None:
                yield row["token_ids"]
            else:
                yield tokenizer.encode(row["text"], add_special_tokens=False, verbose=False)
    except UsageError as error:
        log.warning("The drafter is warmed from only a part of %s: %s", run.folder, error)
