"""From `dataset.path` to its files, in a stable order, and their format."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from pipeline.data.store.location import Location
from pipeline.errors import UsageError

_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$")
_FORMATS = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("txt", "text"), "text"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    "csv": "csv",
}
_FAMILIES = {"tsv": "csv", "arrow": "parquet"}  # formats whose files can stand side by side
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_ALL_FILES = ["**", "*"]
_NO_INPUT = (".", "_", "~$")  # hidden files, markers such as `_SUCCESS`, and Excel's lock files


class InputFile(NamedTuple):
    location: Location
    format: str | None  # None if its name does not tell
    partitions: dict[str, str | None]  # from folders such as `dt=2026-12-25` below the path that was given


def list_files(address: str, format: str | None) -> list[InputFile]:
    root, pattern = _root_and_pattern(address)
    forced = _FORMATS[format] if format else None
    if not pattern:
        return [InputFile(root, forced or _format_of(root.name), {})]
    if pattern is _ALL_FILES and not forced and _is_run_folder(root.entries()):
        raise UsageError(f"dataset.path names {root}, which is another job's run folder. Read it with dataset=run.")
    found = sorted(set(_matches(root, pattern, ())))
    known = [parts for parts in found if _format_of(parts[-1])]
    if forced:
        found = [parts for parts in known if _format_of(parts[-1]) == forced] or found
    elif pattern[-1] == "*":
        found = known
    files = [InputFile(root / "/".join(p), forced or _format_of(p[-1]), _partitions(p[:-1])) for p in found]
    if not files:
        raise UsageError(
            f"dataset.path names {Location.of(address)}, where no JSON, CSV, TSV, Parquet, Arrow or text file is found."
        )
    kinds = {_FAMILIES.get(file.format or "", file.format): file.location.name for file in files}
    if len(kinds) > 1:
        raise UsageError(
            f"dataset.path names files of several formats, such as {' and '.join(kinds.values())}. Choose one with "
            "dataset.format or a glob such as 'DIR/**/*.parquet'; for a save_to_disk folder, use dataset=hub."
        )
    return files


def names_a_run(address: str) -> bool:
    root = Location.of(address)
    return root.is_folder() and _is_run_folder(root.entries())


def is_among_files(file: Location, address: str) -> bool:
    """Whether this file exists, under any name, among those that `dataset.path=address` reaches."""
    if file.local != Location.of(address).local or not file.exists():
        return False
    root, pattern = _root_and_pattern(address)
    found = (root / "/".join(parts) for parts in _matches(root, pattern, ())) if pattern else [root]
    if file.local:
        return any(os.path.exists(other.path) and os.path.samefile(file.path, other.path) for other in found)
    return any(bare_url(other) == bare_url(file) for other in found)


def bare_url(location: Location) -> str:
    """Without the login and the options, in which two URLs of one file may differ."""
    return str(location).partition("?")[0].replace("***@", "")


def _root_and_pattern(address: str) -> tuple[Location, list[str]]:
    """One file has no pattern. A name that exists is taken as it is, even if it looks like a glob."""
    root = Location.of(address)
    if root.is_folder():
        return root, _ALL_FILES
    glob = _as_glob(root)
    return glob if glob and not root.exists() else (root, [])


def _is_run_folder(entries: Container[str]) -> bool:
    return "manifest.json" in entries and ("stats" in entries or ".spool" in entries)


def _format_of(name: str) -> str | None:
    _, dot, extension = _COMPRESSED.sub("", name.lower()).rpartition(".")
    return _FORMATS.get(extension) if dot else None


def _as_glob(location: Location) -> tuple[Location, list[str]] | None:
    """The folder above the first wildcard, and the pattern below it."""
    whole = location.path or location.base.partition("?")[0]
    parts = whole.split("/")
    start = 0 if location.path else 3  # after a URL's host
    first = next((index for index in range(start, len(parts)) if _WILDCARD.search(parts[index])), None)
    if first is None:
        return None
    above, pattern = "/".join(parts[:first]), parts[first:]
    root = Location(location.base, above or "/") if location.path else Location(above + location.base[len(whole) :], "")
    return root, [*pattern, "*"] if pattern[-1] == "**" else pattern


def _matches(folder: Location, pattern: list[str], above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The files that match the pattern, each as the parts of its path. `above` is the path to `folder`."""
    entries = folder.entries()
    if above and _is_run_folder(entries):
        return
    first, *rest = pattern
    if first == "**":
        yield from _matches(folder, rest, above)
    for name, is_folder in entries.items():
        if name != first and (name.startswith(_NO_INPUT) or not fnmatchcase(name, first)):
            continue
        if not is_folder:
            if not rest:
                yield (*above, name)
        elif first == "**":
            yield from _matches(folder / name, pattern, (*above, name))
        elif rest or first != "*":  # a folder that the last part names, as Spark's `x.parquet/`, counts with all in it
            yield from _matches(folder / name, rest or _ALL_FILES, (*above, name))


def _partitions(folders: tuple[str, ...]) -> dict[str, str | None]:
    pairs = (map(unquote, name.split("=", 1)) for name in folders if "=" in name[1:])
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
