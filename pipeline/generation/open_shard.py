"""A shard between its reading and its commit."""

from __future__ import annotations

import hashlib
import time
import zlib
from collections import defaultdict, deque
from typing import Any

from pipeline.data.chat import Renderer
from pipeline.data.store.digest import record_sum
from pipeline.data.store.parts import encode_part
from pipeline.data.store.spool import read_shard
from pipeline.data.store.stats import ERRORS_NAMED, ShardStats, Tally
from pipeline.engine.request import Completion, Request
from pipeline.generation.conversation import CRASHED, Conversation, RequestKey, key_of
from pipeline.generation.task import JobSpec, ShardTask

_DRAFTS_SHOWN = 4  # completions of a shard whose drafted tokens are kept, for a report


class OpenShard:
    def __init__(self, task: ShardTask, spec: JobSpec, renderer: Renderer) -> None:
        """Read the shard's rows. This and `commit` wait for storage; nothing else here does."""
        self.task = task
        self._spec = spec
        first_row, samples, self._inputs = read_shard(spec.folder, task.shard)
        self._conversations = {
            row: Conversation(row, sample, spec.seed, spec.sampling, renderer, task.number)
            for row, sample in enumerate(samples, first_row)
            if task.trial_rows is None or row in task.trial_rows
        }
        self._waiting = deque(self._conversations.values())  # rows that have not begun
        self.size = sum(conversation.size for conversation in self._waiting)  # in completions, as are the next two
        self.unstarted = self.size
        self.finished = 0
        self._started = self._ended = 0.0  # Unix times of its first and its latest work
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._drafted: list[dict[str, Any]] = []

    @property
    def has_waiting_rows(self) -> bool:
        return bool(self._waiting)

    @property
    def in_flight(self) -> set[RequestKey]:
        return {key for conversation in self._conversations.values() for key in conversation.in_flight}

    def begin_row(self, numerics: str) -> list[Request]:
        """The first requests of the next row that waits."""
        self._note_time()
        conversation = self._waiting.popleft()
        requests = conversation.begin(crashed=conversation.row in self.task.crashed, numerics=numerics)
        self.unstarted -= conversation.size
        self.finished += len(conversation.records)  # errors, and copies from earlier runs
        return requests

    def proceed(self, completion: Completion) -> Request | None:
        """Record an answer, and return its child's next request, if there is one."""
        self._note_time()
        conversation = self._conversations[key_of(completion).row]
        if completion.error is None:
            self._count(completion, conversation.sample.category)
        before = len(conversation.records)
        request = conversation.proceed(completion)
        self.finished += len(conversation.records) - before
        return request

    def _note_time(self) -> None:
        self._ended = time.time()
        self._started = self._started or self._ended

    def _count(self, completion: Completion, category: str) -> None:
        key, stats = key_of(completion), completion.spec_stats
        self._tallies[category].count(
            len(completion.token_ids), stats.passes, stats.drafts, stats.draft_tokens, stats.accepted_per_position
        )
        places = [int(place) for place in stats.drafted]
        self._drafted.append({"row": key.row, "child": key.child, "turn": key.turn, "places": places})
        # Keep those with the lowest hashes, as a fair sample. The first to finish would be the shortest.
        self._drafted.sort(key=lambda one: zlib.crc32(b"%d %d %d" % (one["row"], one["child"], one["turn"])))
        del self._drafted[_DRAFTS_SHOWN:]

    def commit(self, worker: str) -> ShardStats | None:
        """Write the part, and then its stats. A trial writes nothing."""
        if self.task.trial_rows is not None:
            return None
        records = [record for conversation in self._conversations.values() for record in conversation.records]
        records.sort(key=lambda record: (record.row, record.child, record.turn))
        part = encode_part(records, self._inputs)
        errors = [(record.id, record.error) for record in records if record.error is not None]
        first_errors: dict[str, str] = {}
        for sample_id, error in errors:
            if len(first_errors) < ERRORS_NAMED:
                first_errors.setdefault(sample_id, error)
        stats = ShardStats(
            shard=self.task.shard,
            sha256=hashlib.sha256(part).hexdigest(),
            record_sum=f"{record_sum(records):x}",
            completions=len(records),
            errors=len(errors),
            crashed=sum(error == CRASHED for _, error in errors),
            first_errors=[[sample_id, error] for sample_id, error in first_errors.items()],
            prompt_tokens=sum(record.prompt_tokens for record in records),
            attempt=self._spec.attempt,
            worker=worker,
            started=self._started,
            ended=self._ended,
            tallies={category: vars(tally) for category, tally in self._tallies.items()},
            drafted=self._drafted,
            reused=sum(conversation.reused for conversation in self._conversations.values()),
        )
        self._spec.folder.commit(part, stats)
        return stats
