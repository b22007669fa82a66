import datetime
import hashlib
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.dataset_config import FileConfig
from pipeline.data.input_hash import InputHash
from pipeline.data.sample import Sample
from pipeline.data.sources.source import open_source
from pipeline.data.store.parts import RECORD_SCHEMA, Record, write_part
from tests.support.sources import user

SAMPLE = Sample("7", [[user("é")]], seed=3, sampling={"n": 2})
NOON = datetime.datetime(2026, 1, 2, 12)
COLUMNS = {
    "prompt": pa.array(["a"], pa.large_string()),
    "seconds": pa.array([NOON], pa.timestamp("s", "Europe/Berlin")),
    "nanoseconds": pa.array([10**18 + 1], pa.timestamp("ns")),
    "day": pa.array([NOON.date()], pa.date64()),
    "time": pa.array([NOON.time()], pa.time32("s")),
    "span": pa.array([5], pa.duration("s")),
    "price": pa.array([Decimal("1.10")]),
    "numbers": pa.array([[0.1, float("nan")]], pa.list_(pa.float32(), 2)),
    "half": pa.array([0.1], pa.float32()).cast(pa.float16()),
    "nested": pa.array([[{"at": NOON}]], pa.large_list(pa.struct([("at", pa.timestamp("s"))]))),
    "map": pa.array([[(1, b"\xff")]], pa.map_(pa.uint32(), pa.binary())),
    "nothing": pa.nulls(1),
}


def hashed(input_type, *rows):
    hasher = InputHash(input_type)
    for sample, stored in rows:
        hasher.add(sample, stored)
    return hasher.hexdigest()


def test_the_bytes_are_fixed_for_good():
    meaning = b'["7",[[{"role":"user","content":"\\u00e9"}]],null,3,{},{"n":2},null]'
    expected = b'"string"\n[%b,"{ }"]\n' % meaning
    assert hashed(pa.string(), (SAMPLE, "{ }")) == hashlib.sha256(expected).hexdigest()
    typed = pa.struct([("b", pa.list_(pa.binary())), ("a", pa.timestamp("s", "+01:00")), ("c", pa.int8())])
    (stored,) = pa.array([{"b": [b"\xff"], "a": 0}], typed).to_pylist()
    expected = b'{"b":["list","binary"],"a":["timestamp","ms","+01:00"],"c":"int8"}\n'
    expected += b'[%b,{"b":["ff"],"a":"1970-01-01 00:00:00+00:00","c":null}]\n' % meaning
    assert hashed(typed, (SAMPLE, stored)) == hashlib.sha256(expected).hexdigest()


@pytest.mark.parametrize("name", ["typed.arrow", "ragged.csv", "rows.jsonl"])
def test_a_part_gives_the_hash_of_its_source_again(tmp_path, name):
    with pa.ipc.new_file(tmp_path / "typed.arrow", pa.table(COLUMNS).schema) as writer:
        writer.write_table(pa.table(COLUMNS))
    (tmp_path / "ragged.csv").write_text("prompt,b,a\nx,1,2\ny,3\n")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "x", "id": 1.10}\n')
    source = open_source(FileConfig(path=str(tmp_path / name)))
    ((rows, inputs),) = source.batches
    records = [Record(number, "", 0, 0, 0, "", 0, "", [], None, None, "stop", None) for number in range(len(rows))]
    with open(tmp_path / "part", "wb") as file:
        table = pa.Table.from_pylist([record._asdict() for record in records], RECORD_SCHEMA)
        write_part(file, [table], pa.chunked_array([inputs]), 0)
    part = pq.read_table(tmp_path / "part")["input"]
    read = [(source.reading.sample(number, row.values), row.stored) for number, row in enumerate(rows)]
    kept = [(source.reading.sample(number, stored), stored) for number, stored in enumerate(part.to_pylist())]
    assert hashed(source.input_type, *read) == hashed(part.type, *kept)


def test_it_changes_with_all_that_reaches_a_part_and_with_nothing_else():
    narrow, wide = (pa.struct([("n", kind)]) for kind in (pa.int32(), pa.int64()))
    changes = {"id": "8", "turns": [], "text": "x", "seed": None, "protocol": {"n": 1}, "sampling": {}, "error": "a: b"}
    hashes = [hashed(narrow, (replace(SAMPLE, **{key: value}), {"n": 1})) for key, value in changes.items()]
    hashes += [hashed(kind, (SAMPLE, {"n": n})) for kind, n in ((narrow, 1), (narrow, 2), (wide, 1))]
    assert len(set(hashes)) == len(hashes)
    assert hashed(narrow, (replace(SAMPLE, error="a: reworded", reusable={"x": []}), {"n": 1})) in hashes
