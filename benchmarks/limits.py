"""How long input past each limit takes to be refused: `python -m benchmarks.limits`.

Each case is a dry run in this process, after one that imports the libraries. Its CPU time includes composing the
config, reading the file, and where the refusal needs it, loading the default model's tokenizer and making its
vocabulary for grammars. The two cases that pass show what that costs. Each figure is the least of three.
"""

from __future__ import annotations

import contextlib
import gc
import io
import json
import tempfile
import time
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import run
from pipeline.data.limits import MAX_NESTING, MAX_ROW_CHARS
from pipeline.engine.sampling.grammar import MAX_CHOICES, MAX_CONSTRAINT_CHARS
from pipeline.engine.sampling.params import MAX_CHILDREN

_PLAIN = {"prompt": "Hi"}


def _nested(levels: int, key: str = "a", **others: Any) -> Any:
    return reduce(lambda inner, _: {key: inner, **others}, range(levels), {"type": "null"})


def _cases(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each limit, with the words of a job that is past it."""

    def file(name: str, content: str) -> Path:
        (folder / name).write_text(content)
        return folder / name

    def row(**columns: Any) -> str:
        return f"dataset.path={file('row.jsonl', json.dumps(_PLAIN | columns))}"

    def table(**columns: Any) -> str:
        pq.write_table(pa.Table.from_pylist([_PLAIN | columns]), folder / "row.parquet")
        return f"dataset.path={folder / 'row.parquet'}"

    large = "a" * (MAX_ROW_CHARS + 1)
    yield "None", [row()]
    yield "None, with a constraint", [row(sampling={"regex": "a"})]
    yield "A row, in JSON", [row(a=large)]
    yield "A row, in CSV", ["dataset.path=" + str(file("row.csv", f"prompt,a\nHi,{large}"))]
    yield "A row, in a text file", [f"dataset.path={file('row.txt', large)}"]
    yield "A row, in Parquet", [table(a=large)]
    yield "Nesting in a JSON row", [row(a=_nested(MAX_NESTING))]
    yield "Nesting in JSON text in a cell", [row(prompt=None, messages="[" * 100_000 + "]" * 100_000)]
    yield "Nesting in Parquet", [table(a=_nested(MAX_NESTING))]
    yield "Digits of an integer", ["dataset.path=" + str(file("row.jsonl", f'{{"prompt": {"1" * 5000}}}'))]
    yield "A template's output", [row(), "dataset.template={% for i in range(99999) %}{{ prompt * 999 }}{% endfor %}"]
    yield "Nesting in a template", [row(), f"dataset.template={{{{ {'(' * 500}prompt{')' * 500} }}}}"]
    yield "A prompt of 15 MB", [row(prompt="Name a river. " * 1_100_000)]
    yield "A job file", [row(), f"job={file('job.yaml', large)}"]
    yield "Nesting in a job file", [row(), f"job={file('job.yaml', 'model.template_args: ' + '[' * 100_000)}"]
    yield "Nesting in a key's value", [row(), f"model.template_args={json.dumps(_nested(600))}"]
    yield "Nesting in the job's schema", [row(), f"sampling.json_schema={json.dumps(_nested(800, 'items'))}"]
    yield "A sweep", [row(), "--multirun", "seed=range(1000000)"]
    yield "A key's range", [row(), "output.shard_rows=1000001"]
    yield "`n`", [row(sampling={"n": MAX_CHILDREN + 1})]
    yield "Nesting in a schema", [row(sampling={"json_schema": json.dumps(_nested(300, "items", type="array"))})]
    properties = {f"p{number}": {"type": "null"} for number in range(1001)}
    yield "An object in a schema", [row(sampling={"json_schema": {"type": "object", "properties": properties}})]
    yield "`minItems` in a schema", [row(sampling={"json_schema": {"type": "array", "minItems": 100_001}})]
    branches = [{"type": "array", "items": {"const": number}} for number in range(20_000)]
    yield "A whole schema", [row(sampling={"json_schema": {"anyOf": branches}})]
    yield "Nesting in a regex", [row(sampling={"regex": "(" * 251 + "a" + ")" * 251})]
    yield "A constraint's length", [row(sampling={"regex": "a|" * MAX_CONSTRAINT_CHARS})]
    yield "Choices", [row(sampling={"choices": list(map(str, range(2 * MAX_CHOICES)))})]
    yield "A compiled grammar", [row(sampling={"choices": list(map(str, range(MAX_CHOICES)))})]


def _dry_run(words: list[str]) -> tuple[float, int, str]:
    """Its CPU seconds, its exit code, and the line that gives the cause."""
    gc.collect()  # of the case before
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        code = run.main(["dataset=file", "dry_run=true", *words])
    causes = [line.strip() for line in output.getvalue().splitlines() if line.startswith(("Error:", "  id "))]
    return time.process_time() - began, code, "".join(causes[:1])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _dry_run(next(_cases(Path(scratch)))[1])
        print("| Limit | CPU seconds | Exit code | Message |\n|---|--:|--:|---|")
        for name, words in _cases(Path(scratch)):
            seconds, code, cause = min(_dry_run(words) for _ in range(3))
            print(f"| {name} | {seconds:.2f} | {code} | {cause.replace(f'{scratch}/', ''):.200} |", flush=True)


if __name__ == "__main__":
    main()
