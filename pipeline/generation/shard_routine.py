"""The shard routine: read, generate, commit. Every executor runs this, and it needs no Ray."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

from pipeline.data.chat import Renderer
from pipeline.data.store.saved import SavedCompletions
from pipeline.data.store.stats import ShardStats
from pipeline.engine.request import Completion
from pipeline.generation.conversation import key_of, numerics_key
from pipeline.generation.open_shard import OpenShard
from pipeline.generation.parsing.parser import ResponseParser
from pipeline.generation.task import JobSpec, ShardTask
from pipeline.model.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine

log = logging.getLogger(__name__)

_STORAGE_THREADS = 4
_STORAGE_WAIT_S = 0.05
_SAVE_CHECK_S = 0.1
_DELETE_WAIT_S = 2.0


class ShardRoutine:
    """Keeps one engine's batch full from several shards at once. Other threads do the reading and the writing.

    A task moves from `_reading` through `_open` and `_writing` to `done`, each of which is keyed by its number.
    While it is open, its finished completions are saved every few seconds, however long a step takes.
    """

    def __init__(self, spec: JobSpec, engine: Engine, tokenizer: Tokenizer, worker: str) -> None:
        self._spec, self._engine, self._worker = spec, engine, worker
        self._renderer = Renderer(tokenizer, spec.model.template_args, spec.rules, engine.context)
        self._parser = ResponseParser(tokenizer, spec.model.template_args, spec.rules) if spec.parse else None
        self._numerics = numerics_key(engine.numerics, engine.probe)
        self._lookahead = max(engine.room // 2, 1)  # completions kept ready beyond the batch, to cover a read
        self._storage = ThreadPoolExecutor(_STORAGE_THREADS, thread_name_prefix="storage")
        self._prompts = ThreadPoolExecutor(1, thread_name_prefix="prompts")
        self._saved = SavedCompletions(spec.folder, spec.run_id)
        self._assigned: set[int] = set()
        self._reading: dict[int, Future[OpenShard]] = {}
        self._open: dict[int, OpenShard] = {}
        self._writing: dict[int, tuple[int, Future[ShardStats | None]]] = {}  # with the shard's size
        self._deleting: list[Future[None]] = []
        self.done: dict[int, ShardStats | None] = {}
        self.answered = False  # one of its shards has held a completion without an error
        self._closed = threading.Event()
        self._save_failure: Exception | None = None
        threading.Thread(target=self._save_until_closed, name="saver", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._reading or self._open or self._writing)

    @property
    def demand(self) -> int:
        """How many more completions it should be given now."""
        if self._reading:
            return 0
        unstarted = sum(shard.unstarted for shard in self._open.values())
        return max(self._engine.room + self._lookahead - unstarted, 0)

    @property
    def completions(self) -> dict[int, int]:
        """How many are finished, for each task that is not done."""
        writing = {number: size for number, (size, _) in self._writing.items()}
        return writing | {number: shard.finished for number, shard in self._open.items()}

    @property
    def advanced(self) -> frozenset[int]:
        """The open tasks that have saved a completion of their own."""
        return frozenset(number for number, shard in self._open.items() if shard.advanced)

    def run(self, shards: Iterable[int]) -> list[ShardStats]:
        """Make these shards of the spool, with no driver."""
        self.assign([ShardTask(shard, shard) for shard in shards])
        while self.busy:
            self.step()
        return [stats for _, stats in sorted(self.done.items()) if stats]

    def assign(self, tasks: Iterable[ShardTask]) -> None:
        """Work on these tasks, in order, and drop all others."""
        wanted = {task.number: task for task in tasks}
        for number in self._assigned - wanted.keys():
            self._reading.pop(number, None)
            stats = self.done.pop(number, None)
            if stats and not stats.crashed:
                self._delete_pieces(stats.shard)
            if shard := self._open.pop(number, None):
                self._engine.cancel(shard.in_flight)
        for number, task in wanted.items():
            if number not in self._assigned:
                self._reading[number] = self._storage.submit(
                    OpenShard, task, self._spec, self._renderer, self._parser, self._prompts
                )
        self._assigned = set(wanted)

    def step(self) -> None:
        """One step of the engine; or, if it has nothing to do, a short wait for storage."""
        self._poll_storage()
        self._fill_batch()
        if not self._engine.idle:
            for completion in self._engine.step():
                self._receive(completion)
        elif not self._open:
            next_read = list(self._reading.values())[:1]
            writes: list[Future[Any]] = [write for _, write in self._writing.values()]
            wait(next_read + writes, timeout=_STORAGE_WAIT_S, return_when=FIRST_COMPLETED)

    def close(self, timeout_s: float | None = None) -> None:
        """Save all that has finished, and let the writes end. Another thread may call this during a step."""
        self._closed.set()
        for read in list(self._reading.values()):
            read.cancel()
        writes: list[Future[Any]] = [self._storage.submit(shard.save) for shard in list(self._open.values())]
        writes += [write for _, write in list(self._writing.values())]
        self._storage.shutdown(wait=False)
        self._prompts.shutdown(wait=False)  # a read that is under way then fails, and its result is never asked for
        ended, late = wait(writes, timeout_s)
        failures = [write.exception() for write in ended if write.exception()]
        if failures or late:
            log.warning("Not all finished completions are saved. %s", failures[0] if failures else "Storage is slow.")
        else:
            wait(self._deleting, _DELETE_WAIT_S)

    def _delete_pieces(self, shard: int) -> None:
        """Not before the driver knows of the part: until then it may give the shard to another worker.

        What this fails to delete goes at the end of the run.
        """
        unfinished = [delete for delete in self._deleting if not delete.done()]
        self._deleting = [*unfinished, self._storage.submit(self._saved.delete, shard)]

    def _save_until_closed(self) -> None:
        try:
            while not self._closed.wait(_SAVE_CHECK_S):
                for shard in list(self._open.values()):
                    if shard.save_due:
                        shard.save()
        except Exception as failure:
            self._save_failure = failure

    def _poll_storage(self) -> None:
        if self._save_failure:
            raise self._save_failure
        for number, read in list(self._reading.items()):
            if not read.done():
                break  # shards open in the order of their tasks
            self._open[number] = self._reading.pop(number).result()
        for number, (_, write) in list(self._writing.items()):
            if write.done():
                del self._writing[number]
                stats = write.result()  # raises if the write failed, even for a task that was dropped
                if number in self._assigned:
                    self.done[number] = stats

    def _fill_batch(self) -> None:
        for shard in list(self._open.values()):
            while self._engine.room > 0 and (request := shard.start_child(self._numerics)):
                self._engine.submit(request)
            self._commit_if_complete(shard)

    def _receive(self, completion: Completion) -> None:
        shard = self._open[key_of(completion).task]
        if request := shard.proceed(completion):
            self._engine.submit(request, urgent=True)  # while its earlier turns are still in the prefix cache
        self._commit_if_complete(shard)

    def _commit_if_complete(self, shard: OpenShard) -> None:
        self.answered |= shard.answered
        if shard.complete:
            self._writing[shard.task.number] = shard.finished, self._storage.submit(shard.commit, self._worker)
            del self._open[shard.task.number]  # in this order, so that `close` finds it in one or the other
