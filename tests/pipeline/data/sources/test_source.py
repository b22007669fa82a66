import bz2
import gzip
import io
import lzma
import os
import threading

import pyarrow as pa
import pytest

from pipeline.data.store.location import Location
from pipeline.errors import UsageError
from tests.support.sources import read_path

FILES = {
    "a.jsonl": b'{"prompt": "x"}\n{"prompt": "y"}\n',
    "a.JSON": b'["x", "y"]',
    "a.csv": b"prompt\nx\ny\n",
    "a.tsv": b"n\tprompt\n1\tx\n2\ty\n",
    "a.txt": b"x \r\n\r\ny",
}
CODECS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data[:4]) + gzip.compress(data[4:]),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("name", FILES)
def test_every_text_format_is_read_with_every_compression_and_up_to_a_limit(read, name, codec):
    assert read(CODECS[codec](FILES[name]), name + codec).prompts == ["x", "y"]
    assert read(CODECS[codec](FILES[name]), name + codec, limit=1).prompts == ["x"]


@pytest.mark.parametrize("codec", list(CODECS)[1:])
def test_an_archive_that_was_cut_short_is_refused(read, codec):
    whole = CODECS[codec](b"".join(b'{"prompt": "%d"}\n' % number for number in range(999)))
    with pytest.raises(UsageError, match=r"Cannot read .*a\.jsonl"):
        read(whole[:-20], "a.jsonl" + codec)


def test_the_rows_past_a_limit_are_not_parsed(read):
    assert read('{"prompt": "a"}\nnot reached', limit=1).prompts == ["a"]


@pytest.mark.parametrize(("name", "format"), [("a.jsonl", None), ("a.csv", "csv")])
def test_a_pipe_can_be_the_input(tmp_path, name, format):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(FILES[name],), daemon=True).start()
    assert read_path(tmp_path / "pipe", format=format).prompts == ["x", "y"]


def test_a_download_that_arrives_a_byte_at_a_time_is_unpacked_and_decoded(monkeypatch):
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    monkeypatch.setattr(Location, "open", lambda _: Trickle(gzip.compress("prompt\nGrüße".encode("utf-16"))))
    assert read_path("a.csv").prompts == ["Grüße"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("\n", "a.jsonl", "has no rows"),
        ("", "a.csv", "has no rows"),
        ("id,prompt\n", "a.csv", "has no rows"),
        ("id,prompt\n1,a", "a.dat", "Set dataset.format"),
        (b"PK\x03\x04....", "a.xlsx", "Save the sheet as CSV"),
        ("id,prompt\n1,a", "a.parquet", r"Cannot read .*a\.parquet"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(read, content, name, message):
    with pytest.raises(UsageError, match=message):
        read(content, name)
