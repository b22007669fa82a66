"""Jobs with their input and output on a real S3 server."""

import pytest

from pipeline import cli
from tests.support.jobs import Result, questions
from tests.support.seaweed import BUCKET, KEY, SECRET, client, download, environment, needs_seaweed, seaweed, upload
from tests.support.stopping import generating

pytestmark = needs_seaweed
JOB = ("sampling.logprobs=1", "output.shard_rows=3")


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with seaweed(tmp_path_factory.mktemp("seaweed")) as address:
            for name, value in environment(address).items():
                patch.setenv(name, value)
            yield address


def url(endpoint, path, secret=SECRET):
    return f"s3://{KEY}:{secret}@{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"


def test_a_job_on_s3_has_the_bytes_of_a_local_one_and_repairs_a_damaged_part(jobs, endpoint):
    file = jobs.write(questions(10, turns=2))
    source, prefix = f"s3://{upload(endpoint, file)}", f"{BUCKET}/dt=1/a b"
    local = jobs.run(file, *JOB)
    jobs.run(source, *JOB, folder=f"s3://{prefix}")
    with client(endpoint).open_output_stream(f"{prefix}/data/part-00000001.parquet") as stream:
        stream.write(b"damaged")
    jobs.run(source, *JOB, folder=f"s3://{prefix}")
    jobs.run(source, *JOB, "seed=1", folder=f"s3://{prefix}", expect=2)

    copy = Result(download(endpoint, prefix, jobs.new_folder()))
    assert (copy.parts, copy.summary["digest"]) == (local.parts, local.summary["digest"])
    assert [stats["attempt"] for stats in copy.stats] == [0, 1, 0, 0]
    assert not list(copy.folder.rglob(".*"))


def test_a_job_that_is_stopped_on_s3_generates_only_the_rest(jobs, endpoint):
    job, prefix = (questions(2), "sampling.n=30", "engine.max_sequences=4"), f"{BUCKET}/stopped"
    with generating(stop_after=10) as first:
        jobs.run(*job, folder=f"s3://{prefix}", expect=143)
    with generating() as rest:
        jobs.run(*job, folder=f"s3://{prefix}")
    assert len(first + rest) == 60
    copy = Result(download(endpoint, prefix, jobs.new_folder()))
    assert copy.parts == jobs.run(*job).parts
    assert not list(copy.folder.rglob(".*"))


def test_credentials_in_a_url_work_and_are_written_nowhere(jobs, endpoint, capsys):
    source = url(endpoint, upload(endpoint, jobs.write([{"prompt": "word " * 80}])))
    folder = url(endpoint, f"{BUCKET}/keyed")
    jobs.run(source, "engine.kv_cache_gb=0.00004", folder=folder, expect=1)
    jobs.run(source, folder=folder)
    jobs.run(source, f"drafter.warm_from={folder}", folder=url(endpoint, f"{BUCKET}/keyed-2"))
    files = [Result(download(endpoint, f"{BUCKET}/{name}", jobs.new_folder())).files for name in ("keyed", "keyed-2")]
    written = "".join(capsys.readouterr()) + str(files)
    assert f"s3://***@{BUCKET}/keyed" in written
    assert KEY not in written
    assert "very" not in written


def test_a_wrong_secret_and_a_missing_file_are_refused(jobs, endpoint, capsys):
    jobs.run(questions(1), folder=url(endpoint, f"{BUCKET}/denied", secret="wrong-secret"), expect=2)
    jobs.run(f"s3://{BUCKET}/missing.jsonl", expect=2)
    err = capsys.readouterr().err
    assert "ACCESS_DENIED" in err
    assert "wrong-secret" not in err
    assert f"s3://{BUCKET}/missing.jsonl" in err


def test_a_run_on_s3_can_be_verified_compared_and_reported(jobs, endpoint, capsys):
    folder = url(endpoint, f"{BUCKET}/checked")
    local = jobs.run(questions(4), *JOB)
    jobs.run(questions(4), *JOB, folder=folder)
    for words in (["verify", folder], ["diff", folder, str(local.folder)], ["report", folder]):
        assert cli.main(words) == 0
    page = client(endpoint).open_input_file(f"{BUCKET}/checked/report.html").read().decode()
    assert local.summary["digest"] in page
    client(endpoint).delete_file(f"{BUCKET}/checked/data/part-00000001.parquet")
    assert cli.main(["verify", folder]) == 1
    assert KEY not in page + "".join(capsys.readouterr())


def test_an_export_over_an_input_on_s3_is_refused_however_its_url_is_spelt(jobs, endpoint):
    path = upload(endpoint, jobs.write(questions(1)))
    run = jobs.run(url(endpoint, path))
    for address, code in ((f"s3://{path}", 2), (url(endpoint, path), 2), (url(endpoint, f"{path}.out"), 0)):
        assert cli.main(["export", str(run.folder), "messages", address]) == code
