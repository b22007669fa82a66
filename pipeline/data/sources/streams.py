"""A file as a stream of bytes or of text, decompressed. Nothing here seeks, so a pipe will do."""

from __future__ import annotations

import io
import json
import logging
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from pipeline.data.limits import MAX_ROW_CHARS
from pipeline.data.store.credentials import redact_from
from pipeline.data.store.location import Location
from pipeline.errors import UsageError

log = logging.getLogger(__name__)

_HEAD_BYTES = 4 << 20
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY|\x17rE)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class Stream(io.RawIOBase):
    """A stream whose first bytes are in `head`, and are still to be read."""

    def __init__(self, source: Any, head_bytes: int) -> None:
        self._source, self.head = source, b""
        while len(self.head) < head_bytes and (more := source.read(head_bytes - len(self.head))):
            self.head += more
        self._unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def failures_named(file: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"dataset.path names {file}, which does not exist.") from None
    except UnicodeError as error:
        raise UsageError(f"Cannot read {file} as text: {error}. Name its encoding with dataset.encoding.") from None
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        cause = redact_from(str(error), file.address).rstrip(". \n")
        raise UsageError(f"Cannot read {file}: {cause}. Check that the file is whole, and of that format.") from None


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, mark in _CODECS.items() if re.match(mark, head)), None)


@contextmanager
def open_bytes(file: Location) -> Iterator[Stream]:
    with failures_named(file), file.open() as stored:
        stream: Any = Stream(stored, 8)
        if codec := codec_of(stream.head):
            buffered = io.BufferedReader(stream)
            stream = lzma.LZMAFile(buffered) if codec == "xz" else pa.CompressedInputStream(buffered, codec)  # noqa: SIM115
        opened = Stream(stream, _HEAD_BYTES)
        if opened.head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UsageError(f"{file} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
        yield opened


def json_text(stream: Stream, encoding: str | None) -> IO[str]:
    return _text(stream, encoding or json.detect_encoding(stream.head))


def sheet_text(stream: Stream, encoding: str | None, file: Location) -> IO[str]:
    """Text as spreadsheets and editors save it."""
    if encoding is None:
        from ftfy import guess_bytes

        head = stream.head
        if len(head) == _HEAD_BYTES:  # an even cut at a line's end splits no character of UTF-8 or UTF-16
            head = head[: (max(head.rfind(b"\n"), head.rfind(b"\r")) + 1) & ~1]
        encoding = guess_bytes(head)[1].removesuffix("-variants").removeprefix("sloppy-")
        if not encoding.startswith("utf"):
            log.warning("%s is not UTF-8, and is read as %s. If it is not, set dataset.encoding.", file, encoding)
    return _text(stream, encoding)


def _text(stream: Stream, encoding: str) -> IO[str]:
    """Bytes that do not decode are kept, for `check_decoded` to name their line."""
    return io.TextIOWrapper(io.BufferedReader(stream, 1 << 20), encoding, "surrogateescape")


def check_decoded(text: str, place: str) -> None:
    if not text.isascii() and _UNDECODED.search(text):
        raise UsageError(
            f"Cannot read {place}: it is not UTF-8. Save the file as UTF-8, or name its encoding with dataset.encoding."
        )


def too_large(place: str) -> UsageError:
    return UsageError(f"Cannot read {place}: a row may have up to {MAX_ROW_CHARS:,} characters. Shorten or remove it.")


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large(f"line {number} of {name}")
        check_decoded(line, f"line {number} of {name}")
        yield line.removeprefix("\ufeff")
