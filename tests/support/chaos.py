"""Do harm to a job at seeded random moments, and check that it recovers and repeats no more work than it may."""

import contextlib
import random
import re
import shlex
import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from tests.support import witness
from tests.support.forks import ForkedDriver
from tests.support.jobs import Driver, Result, alive, questions, wait_for

CHILDREN, TURNS = (2, 40, 1), 2  # so most moments lie in the middle of a row's children
JOB = ("sampling.logprobs=1", "sampling.temperature=0.7", "sampling.max_tokens=48", "output.shard_rows=3")
ON_RAY = ("executor=ray", "executor.workers=2", "executor.hang_s=5")
LOST_S = 30  # a killed process may lose the completions of so many seconds; any other loses none


@dataclass
class Start:
    """One start of the driver."""

    driver: Driver
    notes: Path
    killed: dict[int, float] = field(default_factory=dict)  # when, by process id

    def workers(self):
        """The process ids of those that the driver has admitted, by name."""
        return {
            name: int(pid) for name, pid in re.findall(r"(worker-\d+) is ready \(process (\d+)", self.driver.stderr)
        }

    def lost_workers(self):
        return set(re.findall(r"(worker-\d+) is lost", self.driver.stderr))


class Chaos:
    """Its drivers run on an embedded Ray; or, if they are `forked`, with `executor=local`."""

    def __init__(self, jobs, rows, seed, *, forked=False, step_s=0.01):
        self.jobs, self.chance, self.forked, self.step_s = jobs, random.Random(seed), forked, step_s
        self.sizes = [CHILDREN[row % len(CHILDREN)] * TURNS for row in range(rows)]
        inputs = zip(questions(rows, TURNS), self.sizes, strict=True)
        self.rows = jobs.write([row | {"sampling": {"n": size // TURNS}} for row, size in inputs])
        self.job = (*JOB, f"seed={seed}")
        self.run = Result(jobs.new_folder())
        self.starts, self.driver = [], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.driver:
            self.driver.__exit__()

    @property
    def finished(self):
        return (self.run.folder / "summary.json").exists()

    def generated(self):
        """How many completions of each row have finished at some time."""
        keys = {note[2:] for start in self.starts for note in witness.read_notes(start.notes)}
        return Counter(row for row, _, _ in keys)

    def strike(self, fault):
        """Says whether the fault came before the job's end."""
        if self.driver is None:
            # Saves at the usual pace, so that a stop has much to save; or so often that a kill lands in one.
            save_s = None if fault == "kill_driver_late" else self.chance.choice([None, 0.05])
            self.start("engine.max_sequences=4", step_s=self.step_s, save_s=save_s)
        if fault != "kill_starting_driver":
            self.driver.until(lambda: witness.read_notes(self.starts[-1].notes) or self.finished)
        time.sleep(self.chance.uniform(0, 0.5))
        getattr(self, fault)()
        return not self.finished

    def start(self, *words, **pace):
        log = self.jobs.new_log()
        notes = log.with_suffix(".notes")
        executor = () if self.forked or "executor=local" in words else ON_RAY
        words = self.jobs.words(self.rows, *self.job, *executor, *words, folder=self.run.folder)
        launch = ForkedDriver if self.forked else partial(Driver, module=witness.__name__)
        self.driver = launch(words, log, witness.settings(notes, **pace))
        self.starts.append(Start(self.driver, notes))

    def ready_workers(self):
        """By name, those that the driver has admitted and not yet lost."""
        start, family = self.starts[-1], {process.pid: process for process in self.driver.family()}
        lost = start.lost_workers()
        return {name: family[pid] for name, pid in start.workers().items() if pid in family and name not in lost}

    def titled(self, title):
        found = []
        for process in self.driver.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if "".join(process.cmdline()[:1]).startswith(title) else []
        return found

    def pick_worker(self):
        return self.chance.choice(sorted(self.driver.until(self.ready_workers).items()))

    def send(self, process, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
        if number in (signal.SIGKILL, signal.SIGSTOP):
            self.starts[-1].killed[process.pid] = time.time()

    def kill_worker(self):
        name, process = self.pick_worker()
        self.send(process, signal.SIGKILL)
        self.driver.until(lambda: name in self.starts[-1].lost_workers())

    def kill_starting_worker(self):
        """The one that replaces a worker, which may have to be killed for it first."""

        def starting():
            return [p for p in self.titled("ray::Witnessed") if p.pid not in self.starts[-1].workers().values()]

        if not starting():
            self.kill_worker()
        self.send(self.driver.until(starting)[0], signal.SIGKILL)

    def kill_relay(self):
        relay, *_ = self.driver.until(lambda: self.titled("ray::Relay"))
        self.send(relay, signal.SIGKILL)
        self.driver.until(lambda: set(self.titled("ray::Relay")) - {relay})

    def freeze_worker(self):
        name, process = self.pick_worker()
        self.send(process, signal.SIGSTOP)
        self.driver.until(lambda: f"{name} is lost: it made no progress" in self.driver.stderr)
        self.driver.until(lambda: not alive(process))

    def kill_driver(self):
        self.starts[-1].killed |= {process.pid: time.time() for process in self.driver.family()}
        self.end_driver(signal.SIGKILL)

    kill_starting_driver = kill_driver

    def kill_driver_late(self):
        """After so long that a job which saves too seldom loses more than it may."""
        time.sleep(LOST_S + self.chance.uniform(2, 12))
        self.kill_driver()

    def stop_driver(self, number=signal.SIGTERM, others=()):
        driver = self.driver
        code = self.end_driver(number, others)
        assert "Traceback" not in driver.stderr
        if not self.finished:
            assert code == 128 + number, driver.stderr
            assert shlex.split(driver.stderr.rpartition("To resume: ")[2])[3:] == driver.words
            assert re.search(r"Kept: [\d,]+ of", driver.stderr), driver.stderr

    def interrupt_driver(self):
        self.stop_driver(signal.SIGINT)

    def stop_every_process(self):
        """As Slurm and systemd do."""
        self.stop_driver(others=self.driver.family())

    def end_driver(self, number, others=()):
        """Nothing that it started may outlive it."""
        self.driver.family()
        for process in [*others, self.driver.process]:
            self.send(process, number)
        code = self.driver.wait(60)
        wait_for(lambda: not self.driver.family(), 60)
        self.driver = None
        self.assert_no_work_was_lost(self.starts)
        return code

    def assert_no_work_was_lost(self, starts):
        """Of these starts, only a killed process's latest completions may have been generated again."""
        generated = [(note, start) for start in self.starts for note in witness.read_notes(start.notes)]
        generated.sort(key=lambda entry: entry[0].time)
        latest = {note[2:]: note for note, _ in generated}
        for start in starts:
            notes = [note for note, origin in generated if origin is start]
            # On a busy machine the driver itself kills a worker now and then, which it takes to be hung.
            lost = {pid for name, pid in start.workers().items() if name in start.lost_workers()}
            killed = {note.pid: note.time for note in notes if note.pid in lost} | start.killed
            for note in notes:
                if note is not latest[note[2:]]:
                    assert note.pid in killed, f"{note} was generated again:\n{start.driver.stderr}"
                    assert killed[note.pid] - note.time <= LOST_S, f"{note} was still unsaved at {killed[note.pid]}"

    def finish(self):
        """With no more faults."""
        if self.driver:
            self.stop_driver()
        self.start()
        assert self.driver.wait(900) == 0, self.driver.stderr

    def assert_same_as_a_quiet_run(self, quiet):
        """Call it when the job has finished. Its last start may have made backup copies of its own work."""
        self.assert_no_work_was_lost(self.starts[:-1])
        assert self.generated() == dict(enumerate(self.sizes))
        assert self.run.parts == quiet.parts
        assert self.run.summary["digest"] == quiet.summary["digest"]
        assert self.run.summary["output_tokens"] == quiet.summary["output_tokens"]
        assert not list(self.run.folder.rglob(".*"))
