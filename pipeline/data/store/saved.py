"""`.saved/`: the finished completions of shards that have no part yet.

A shard has a folder of pieces, which are only ever added, so several workers may save one shard at once. A piece is
named COUNT-CHECKSUM.arrow, where COUNT is how many of the shard's completions are saved with it and those before it.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Container, Iterator

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location, StorageError
from pipeline.data.store.parallel import bounded_map

log = logging.getLogger(__name__)

_PIECE_NAME = re.compile(r"(?P<count>\d{8,})-(?P<checksum>[0-9a-f]{32})\.arrow")


class SavedCompletions:
    """Those of the run with this id. `rm DIR/*` and `cp` pass over hidden names, so another run's may lie here too."""

    def __init__(self, folder: RunFolder, run_id: str) -> None:
        self._folder = folder
        self._suffix = f"-{_checksum(run_id.encode())[:16]}"  # of each shard's folder

    def add(self, shard: int, piece: bytes, count: int) -> None:
        try:
            (self._shard_folder(shard) / f"{count:08d}-{_checksum(piece)}.arrow").write(piece)
        except StorageError:
            # Another worker may have committed the shard, and removed its folder. Figures alone do not show that: a
            # shard whose part is damaged, or holds a crashed row, has them from an earlier attempt.
            stats = self._folder.read_stats(shard)
            if stats is None or stats.crashed or not self._folder.part_is_intact(stats):
                raise

    def pieces(self, shard: int) -> Iterator[bytes]:
        """The sound ones, the oldest first."""

        def read(name: re.Match[str]) -> bytes | None:
            file = self._shard_folder(shard) / name.string
            try:
                piece = file.read()
            except FileNotFoundError:  # another worker has committed the shard
                return None
            if _checksum(piece) != name["checksum"]:
                log.warning("%s does not match its checksum, so its completions are generated again.", file)
                return None
            return piece

        return filter(None, bounded_map(read, self._piece_names(shard)))

    def delete(self, shard: int) -> None:
        self._shard_folder(shard).delete()

    def counts(self, shards: Container[int]) -> dict[int, int]:
        """How many are saved, for those of these shards that have any. Of two copies, the one ahead counts."""

        def count(shard: int) -> tuple[int, int]:
            return shard, max((int(name["count"]) for name in self._piece_names(shard)), default=0)

        numbers = (name.removesuffix(self._suffix) for name in self._folder.saved.names())
        return dict(bounded_map(count, (int(name) for name in numbers if name.isdecimal() and int(name) in shards)))

    def _shard_folder(self, shard: int) -> Location:
        return self._folder.saved / f"{shard:08d}{self._suffix}"

    def _piece_names(self, shard: int) -> list[re.Match[str]]:
        return list(filter(None, map(_PIECE_NAME.fullmatch, self._shard_folder(shard).written_names())))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
