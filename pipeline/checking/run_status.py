"""What `status` says of a run folder."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.data.store.claim import running_driver
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import StorageError
from pipeline.data.store.parallel import bounded_map
from pipeline.data.store.reader import Run, open_run
from pipeline.data.store.saved import SavedCompletions
from pipeline.errors import UsageError
from pipeline.tracking.report.finish_counts import FinishCounts

_STATES = {
    "starting": "Starting: no worker is ready yet.",
    "running": "Running.",
    "stopped": "Stopped. Run its job again to resume it.",
    "damaged": "Damaged: it had finished, but parts are lost or unreadable. Run its job again, which makes them anew.",
    "finished": "Finished.",
}


@dataclass(frozen=True)
class RunStatus:
    """The fields are the keys of `status --json`."""

    state: str  # one of `_STATES`
    driver: str | None  # its process and host
    total: int = 0  # completions
    committed: int = 0  # of those, in parts
    saved: int = 0  # finished, and waiting for their part
    shards: int = 0
    committed_shards: int = 0
    # The rest is of the committed completions.
    empty: int = 0
    cut_short: int = 0
    unparsed: int | None = None  # with a malformed tool call; None if the run does not parse
    errors: dict[str, int] = field(default_factory=dict)  # by code
    examples: dict[str, dict[str, str]] = field(default_factory=dict)  # by code: messages by id

    def lines(self) -> Iterator[str]:
        yield _STATES[self.state]
        yield f"Driver: {self.driver or 'none'}"
        if not self.total:
            return
        done = self.committed + self.saved
        saved = f", {self.saved:,} of them saved for parts to come" if self.saved else ""
        yield f"Completions: {done:,} of {self.total:,} ({100 * done // self.total}%){saved}"
        yield f"Shards: {self.committed_shards:,} of {self.shards:,}"
        yield f"Of the {self.committed:,} completions in parts:"
        yield f"  Empty: {self.empty:,}"
        yield f"  Cut short by max_tokens or the context: {self.cut_short:,}"
        if self.unparsed is not None:
            yield f"  Unparsed, for a malformed tool call: {self.unparsed:,}"
        yield f"  Errors: {sum(self.errors.values()):,}"
        for code, count in self.errors.items():
            name, message = next(iter(self.examples[code].items()))
            yield f"    {code}: {count:,}, such as id {name!r:.80}: {message:.200}"


def read_status(address: str) -> RunStatus:
    folder = RunFolder.at(address)
    try:
        driver = running_driver(folder) if folder.root.is_folder() else None
        if driver and folder.read_manifest() is None:
            return RunStatus("starting", driver)
    except StorageError as error:
        raise UsageError(str(error)) from None
    run = open_run(address)
    all_shards = range(run.manifest.shards)
    # First, so that a shard which is committed meanwhile is not missed.
    saved = SavedCompletions(folder, run.manifest.id).counts(all_shards)
    committed, finishes = _count_parts(run)
    if run.summary is not None and len(committed) == len(all_shards):
        state = "finished"
    elif driver:
        state = "running"
    else:
        state = "stopped" if run.summary is None else "damaged"
    return RunStatus(
        state=state,
        driver=driver,
        total=run.manifest.completions,
        committed=sum(committed.values()),
        saved=sum(count for shard, count in saved.items() if shard not in committed),
        shards=len(all_shards),
        committed_shards=len(committed),
        empty=finishes.empty,
        cut_short=finishes.reasons["length"],
        unparsed=finishes.unparsed if run.manifest.parses else None,
        errors=dict(finishes.errors.most_common()),
        examples=dict(finishes.examples),
    )


def _count_parts(run: Run) -> tuple[dict[int, int], FinishCounts]:
    """The completions of each committed shard, and how they ended. Checksums are read only if a part cannot be."""
    folder = run.folder
    shards = [shard for shard in folder.part_numbers() if shard < run.manifest.shards]
    committed = list(filter(None, bounded_map(folder.read_stats, shards)))
    try:
        finishes = FinishCounts(run, [stats.shard for stats in committed])
    except UsageError:
        committed = list(filter(folder.part_is_intact, committed))
        finishes = FinishCounts(run, [stats.shard for stats in committed])
    return {stats.shard: stats.completions for stats in committed}, finishes
