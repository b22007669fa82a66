"""A shard between its reading and its commit."""

from __future__ import annotations

import hashlib
import time
import zlib
from collections import defaultdict, deque
from typing import Any

from pipeline.data.store.digest import record_sum
from pipeline.data.store.parts import encode_part
from pipeline.data.store.spool import read_shard
from pipeline.data.store.stats import ERRORS_NAMED, ShardStats, Tally
from pipeline.engine.request import Completion
from pipeline.generation.conversation import CRASHED, Conversation, RequestKey
from pipeline.generation.task import JobSpec, ShardTask

_DRAFTS_SHOWN = 4  # completions of a shard whose drafted tokens are kept, for a report


class OpenShard:
    def __init__(self, task: ShardTask, plan: JobSpec) -> None:
        """Read the shard's rows. This and `commit` wait for storage; nothing else here does."""
        self.task = task
        self._plan = plan
        first_row, samples, self._inputs = read_shard(plan.folder, task.shard)
        self.conversations = {
            row: Conversation(task.number, row, sample, plan.seed, plan.sampling)
            for row, sample in enumerate(samples, first_row)
            if task.trial is None or row in task.trial
        }
        self.waiting = deque(self.conversations)  # rows that have not begun
        self.size = sum(conversation.size for conversation in self.conversations.values())
        self.begun = 0  # completions of the rows that have
        self.finished = 0
        self.started = self.ended = 0.0
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._drafted: list[dict[str, Any]] = []

    def note_time(self) -> None:
        self.ended = time.time()
        self.started = self.started or self.ended

    def count(self, key: RequestKey, completion: Completion) -> None:
        if completion.error is not None:
            return
        spec_stats = completion.spec_stats
        self._tallies[self.conversations[key.row].sample.category].count(
            len(completion.token_ids),
            spec_stats.passes,
            spec_stats.drafts,
            spec_stats.draft_tokens,
            spec_stats.accepted_per_position,
        )
        places = [int(place) for place in spec_stats.drafted]
        self._drafted.append({"row": key.row, "child": key.child, "turn": key.turn, "places": places})
        self._drafted.sort(key=lambda one: zlib.crc32(b"%d %d %d" % (one["row"], one["child"], one["turn"])))
        del self._drafted[_DRAFTS_SHOWN:]  # a fair sample: the first to finish would be the shortest

    def commit(self, worker: str) -> ShardStats | None:
        """Write the part, and then its figures. A trial writes nothing."""
        if self.task.trial is not None:
            return None
        records = [record for conversation in self.conversations.values() for record in conversation.records]
        records.sort(key=lambda record: (record.row, record.child, record.turn))
        part = encode_part(records, self._inputs)
        errors = [(record.id, record.error) for record in records if record.error is not None]
        first_errors: dict[str, str] = {}
        for name, error in errors:
            if len(first_errors) < ERRORS_NAMED:
                first_errors.setdefault(name, error)
        stats = ShardStats(
            shard=self.task.shard,
            sha256=hashlib.sha256(part).hexdigest(),
            record_sum=f"{record_sum(records):x}",
            completions=len(records),
            errors=len(errors),
            crashed=sum(error == CRASHED for _, error in errors),
            first_errors=[list(named) for named in first_errors.items()],
            prompt_tokens=sum(record.prompt_tokens for record in records),
            attempt=self._plan.attempt,
            worker=worker,
            started=self.started,
            ended=self.ended,
            tallies={category: vars(tally) for category, tally in self._tallies.items()},
            drafted=self._drafted,
            reused=sum(conversation.reused for conversation in self.conversations.values()),
        )
        self._plan.folder.commit(part, stats)
        return stats
