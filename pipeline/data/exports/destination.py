"""Where an export may go: never over the run, or over the input without which the run cannot resume."""

from __future__ import annotations

import os
from pathlib import Path

from pipeline.data.sources.listing import bare_url, is_among_files
from pipeline.data.store.location import Location
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError

_RUN_CONTENTS = (
    *("data", "stats", "attempts", "manifest.json", "summary.json", "grades", "grades.json"),
    *(".saved", ".spool", ".claims"),
)


def check_destination(run: Run, file: Location) -> None:
    if file.is_folder() or (file.local and os.path.exists(file.path) and not os.path.isfile(file.path)):
        raise UsageError(f"{file} is not a file. Name one, or - for stdout.")
    remedy = f"Name another file, such as one in {run.folder.root / 'exports'}."
    if _is_part_of_run(file, run.folder.root):
        raise UsageError(f"{file} is part of the run itself. {remedy}")
    if is_input_of(run, file):
        raise UsageError(f"{file} is the run's own input, or one of its files. {remedy}")


def is_input_of(run: Run, file: Location) -> bool:
    addresses = _input_addresses(run, file)
    if run.manifest.reading.get("rows") == "run":  # what else lies in the earlier run's folder is no input
        return any(_is_part_of_run(file, Location.of(address)) for address in addresses)
    return any(is_among_files(file, address) for address in addresses)


def _is_part_of_run(file: Location, folder: Location) -> bool:
    return any(f"{_resolved(file)}/".startswith(f"{_resolved(folder)}/{name}/") for name in _RUN_CONTENTS)


def _resolved(location: Location) -> str:
    return os.path.realpath(location.path) if location.local else bare_url(location)


def _input_addresses(run: Run, file: Location) -> list[str]:
    """Where the input may be, on the file's own store."""
    manifest = run.manifest
    given = manifest.job.get("dataset.path") or manifest.job.get("dataset.name")
    if not given:
        return []
    stored = Location.of(manifest.input_path or given)
    if not stored.local:  # the manifest has no credentials, so the file's are used
        on_this_store = Location(file.base, stored.path) if stored.path else file
        return [on_this_store.address] if bare_url(on_this_store) == bare_url(stored) else []
    if manifest.input_path and os.path.exists(manifest.job["output.dir"]):
        return [stored.path]
    # The job's working folder is unknown, or has moved with the run. It is likely this one, or one above the run.
    above = Path(run.folder.root.path).parents if run.folder.root.local and given.strip("./") else ()
    guesses = [os.path.realpath(folder / given) for folder in above]
    return [stored.path, given, *filter(Path(_resolved(file)).is_relative_to, guesses)]
