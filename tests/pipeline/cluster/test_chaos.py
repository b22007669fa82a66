"""The short form of `make chaos`."""

import pytest

from tests.support.chaos import Chaos


@pytest.mark.long
def test_a_job_survives_every_kind_of_fault_with_the_bytes_of_a_quiet_run_and_keeps_its_finished_work(jobs):
    with Chaos(jobs, rows=60, seed=0, step_s=0.02) as chaos:
        for fault in ("kill_relay", "kill_worker", "freeze_worker", "kill_driver", "stop_every_process"):
            assert chaos.strike(fault)
        chaos.start("executor=local")
        assert chaos.driver.wait() == 0
    chaos.assert_same_as_a_quiet_run(jobs.run(chaos.rows, *chaos.job, "drafter=none"))
