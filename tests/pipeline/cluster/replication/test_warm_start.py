import json
import shutil

from tests.support.jobs import questions

JOB = ("sampling.temperature=2", "sampling.max_tokens=40", "drafter.adaptive=false", "output.shard_rows=2")


def test_a_job_warmed_from_its_earlier_run_drafts_most_of_its_tokens(jobs):
    cold = jobs.run(questions(4), *JOB)
    warmed = jobs.run(questions(4), *JOB, f"drafter.warm_from={cold.folder}")
    assert cold.summary["tokens_per_step"] < 1.5 < 4 < warmed.summary["tokens_per_step"]
    assert warmed.parts == cold.parts


def test_another_tokenizers_run_is_encoded_again_from_its_text(jobs, tmp_path):
    job = (questions(4), *JOB, "sampling.regex=[A-Z]{40}")
    other = shutil.copytree(jobs.model, tmp_path / "other")
    described = json.loads((other / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    for capital in "ABCDEFGHIJKLM":
        partner = chr(ord(capital) + 13)
        vocabulary[capital], vocabulary[partner] = vocabulary[partner], vocabulary[capital]
    (other / "tokenizer.json").write_text(json.dumps(described))
    texts = [{"prompt": "Hi", "sampling": {"choices": [row["text"]]}} for row in jobs.run(*job).rows]
    foreign = jobs.run(texts, f"model.name={other}", "sampling.max_tokens=50")
    assert jobs.run(*job, f"drafter.warm_from={foreign.folder}").summary["tokens_per_step"] > 3


def test_a_resumed_job_drafts_from_its_finished_parts(jobs):
    twins = [{"prompt": f"Number {i % 2}", "sampling": {"seed": i % 2}} for i in range(4)]
    run = jobs.run(twins, *JOB)
    (run.folder / "data/part-00000001.parquet").unlink()
    first, again = (stats["tallies"][""] for stats in jobs.run(twins, *JOB, folder=run.folder).stats)
    assert again["passes"] < first["passes"] / 3
