"""From `dataset.path` to its files, in a stable order, and their format."""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    """A name that exists is taken as it is, even if it looks like a glob."""
    root = Location.of(address)
    forced = _FORMATS[format] if format else None
    if root.is_folder():
        pattern = _ALL_FILES
    elif (glob := _as_glob(root)) and not root.exists():
        root, pattern = glob
    else:
        return [InputFile(root, forced or _format_of(root.name), {})]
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
    if above and "manifest.json" in entries and ("stats" in entries or ".spool" in entries):
        return  # a run folder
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
