import pickle

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeline.data.store import location
from pipeline.data.store.credentials import redact, redact_from
from pipeline.data.store.location import Location, StorageError
from pipeline.errors import UsageError


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_files_are_written_listed_replaced_and_deleted(tmp_path, scheme):
    folder = pickle.loads(pickle.dumps(Location.of(f"{scheme}{tmp_path}/dt=1/a b/")))
    assert (folder.exists(), folder.names()) == (False, [])
    for content in (b"old", b"new"):
        (folder / "x.gz").write(content)
    assert (folder.names(), Location.of((folder / "x.gz").address).read()) == (["x.gz"], b"new")
    folder.delete()
    with pytest.raises(FileNotFoundError):
        (folder / "x.gz").read()


def test_an_outage_is_waited_out_and_one_that_lasts_leaves_no_file(tmp_path, monkeypatch):
    failures = [ConnectionResetError("reset")] * 2

    def move(files, *names, real=MemoryFileSystem.mv, **options):
        if failures:
            raise failures.pop()
        real(files, *names, **options)

    monkeypatch.setattr(MemoryFileSystem, "mv", move)
    folder = Location.of(f"memory://{tmp_path}")
    (folder / "a").write(b"data")
    failures += [ConnectionResetError("reset")] * 99
    monkeypatch.setattr(location, "OUTAGE_S", 0.1)
    with pytest.raises(StorageError, match=r"Cannot write memory://.*/b: reset"):
        (folder / "b").write(b"data")
    assert folder.names() == ["a"]


def test_an_unknown_scheme_is_refused():
    with pytest.raises(UsageError, match="Cannot open s4://"):
        Location.of("s4://bucket/run").exists()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://AKIA:se/cr+et@bucket/run?region=x", "s3://***@bucket/run?region=x"),
        ("s3://AKIA:12/cret@bucket/run", "s3://***@bucket/run"),
        ("postgresql://me:p@ss@db:5432/mlflow", "postgresql://***@db:5432/mlflow"),
        (
            "https://token@host/a.jsonl?X-Amz-Signature=abc&sig=d",
            "https://***@host/a.jsonl?X-Amz-Signature=***&sig=***",
        ),
        ("http://host:5000/me@home", "http://host:5000/me@home"),
        ("s3://bucket/a:b@c", "s3://bucket/a:b@c"),
        ("abfs://runs@firm.dfs.core.windows.net/a", "abfs://runs@firm.dfs.core.windows.net/a"),
        ("abfss://runs@firm.dfs.core.windows.net/a?sig=d", "abfss://runs@firm.dfs.core.windows.net/a?sig=***"),
        ("abfs://firm:key@host/runs?enable_tls=false", "abfs://***@host/runs?enable_tls=false"),
        ("in/me@home/a?b=c", "in/me@home/a?b=c"),
    ],
)
def test_credentials_are_masked_and_nothing_else_is(url, shown):
    assert redact(url) == shown


def test_a_secret_is_masked_where_a_library_quotes_it_alone():
    assert redact_from("bad key topsecret/1.", "s3://id:topsecret%2F1@bucket") == "bad key ***."


def test_a_url_keeps_its_login_and_options_for_a_file_below_it():
    file = Location.of("s3://id:a/b@bucket/dt=1/?endpoint_override=h:1") / "x"
    assert (file.base, file.path) == ("s3://id:a%2Fb@bucket?endpoint_override=h:1", "/dt=1/x")
    assert Location.of(file.address) == file
    assert Location.of("s3://bucket/a:b@c").path == "/a:b@c"
