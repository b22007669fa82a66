"""A shard between its reading and its commit."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cache, partial

import pyarrow as pa

from pipeline.data.chat import Renderer
from pipeline.data.store.parts import PARSED_COLUMNS, write_part
from pipeline.data.store.saved import SavedCompletions
from pipeline.data.store.scratch import scratch_file, scratch_space
from pipeline.data.store.spool import read_shard
from pipeline.data.store.stats import ShardStats
from pipeline.engine.request import Completion, Request
from pipeline.generation.conversation import CRASHED, Conversation, RequestKey, key_of, text_for_next_turn
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.generation.prompt_prefetch import PrefetchQueue
from pipeline.generation.record_buffer import RecordBuffer, RecordKey, Span
from pipeline.generation.row_order import by_shared_prefix
from pipeline.generation.shard_figures import ShardFigures
from pipeline.generation.task import JobSpec, ShardTask


class OpenShard:
    def __init__(
        self, task: ShardTask, spec: JobSpec, renderer: Renderer, parser: ResponseParser | None, prompt_thread: Executor
    ) -> None:
        """Read the shard's rows, and what is saved of it. Only this, `save` and `commit` wait for storage."""
        self.task = task
        self._spec = spec
        self._first_row, samples, self._inputs = read_shard(spec.folder, task.shard)
        self._conversations = {
            row: Conversation(
                row, sample, spec.seed, spec.sampling, renderer, task.number, crashed=row in task.crashed, parser=parser
            )
            for row, sample in enumerate(samples, self._first_row)
            if task.trial_rows is None or row in task.trial_rows
        }
        self._waiting = PrefetchQueue(by_shared_prefix(self._conversations.values()), prompt_thread)
        self._waiting_size = sum(conversation.size for conversation in self._conversations.values())
        self._ready: deque[Request] = deque()  # of the latest row to begin: its children that have not started
        self._running = 0  # children in the engine
        self._generated = False  # it has a completion from this engine
        self.advanced = False  # and has saved one
        self._started = self._ended = 0.0  # Unix times of its first and its latest work
        self._storing = threading.RLock()  # one save or commit at a time
        self._records = RecordBuffer(parsed=spec.parse)
        self._saved_turns: dict[RecordKey, tuple[str, str | None]] = {}  # text and error of those that another follows
        self._saved = SavedCompletions(spec.folder, spec.run_id)
        for piece in self._saved.pieces(task.shard):
            self._restore(piece)

    @property
    def unstarted(self) -> int:
        """In completions."""
        return self._waiting_size + len(self._ready)

    @property
    def finished(self) -> int:
        """In completions, with those that were saved before."""
        return len(self._records)

    @property
    def complete(self) -> bool:
        return not (self._waiting or self._ready or self._running)

    @property
    def answered(self) -> bool:
        """Whether it holds a completion without an error."""
        return self._records.has_answer

    @property
    def save_due(self) -> bool:
        return self._records.save_due

    @property
    def in_flight(self) -> set[RequestKey]:
        return {key for conversation in self._conversations.values() for key in conversation.in_flight}

    def start_child(self, numerics: str) -> Request | None:
        """The first request of the next child that needs one. None if all have started."""
        while self._ready or self._waiting:
            self._note_time()
            if not self._ready:
                self._begin_row(numerics)
            elif request := self._skip_saved(self._ready.popleft()):
                self._running += 1
                return request
        return None

    def proceed(self, completion: Completion) -> Request | None:
        """Record an answer, and return its child's next request, if there is one."""
        self._note_time()
        request = self._skip_saved(self._close_turn(completion))
        self._generated = True
        if request is None:
            self._running -= 1
        return request

    def save(self) -> None:
        """Put the records that have finished since the last save into the run folder."""
        with self._storing:
            generated = self._generated
            self._records.cut_piece(self._span, partial(self._saved.add, self.task.shard))
            self.advanced = generated

    def commit(self, worker: str) -> ShardStats | None:
        """Write the part, and then its stats. A trial only saves its records."""
        with self._storing:
            is_trial = self.task.trial_rows is not None
            # Only a short shard goes unsaved. A long one's part may take longer to write than a stop waits.
            if is_trial or self.task.crashed or self._records.has_pieces:
                self.save()
            else:
                self._records.cut_piece(self._span)
            stats = None if is_trial else self._write_part(worker)
            self._records.close()
            return stats

    @property
    def _span(self) -> Span:
        return Span(self._spec.attempt, self._started, self._ended)

    def _note_time(self) -> None:
        self._ended = time.time()
        self._started = self._started or self._ended

    def _restore(self, piece: bytes) -> None:
        """A row is crashed as a whole, and only if this attempt has found it so."""
        table = self._records.restore(piece, lambda row, error: row not in self.task.crashed and error != CRASHED)
        columns = ["row", "child", "turn", "text", "error", *(PARSED_COLUMNS if self._spec.parse else ())]
        for saved in table.select(columns).to_pylist():
            conversation = self._conversations.get(saved["row"])
            if conversation and saved["turn"] + 1 < conversation.sample.answers:
                self._saved_turns[saved["row"], saved["child"], saved["turn"]] = (
                    text_for_next_turn(saved),
                    saved["error"],
                )

    def _begin_row(self, numerics: str) -> None:
        conversation = self._waiting.pop()
        self._waiting_size -= conversation.size
        self._ready.extend(conversation.begin(numerics))
        self._collect_records(conversation, None)  # errors, and copies from earlier runs

    def _skip_saved(self, request: Request | None) -> Request | None:
        """Take the child through its saved turns, from this request on, and return the first request that is new."""
        while request is not None:
            key = key_of(request)
            if (key.row, key.child, key.turn) not in self._records:
                break
            # The record is there already. The conversation needs only what its next prompt is made from.
            text, error = self._saved_turns.pop((key.row, key.child, key.turn), ("", None))
            request = self._close_turn(Completion(key, "stop", text=text, error=error))
        return request

    def _close_turn(self, completion: Completion) -> Request | None:
        conversation = self._conversations[key_of(completion).row]
        request = conversation.proceed(completion)
        self._collect_records(conversation, completion)
        return request

    def _collect_records(self, conversation: Conversation, generated: Completion | None) -> None:
        """Move its new records to the buffer. The first is that of the `generated` completion, if there is one."""
        spec_stats = generated.spec_stats if generated and generated.error is None else None
        for record in conversation.records:
            self._records.add(record, spec_stats)
            spec_stats = None
        conversation.records.clear()

    def _write_part(self, worker: str) -> ShardStats:
        figures = ShardFigures({row: conversation.sample.category for row, conversation in self._conversations.items()})

        @cache
        def input_bytes(row: int) -> int:
            return int(self._inputs.slice(row - self._first_row, 1).nbytes)

        def groups() -> Iterator[pa.Table]:
            for group in self._records.sorted_groups(input_bytes, self._spec.rules.row_group_bytes):
                figures.count(group)
                yield group

        with scratch_file() as part:
            with scratch_space():
                write_part(part, groups(), self._inputs, self._first_row, parsed=self._spec.parse)
                part.seek(0)
            stats = ShardStats(
                shard=self.task.shard,
                sha256=hashlib.file_digest(part, "sha256").hexdigest(),  # type: ignore[call-overload]
                attempt=self._spec.attempt,
                worker=worker,
                started=self._started,
                ended=self._ended,
                earlier_spans=[list(span) for span in self._records.earlier_spans],
                parses=self._spec.parse,
                **figures.fields(),
            )
            self._spec.folder.commit(part, stats)
        return stats
