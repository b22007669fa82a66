"""Do harm to a job on an embedded Ray at seeded random moments, and check after each fault that it recovers."""

import random
import re
import shlex
import signal
import time

import psutil

from tests.support.jobs import Result, alive, questions, wait_for

JOB = (
    "sampling.n=2",
    "sampling.logprobs=1",
    "sampling.temperature=0.7",
    "sampling.max_tokens=48",
    "output.shard_rows=8",
)
# One sequence at a time, so that the job outlasts its faults.
SLOWLY = ("executor=ray", "executor.workers=2", "engine.max_sequences=1", "executor.hang_s=5")


class Chaos:
    def __init__(self, jobs, rows, seed):
        self.jobs, self.chance = jobs, random.Random(seed)
        self.rows = jobs.write(questions(rows, turns=2))
        self.job = (*JOB, f"seed={seed}")
        self.run = Result(jobs.new_folder())
        self.driver = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.driver:
            self.driver.__exit__()

    def strike(self, fault):
        if self.driver is None:
            self.start(*SLOWLY)
        self.driver.until(self.ready_workers)
        time.sleep(self.chance.uniform(0, 0.5))
        assert self.driver.process.poll() is None, f"the job ended before its faults did:\n{self.driver.stderr}"
        getattr(self, fault)()

    def start(self, *words):
        self.driver = self.jobs.start(self.rows, *self.job, *words, folder=self.run.folder)

    def ready_workers(self):
        """By name, those that the driver has admitted and not yet lost."""
        log = self.driver.stderr
        family = {process.pid: process for process in self.driver.family()}
        ready = re.findall(r"(worker-\d+) is ready \(process (\d+)", log)
        return {name: family[int(pid)] for name, pid in ready if int(pid) in family and f"{name} is lost" not in log}

    def titled(self, title):
        found = []
        for process in self.driver.family():
            try:
                found += [process] if "".join(process.cmdline()[:1]).startswith(title) else []
            except psutil.NoSuchProcess:
                continue
        return found

    def pick_worker(self):
        return self.chance.choice(sorted(self.driver.until(self.ready_workers).items()))

    def kill_worker(self):
        name, process = self.pick_worker()
        process.kill()
        self.driver.until(lambda: f"{name} is lost" in self.driver.stderr)

    def kill_starting_worker(self):
        """The one that replaces a worker, which may have to be killed for it first."""

        def starting():
            return [p for p in self.titled("ray::WorkerActor") if f"(process {p.pid} " not in self.driver.stderr]

        if not starting():
            self.kill_worker()
        self.driver.until(starting)[0].kill()

    def kill_relay(self):
        (relay,) = self.driver.until(lambda: self.titled("ray::Relay"))
        relay.kill()
        self.driver.until(lambda: set(self.titled("ray::Relay")) - {relay})

    def freeze_worker(self):
        name, process = self.pick_worker()
        process.suspend()
        self.driver.until(lambda: f"{name} is lost: it made no progress" in self.driver.stderr)
        self.driver.until(lambda: not alive(process))

    def kill_driver(self):
        self.end_driver(signal.SIGKILL)

    def stop_driver(self):
        number = self.chance.choice([signal.SIGINT, signal.SIGTERM])
        driver = self.driver
        assert self.end_driver(number) == 128 + number, driver.stderr
        assert shlex.split(driver.stderr.rpartition("To resume: ")[2])[1:] == driver.process.args[1:]
        assert "Traceback" not in driver.stderr

    def end_driver(self, number):
        """Nothing that it started may outlive it."""
        self.driver.family()
        self.driver.process.send_signal(number)
        code = self.driver.wait(30)
        wait_for(lambda: not self.driver.family(), 30)
        self.driver = None
        return code

    def assert_same_as_a_quiet_run(self):
        quiet = self.jobs.run(self.rows, *self.job, "drafter=none")
        assert self.run.parts == quiet.parts
        assert self.run.summary["digest"] == quiet.summary["digest"]
        assert not list(self.run.folder.rglob(".*"))
