import datetime
import gzip
import uuid
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import UsageError
from tests.support.sources import read_path, user


def save(table, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), file)
    return file


def test_the_files_of_a_folder_get_one_type_with_their_partitions(tmp_path):
    first = {"prompt": pa.array(["a"]).dictionary_encode(), "n": pa.array([1], "int8"), "meta": [{"x": 1}], "z": [None]}
    second = {"meta": [{"y": ["s"], "x": 2}], "prompt": ["b"], "n": [2**40], "z": [datetime.date(2026, 1, 2)]}
    save(first, tmp_path / "lang=en/dt=007/a.parquet")
    save(second, tmp_path / "lang=fr%2Fca/b.parquet")
    assert read_path(tmp_path).inputs == [
        {"prompt": "a", "n": 1, "meta": {"x": 1, "y": None}, "z": None, "lang": "en", "dt": "007"},
        {"prompt": "b", "n": 2**40, "meta": {"x": 2, "y": ["s"]}, "z": second["z"][0], "lang": "fr/ca", "dt": None},
    ]


def test_a_column_with_two_types_is_refused_by_its_file(tmp_path):
    save({"prompt": ["a"], "n": [1]}, tmp_path / "a.parquet")
    save({"prompt": ["a"], "n": ["one"]}, tmp_path / "b.parquet")
    with pytest.raises(UsageError, match=r"b\.parquet do not fit .* n "):
        read_path(tmp_path)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream, pq.ParquetWriter])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_both_arrow_formats_and_parquet_are_read_compressed_or_not(read, writer, pack):
    table, sink = pa.table({"Question": pa.array(map(str, range(600)), pa.string_view())}), pa.BufferOutputStream()
    with writer(sink, table.schema) as file:
        file.write_table(table)
    name = "a.parquet.gz" if writer is pq.ParquetWriter else "a.arrow"
    assert read(pack(bytes(sink.getvalue())), name, limit=300).prompts == list(map(str, range(300)))


def test_the_nulls_that_a_struct_fills_in_are_no_settings_and_a_map_is_an_object(tmp_path):
    settings = pa.struct([("seed", pa.int64()), ("logit_bias", pa.map_(pa.int32(), pa.float32()))])
    table = {
        "id": [uuid.UUID(int=1), uuid.UUID(int=2)],
        "messages": [[user("a")], [user("b") | {"name": "me"}]],
        "sampling": pa.array([{"seed": 0}, {"logit_bias": [(7, 1.5)]}], settings),
    }
    first, second = read_path(save(table, tmp_path / "a.parquet")).samples
    assert (first.id, first.turns, first.seed, first.sampling) == (uuid.UUID(int=1).hex, [[user("a")]], 0, {})
    assert (second.seed, second.sampling) == (None, {"logit_bias": {"7": 1.5}})


def test_a_job_keeps_every_type_of_column_whatever_the_sharding(jobs, tmp_path):
    table = pa.table(
        {
            "prompt": ["a", "b", "c"],
            "at": pa.array([None, None, 1_700_000_000_123_456_789], pa.timestamp("ns", "Europe/Berlin")),
            "blob": [None, b"\xff\x00", b""],
            "scores": [None, [float("inf")], []],
            "tags": pa.array([None, [("k", 1)], []], pa.map_(pa.string(), pa.int8())),
            "price": pa.array([None, 1, 2], pa.decimal128(9, 2)),
            "nothing": [None] * 3,
        }
    )
    run = jobs.run(save(table, tmp_path / "in/a.parquet"), "output.shard_rows=1")
    assert [row["input"] for row in run.rows] == table.to_pylist()
    assert len({pq.read_schema(part) for part in (run.folder / "data").iterdir()}) == 1


@pytest.mark.parametrize(("wrap", "most"), [(lambda inner: [inner], 48), (lambda inner: {"a": inner}, 62)])
def test_a_column_too_deep_for_the_spool_or_a_part_is_refused(tmp_path, wrap, most):
    def nested(levels):
        table = pa.table({"prompt": ["a"], "deep": [reduce(lambda inner, _: wrap(inner), range(levels), 1)]})
        pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
        return tmp_path / "a.parquet"

    assert read_path(nested(most)).prompts == ["a"]
    with pytest.raises(UsageError, match="cannot be kept"):
        read_path(nested(most + 1))
