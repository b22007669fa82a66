"""Where a run's files lie, and how each is read and written."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import IO, Any, TypeVar, get_origin, get_type_hints

from pipeline.data.store.location import Location
from pipeline.data.store.manifest import FORMAT, Manifest
from pipeline.data.store.stats import ShardStats
from pipeline.errors import UsageError
from pipeline.rules import CURRENT_RULES

T = TypeVar("T", Manifest, ShardStats)
_FIELD_TYPES = {
    kind: {key: (int, float) if of is float else (get_origin(of) or of,) for key, of in get_type_hints(kind).items()}
    for kind in (Manifest, ShardStats)
}


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @staticmethod
    def at(address: str | os.PathLike[str]) -> RunFolder:
        return RunFolder(Location.of(address))

    def __str__(self) -> str:
        return str(self.root)

    @property
    def spool(self) -> Location:
        """What the driver hands to workers. Every attempt writes it anew, so it is no part of the format."""
        return self.root / ".spool"

    @property
    def saved(self) -> Location:
        """The finished completions of shards that have no part yet."""
        return self.root / ".saved"

    @property
    def claims(self) -> Location:
        return self.root / ".claims"

    def part(self, shard: int) -> Location:
        return self.root / f"data/part-{shard:08d}.parquet"

    def part_numbers(self) -> list[int]:
        """The shards that have a part, intact or not."""
        names = (re.fullmatch(r"part-(\d{8,})\.parquet", name) for name in (self.root / "data").written_names())
        return sorted(int(name[1]) for name in names if name)

    def read_manifest(self) -> Manifest | None:
        """The manifest, or None if no run has begun here."""
        file = self.root / "manifest.json"
        try:
            encoded = file.read()
            if not encoded and not file.atomic_writes:  # its driver has not finished writing it
                return None
            stored = json.loads(encoded)
            if stored["format"] > FORMAT:
                raise UsageError(
                    f"{self} has run folder format {stored['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade reprise-gen."
                )
            if stored.get("rules", 1) > CURRENT_RULES.version:
                raise UsageError(
                    f"{self} was made under version {stored['rules']} of the rules, and this release knows up to "
                    f"{CURRENT_RULES.version}. Upgrade reprise-gen."
                )
            return _from_json(Manifest, stored)
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            raise UsageError(
                f"{file} is damaged, or is not a run's manifest. Restore it, or use another folder."
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        stored = {"format": FORMAT, "fingerprint": manifest.fingerprint, **asdict(manifest)}
        (self.root / "manifest.json").write(_encode(stored, indent=2))

    def read_summary(self) -> dict[str, Any] | None:
        """The summary, or None if the run is not finished."""
        try:
            summary = json.loads((self.root / "summary.json").read())
        except (FileNotFoundError, ValueError):
            return None
        return summary if isinstance(summary, dict) else None

    def commit(self, part: IO[bytes], stats: ShardStats) -> None:
        self.part(stats.shard).write(part)
        self._stats(stats.shard).write(_encode(vars(stats)))

    def read_stats(self, shard: int) -> ShardStats | None:
        """A shard's statistics, or None if they are missing or damaged."""
        try:
            stats = _from_json(ShardStats, json.loads(self._stats(shard).read()))
        except (FileNotFoundError, AttributeError, TypeError, ValueError):
            return None
        return stats if stats.shard == shard else None

    def part_is_intact(self, stats: ShardStats) -> bool:
        """Whether the shard's part has the bytes that were committed."""
        try:
            return self.part(stats.shard).sha256() == stats.sha256
        except FileNotFoundError:
            return False

    def next_attempt(self) -> int:
        return max(self._attempt_numbers(), default=-1) + 1

    def write_attempt(self, number: int, history: dict[str, Any]) -> None:
        (self.root / f"attempts/{number:04d}.json").write(_encode(history), sync=False)

    def read_attempts(self) -> Iterator[dict[str, Any]]:
        """The history of each start of the driver, in order. A damaged one is left out."""
        for number in self._attempt_numbers():
            try:
                yield json.loads((self.root / f"attempts/{number:04d}.json").read())
            except (FileNotFoundError, ValueError):
                continue

    def holds_results(self) -> bool:
        """Whether something here would be taken for, or be overwritten by, a run's own files."""
        taken = {"data", "stats", "attempts", "summary.json"}.intersection(self.root.names())
        return "summary.json" in taken or any((self.root / name).names() for name in taken)

    def reopen(self) -> None:
        """Mark the run as unfinished."""
        (self.root / "summary.json").delete()

    def sweep(self) -> None:
        """Remove the spool and all half-written files. No worker may be running."""
        self.spool.delete()
        for folder in (self.root, self.root / "data", self.root / "stats", self.root / "attempts"):
            folder.sweep()

    def finish(self, summary: dict[str, Any]) -> None:
        self.sweep()
        self.saved.delete()
        (self.root / "summary.json").write(_encode(summary, indent=2))

    def _stats(self, shard: int) -> Location:
        return self.root / f"stats/part-{shard:08d}.json"

    def _attempt_numbers(self) -> list[int]:
        names = (re.fullmatch(r"(\d{4,})\.json", name) for name in (self.root / "attempts").names())
        return sorted(int(name[1]) for name in names if name)


def _encode(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent).encode() + b"\n"


def _from_json(kind: type[T], stored: dict[str, Any]) -> T:
    """Raises TypeError or ValueError for a damaged record. Keys that a later release has added are passed over."""
    types = _FIELD_TYPES[kind]
    known = {key: value for key, value in stored.items() if key in types}
    if any(type(value) not in types[key] for key, value in known.items()):
        raise TypeError
    record = kind(**known)
    record.check()
    return record
