import pytest

from pipeline.job.literal_values import warn_of_literal_values
from pipeline.run import main
from tests.support.jobs import Result
from tests.support.keys import compose_job


@pytest.mark.parametrize(
    ("word", "remedy"),
    [
        ("dataset.system=@sys.txt", '"dataset.system=$(cat sys.txt)"'),
        ("sampling.regex=@patterns/date", '"sampling.regex=$(cat patterns/date)"'),
        ("dataset.template=@judge.jinja", "dataset.template_file=judge.jinja"),
        ("dataset.system=Today is ${now:%F}.", "--config-name"),
        ("output.reuse=[a,runs/${name}]", "--config-name"),
        ("dataset.system=@ann", None),
        ("dataset.system=Write prices as ${price}, or ${price:.2f}.", None),
    ],
)
def test_a_value_that_looks_like_a_file_or_an_interpolation_gets_a_warning(caplog, word, remedy):
    warn_of_literal_values(compose_job([word]))
    assert [remedy in message for message in caplog.messages] == ([True] if remedy else [])


def test_a_job_keeps_such_values_as_they_stand(jobs, tmp_path, capsys):
    (tmp_path / "job.yaml").write_text(f"dataset.system: '@sys.txt'\noutput.dir: {tmp_path}/seed${{seed}}\n")
    *words, _ = jobs.words([{"prompt": "a"}], folder=None)
    assert main([*words, f"job={tmp_path / 'job.yaml'}"]) == 0
    assert "<|system|>@sys.txt" in Result(tmp_path / "seed${seed}").rows[0]["prompt"]
    log = capsys.readouterr().err
    assert log.count("output.dir holds '${seed}' as plain text") == log.count("$(cat sys.txt)") == 1
