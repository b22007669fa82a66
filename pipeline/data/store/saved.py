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


def save_piece(folder: RunFolder, shard: int, piece: bytes, count: int) -> None:
    try:
        (_shard_folder(folder, shard) / f"{count:08d}-{_checksum(piece)}.arrow").write(piece)
    except StorageError:
        if folder.read_stats(shard) is None:  # else another worker has committed the shard, and removed its folder
            raise


def read_pieces(folder: RunFolder, shard: int) -> Iterator[bytes]:
    """The sound ones, the oldest first."""

    def read(name: re.Match[str]) -> bytes | None:
        file = _shard_folder(folder, shard) / name.string
        try:
            piece = file.read()
        except FileNotFoundError:  # another worker has committed the shard
            return None
        if _checksum(piece) != name["checksum"]:
            log.warning("%s does not match its checksum, so its completions are generated again.", file)
            return None
        return piece

    return filter(None, bounded_map(read, _piece_names(folder, shard)))


def delete_pieces(folder: RunFolder, shard: int) -> None:
    _shard_folder(folder, shard).delete()


def saved_counts(folder: RunFolder, shards: Container[int]) -> dict[int, int]:
    """How many completions are saved, for those of these shards that have any. Of two copies, the one ahead counts."""

    def count(shard: int) -> tuple[int, int]:
        return shard, max((int(name["count"]) for name in _piece_names(folder, shard)), default=0)

    begun = (int(name) for name in folder.saved.names() if name.isdecimal() and int(name) in shards)
    return dict(bounded_map(count, begun))


def _shard_folder(folder: RunFolder, shard: int) -> Location:
    return folder.saved / f"{shard:08d}"


def _piece_names(folder: RunFolder, shard: int) -> list[re.Match[str]]:
    return list(filter(None, map(_PIECE_NAME.fullmatch, _shard_folder(folder, shard).written_names())))


def _checksum(piece: bytes) -> str:
    return hashlib.sha256(piece).hexdigest()[:32]
