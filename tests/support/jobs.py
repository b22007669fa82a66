"""Run jobs on a model, in this process or in another, and look at what they leave."""

import json
import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from pipeline.run import main

ROOT = Path(__file__).parents[2]


class Result:
    def __init__(self, folder, code=None):
        self.folder, self.code = Path(folder), code

    @property
    def rows(self):
        return pq.read_table(self.folder / "data").to_pylist()

    @property
    def parts(self):
        return {file.name: file.read_bytes() for file in sorted((self.folder / "data").iterdir())}

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_text())

    @property
    def stats(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("stats/part-*.json"))]

    @property
    def attempts(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("attempts/*.json"))]

    @property
    def files(self):
        """Every file's bytes and time of change."""
        files = filter(Path.is_file, self.folder.rglob("*"))
        return {str(file.relative_to(self.folder)): (file.read_bytes(), file.stat().st_mtime_ns) for file in files}

    def outputs(self):
        """The tokens of each (id, child, turn)."""
        return {(row["id"], row["child"], row["turn"]): row["token_ids"] for row in self.rows}


class Jobs:
    """Jobs are local, short and untracked unless their words say otherwise."""

    def __init__(self, model, scratch):
        self.model, self.scratch = model, Path(scratch)
        self._numbers = count()

    def write(self, rows):
        file = self.scratch / f"input-{next(self._numbers)}.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    def new_folder(self):
        return self.scratch / f"run-{next(self._numbers)}"

    def new_log(self):
        return self.scratch / f"log-{next(self._numbers)}"

    def words(self, rows, *words, folder):
        """`rows` is a list of them, or the address of a file."""
        return [
            f"model.name={self.model}",
            "dataset=file",
            f"dataset.path={self.write(rows) if isinstance(rows, list) else rows}",
            "sampling.max_tokens=24",
            "engine.device=cpu",
            "executor=local",
            "tracking=none",
            f"output.dir={folder}",
            *words,
        ]

    def run(self, rows, *words, folder=None, expect=0):
        folder = folder or self.new_folder()
        code = main(self.words(rows, *words, folder=folder))
        assert code == expect
        return Result(folder, code)

    def start(self, rows, *words, folder, env=None):
        return Driver(self.words(rows, *words, folder=folder), self.new_log(), env)


class Driver:
    """`python -m pipeline.run` in a process of its own. Leaving the `with` block ends it and all that it started."""

    def __init__(self, words, log, env=None, prefix=(), module="pipeline.run"):
        self.words, self._log, self._family = words, Path(log), set()
        with open(f"{log}.out", "w") as out, open(log, "w") as err:
            self.process = psutil.Popen(
                [*prefix, sys.executable, "-m", module, *words],
                cwd=self._log.parent,
                env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.process]:
            if alive(process):
                process.kill()
        self.wait()

    @property
    def ended(self):
        return self.process.poll() is not None

    @property
    def stderr(self):
        return self._log.read_text()

    @property
    def stdout(self):
        return Path(f"{self._log}.out").read_text()

    def family(self):
        """The processes that it has been seen to start, and that still run."""
        try:
            self._family.update(self.process.children(recursive=True))
        except psutil.NoSuchProcess:
            return list(filter(alive, self._family))
        return list(filter(alive, self._family))

    def until(self, condition, seconds=400):
        """Wait, while the driver runs, for something to be so."""

        def holds():
            ended = self.ended
            value = condition()
            assert value or not ended, self.stderr
            return value

        return wait_for(holds, seconds)

    def wait(self, seconds=180):
        return self.process.wait(seconds)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited for {seconds} s"
        time.sleep(0.03)
    return value


def questions(number, turns=1):
    """Rows that resemble each other."""
    topics = ["the sea", "a stone", "the north", "tea", "one hero", "these trees", "honest toast"]
    return [
        {"id": f"q{i}", "turns": [f"Tell me about {topics[i % 7]}, part {i}.", *["And then?"] * (turns - 1)]}
        for i in range(number)
    ]
