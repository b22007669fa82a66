"""An input file as a stream of decompressed bytes, or of lines. Nothing here seeks, so a pipe will do."""

from __future__ import annotations

import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from pipeline.data.limits import MAX_ROW_CHARS, too_large
from pipeline.data.sources.encoding import choose_encoding
from pipeline.data.store.credentials import redact_from
from pipeline.data.store.location import Location
from pipeline.errors import UsageError
from pipeline.rules import Rules

HEAD_BYTES = 4 << 20
_COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY|\x17rE)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
}
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@contextmanager
def read_errors_as_usage(file: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"dataset.path names {file}, which does not exist.") from None
    except UnicodeError as error:
        raise UsageError(f"Cannot read {file} as text: {error}. Name its encoding with dataset.encoding.") from None
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        cause = redact_from(str(error), file.address).rstrip(". \n")
        raise UsageError(f"Cannot read {file}: {cause}. Check that the file is whole, and of that format.") from None


def compression_of(head: bytes) -> str | None:
    """The content decides, not the name: a download often unpacks a file and keeps its `.gz`."""
    return next((codec for codec, magic in _COMPRESSION_MAGIC.items() if re.match(magic, head)), None)


@contextmanager
def open_bytes(file: Location) -> Iterator[io.BufferedReader]:
    """Before anything is read from the stream, its `peek()` gives the first HEAD_BYTES."""
    with read_errors_as_usage(file), file.open() as stored:
        stream = _peekable(stored)
        if codec := compression_of(stream.peek()):
            unpacked = lzma.LZMAFile(stream) if codec == "xz" else pa.CompressedInputStream(stream, codec)  # noqa: SIM115
            stream = _peekable(unpacked)
        if stream.peek().startswith(_WORKBOOK_MAGIC):
            raise UsageError(f"{file} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
        yield stream


def _peekable(source: Any) -> io.BufferedReader:
    """`peek` reads only once, and a download may answer with a few bytes. The inner reader repeats short reads."""
    repeating: Any = io.BufferedReader(source)
    return io.BufferedReader(repeating, HEAD_BYTES)


def as_text(stream: io.BufferedReader, encoding: str) -> IO[str]:
    """Bytes that do not decode are kept, for `check_decoded` to name their line."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def check_decoded(text: str, place: str) -> None:
    if not text.isascii() and _UNDECODED_BYTE.search(text):
        raise UsageError(
            f"Cannot read {place}: it is not UTF-8. Save the file as UTF-8, or name its encoding with dataset.encoding."
        )


def read_lines(file: Location, encoding: str | None, rules: Rules) -> Iterator[str]:
    name = str(file)
    with open_bytes(file) as stream:
        text = as_text(stream, encoding or choose_encoding(stream.peek(), name, rules))
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
            place = f"line {number} of {name}"
            if len(line) > MAX_ROW_CHARS:
                raise too_large(place)
            check_decoded(line, place)
            yield line.removeprefix("\ufeff")  # files that were joined have a byte-order mark each
