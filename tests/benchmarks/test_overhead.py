from benchmarks.engines.reprise_job import FinishedJob
from benchmarks.engines.serve_bare import job_seed
from benchmarks.overhead import unpaused_seconds
from tests.support.jobs import Jobs


def test_only_the_part_of_a_pause_that_falls_within_generating_is_taken_off():
    before, across_the_start, within, across_the_end, after = (1, 2), (9, 11), (13, 16), (19.5, 21), (30, 31)
    assert unpaused_seconds(10, 20, [before, across_the_start, within, across_the_end, after]) == 5.5


def test_the_bare_engine_has_the_seeds_of_a_job(tiny_model, tmp_path):
    run = Jobs(tiny_model, tmp_path).run([{"prompt": "a"}, {"prompt": "b"}], "seed=0", "sampling.n=2")
    job = FinishedJob(run.folder)
    stored = [row["seed"] for row in job.run.completions(["seed"])]
    assert stored == [job_seed(row, child) for row in range(2) for child in range(2)]
    assert job.outputs() == [row["token_ids"] for row in run.rows]
