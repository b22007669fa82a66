"""The checks that need no model: files against their checksums, rows against the job, totals against the rows."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, product
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.checking.record_diff import completion_name
from pipeline.data.input_hash import InputHash
from pipeline.data.reading import Reading
from pipeline.data.sample import Sample
from pipeline.data.seeds import completion_seed
from pipeline.data.store.digest import digest, record_sum
from pipeline.data.store.manifest import FROM_PROTOCOL
from pipeline.data.store.parts import PARSED_COLUMNS, RECORD_COLUMNS, Record, part_schema
from pipeline.data.store.reader import Run
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import UsageError
from pipeline.generation.conversation import children_of

_ORDER = [(column, "ascending") for column in ("row", "child", "turn")]
_MAY_BE_NULL = ("logprobs", "top_logprobs", "error")


class StoredRow(NamedTuple):
    number: int
    sample: Sample  # derived again from the row's `input`
    keys: list[tuple[int, int]]  # each (child, turn) that the job asks of it
    records: dict[tuple[int, int], Record]  # those of them that are stored


class _Part(NamedTuple):
    records: pa.Table
    inputs: list[Any]  # of each record; those of one row share an object where they are equal
    input_type: pa.DataType


class Audit:
    """Reads a run once, one part at a time, and calls `report` with a line for each thing that is wrong."""

    def __init__(self, run: Run, report: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()  # of the stored rows, under the summary's names
        self._run, self._manifest, self._report = run, run.manifest, report
        self._reading = Reading(**run.manifest.reading)
        self._record_sum = 0
        self._input_hash: InputHash | None = None
        self._rows_read = 0
        self._completions_expected = 0  # that the job asks of those rows
        self._next_row = 0  # the row that should come next
        self._last_id: str | None = None

    @property
    def digest(self) -> str:
        return digest(self._record_sum)

    def rows(self) -> Iterator[StoredRow]:
        """The rows that can be recomputed. The audit is complete once all have been taken."""
        self._check_manifest()
        for shard in self._shards():
            if self._run.summary is None:  # gaps between parts are work still to do
                self._next_row, self._last_id = self._manifest.rows_of(shard).start, None
            yield from self._rows_of(shard)
        if self._run.summary is not None:
            self._advance_to(self._manifest.rows)
            self._check_summary(self._run.summary)
        self._check_input()

    def _check_manifest(self) -> None:
        """The settings that the job runs with must be those in its identity, from which the fingerprint comes."""
        manifest = self._manifest
        if json.loads((self._run.folder.root / "manifest.json").read()).get("fingerprint") != manifest.fingerprint:
            self._report("manifest.json: the fingerprint is not that of its identity and numerics")
        try:
            settings = SamplingParams().updated(manifest.sampling).as_json()
        except SamplingParamsError as error:
            raise UsageError(f"The manifest in {self._run.folder} cannot be followed: {error}") from None
        in_use = {f"sampling.{key}": value for key, value in settings.items()}
        in_use |= {"seed": manifest.seed, "input.rows": manifest.rows}
        in_use["model.template_args"] = manifest.model.get("template_args")
        # A later sampling key is on either side only if it is set, so its absence counts too.
        absent = {key: None for key in in_use if key.startswith("sampling.") and key not in manifest.identity}
        for key, stated in (manifest.identity | absent).items():
            from_dataset = stated == FROM_PROTOCOL and key.removeprefix("sampling.") not in manifest.sampling
            if in_use.get(key, None if key.startswith("sampling.") else stated) != stated and not from_dataset:
                self._report(f"manifest.json: {key} is {in_use.get(key)!r:.80}, but {stated!r:.80} in its identity")

    def _shards(self) -> list[int]:
        folder = self._run.folder
        shards = [shard for shard in folder.part_numbers() if shard < self._manifest.shards]
        own = {folder.part(shard).name for shard in shards}
        for name in (folder.root / "data").names():
            hidden = name.startswith((".", "_"))  # readers of Parquet folders pass over these
            part = re.fullmatch(r"part-([0-9]+)\.parquet", name)
            just_written = self._run.summary is None and part and int(part[1]) < self._manifest.shards
            if not (name in own or hidden or just_written):
                self._report(f"data/{name}: is no part of this job, but a reader of data/ would take it for one")
        return shards

    def _rows_of(self, shard: int) -> Iterator[StoredRow]:
        folder, numbers = self._run.folder, self._manifest.rows_of(shard)
        name, stats = f"data/{folder.part(shard).name}", folder.read_stats(shard)
        if stats is None and self._run.summary is not None:
            self._report(f"{name}: its file under stats/ is missing or damaged")
        elif stats is not None and not folder.part_is_intact(stats):
            self._report(f"{name}: does not match its checksum")
        part = self._part(shard, name)
        total = 0
        if part is not None:
            self._input_hash = self._input_hash or InputHash(part.input_type)
            stored = (Record(**row) for batch in part.records.to_batches(256) for row in batch.to_pylist())
            for number, group in groupby(zip(stored, part.inputs, strict=True), key=lambda pair: pair[0].row):
                records, inputs = map(list, zip(*group, strict=True))
                total += self._count(records)
                if number not in numbers:
                    self._report(f"id {records[0].id!r:.200}: row {number} does not belong in {name}")
                elif row := self._row(number, inputs, records):
                    yield row
            self._record_sum += total
            if stats is not None and digest(int(stats.record_sum, 16)) != digest(total):
                self._report(f"{name}: its rows do not give the share of the digest that stats/ has for it")
        self._advance_to(numbers.stop)

    def _part(self, shard: int, name: str) -> _Part | None:
        """In order, or None if it cannot be read."""
        try:
            table, inputs, input_type = part = _read_part(self._run, shard)
        except (UsageError, KeyError, ValueError, pa.ArrowException):
            self._report(f"{name}: cannot be read as a part")
            return None
        for column in RECORD_COLUMNS:
            if _has_null(table[column].drop_null() if column in _MAY_BE_NULL else table[column]):
                self._report(f"{name}: cannot be read as a part, as it has a null in `{column}`")
                return None
        order = pc.sort_indices(table, _ORDER)
        if order.to_pylist() == list(range(len(table))):
            return part
        self._report(f"{name}: its rows are out of order")
        return _Part(table.take(order), [inputs[position] for position in order.to_pylist()], input_type)

    def _count(self, records: list[Record]) -> int:
        for record in records:
            self.counts["completions"] += 1
            self.counts["errors"] += record.error is not None
            self.counts["unparsed"] += record.is_unparsed
            self.counts["prompt_tokens"] += record.prompt_tokens
            self.counts["output_tokens"] += len(record.token_ids)
        return record_sum(records)

    def _row(self, number: int, inputs: list[Any], records: list[Record]) -> StoredRow | None:
        self._advance_to(number)
        self._next_row, self._last_id = number + 1, records[0].id
        try:
            sample = self._reading.sample(number, inputs[0])
        except (UsageError, ValueError, TypeError, AttributeError, RecursionError):
            self._report(f"id {records[0].id!r:.200}: its `input` is not a row that this job could have read")
            return None
        assert self._input_hash is not None
        self._input_hash.add(sample, inputs[0])
        children = children_of(sample, self._manifest.sampling)
        row = StoredRow(number, sample, list(product(range(children), range(sample.answers))), {})
        self._rows_read += 1
        self._completions_expected += len(row.keys)
        for record, source in zip(records, inputs, strict=True):
            key = record.child, record.turn
            name = completion_name(sample.id, *key)
            if not (0 <= record.child < children and 0 <= record.turn < sample.answers):
                self._report(f"{name}: is stored, but the job has no such completion")
            elif key in row.records:
                self._report(f"{name}: is stored more than once")
            else:
                row.records[key] = record
                seed = completion_seed(self._manifest.seed, sample.id, sample.seed, *key)
                if record.id != sample.id:
                    self._report(f"{name}: is stored under the id {record.id!r:.200}")
                if record.seed != seed:
                    self._report(f"{name}: seed is {record.seed}, but should be {seed}")
                if not _same(source, inputs[0]):
                    self._report(f"{name}: its `input` is not that of the row's first completion")
        for key in row.keys:
            if key not in row.records:
                self._report(f"{completion_name(sample.id, *key)}: is missing")
        return row

    def _advance_to(self, number: int) -> None:
        """Report the rows that are missing before this one. An id from a column is lost with its row."""
        first, last = self._next_row, number - 1
        if first > last:
            return
        ids_are_numbers = self._reading.id_column is None
        noun = "id" if ids_are_numbers else "row"
        rows = f"{noun} {first}: is" if first == last else f"{noun}s {first} to {last}: are"
        after = "" if ids_are_numbers or self._last_id is None else f", after id {self._last_id!r:.200}"
        self._report(f"{rows} missing{after}")
        self._next_row, self._last_id = number, None

    def _check_summary(self, summary: dict[str, Any]) -> None:
        found = {key: self.counts[key] for key in ("completions", "errors", "prompt_tokens", "output_tokens")}
        if self._manifest.parses:
            found["unparsed"] = self.counts["unparsed"]
        if summary.get("reused"):  # copied tokens are not counted, and nothing says which they are
            del found["output_tokens"]
        for key, value in {"digest": self.digest, **found}.items():
            if summary.get(key) != value:
                self._report(f"summary.json: {key} is {summary.get(key)!r:.80}, but the rows give {value!r}")

    def _check_input(self) -> None:
        manifest = self._manifest
        if self._input_hash is None or self._rows_read < manifest.rows:
            return
        if self._input_hash.hexdigest() != manifest.identity.get("input.sha256"):
            self._report("manifest.json: input.sha256 is not the hash of the `input` column, as `reading` reads it")
        if (expected := self._completions_expected) != manifest.completions:
            self._report(f"manifest.json: completions is {manifest.completions}, but the rows ask for {expected}")


def _read_part(run: Run, shard: int) -> _Part:
    """A row group at a time, as a large `input` is stored again with each completion of its row."""
    groups: list[pa.Table] = []
    inputs: list[Any] = []
    last_row = input_type = None
    for group in run.row_groups(shard):
        input_type = group["input"].type
        schema = part_schema(input_type, parsed=run.manifest.parses)
        if set(PARSED_COLUMNS).intersection(group.column_names).difference(schema.names):
            raise ValueError("graders and exports would take these columns, which the job did not make")
        group = group.select(schema.names).cast(schema)
        group.validate(full=True)
        groups.append(group.drop_columns("input"))
        for row, stored in zip(group["row"].to_pylist(), group["input"], strict=True):
            value = stored.as_py()
            inputs.append(inputs[-1] if inputs and row == last_row and _same(value, inputs[-1]) else value)
            last_row = row
    return _Part(pa.concat_tables(groups), inputs, input_type)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other or repr(one) == repr(other))  # NaN is not equal to itself


def _has_null(values: pa.ChunkedArray) -> bool:
    if pa.types.is_list(values.type):
        return bool(values.null_count) or _has_null(pc.list_flatten(values))
    return bool(values.null_count) or (pa.types.is_struct(values.type) and any(map(_has_null, values.flatten())))
