"""The short form of `make chaos`."""

from tests.support.chaos import Chaos


def test_a_job_survives_every_kind_of_fault_with_the_bytes_of_a_quiet_run(jobs):
    with Chaos(jobs, rows=600, seed=0) as chaos:
        for fault in ("kill_relay", "kill_worker", "freeze_worker"):
            chaos.strike(fault)
        chaos.driver.until(lambda: chaos.run.stats)  # on a busy machine, no shard has been committed yet
        for fault in ("kill_driver", "stop_driver"):
            chaos.strike(fault)
    assert 0 < len(chaos.run.stats) < 600 // 8
    jobs.run(chaos.rows, *chaos.job, folder=chaos.run.folder)
    chaos.assert_same_as_a_quiet_run()
