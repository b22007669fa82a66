"""The shard routine: read, generate, commit. Every executor runs this, and it needs no Ray."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, cast

from pipeline.data.chat import Renderer
from pipeline.data.store.stats import ShardStats
from pipeline.engine.request import Completion
from pipeline.generation.conversation import RequestKey
from pipeline.generation.open_shard import OpenShard
from pipeline.generation.task import JobSpec, ShardTask
from pipeline.model.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine


class ShardRoutine:
    """Keeps one engine's batch full from several shards at once. Other threads do the reading and the writing."""

    def __init__(self, plan: JobSpec, engine: Engine, tokenizer: Tokenizer, worker: str) -> None:
        self.done: dict[int, ShardStats | None] = {}  # by task
        self._plan, self._engine, self._worker = plan, engine, worker
        self._renderer = Renderer(tokenizer, plan.model.template_args)
        self._lookahead = max(engine.room // 2, 1)  # completions kept ready beyond the batch, to cover a read
        self._storage = ThreadPoolExecutor(4, thread_name_prefix="storage")
        self._held: set[int] = set()
        self._reading: deque[tuple[int, Future[OpenShard]]] = deque()
        self._open: dict[int, OpenShard] = {}
        self._writing: dict[int, tuple[int, Future[ShardStats | None]]] = {}  # with the shard's size

    @property
    def busy(self) -> bool:
        return bool(self._reading or self._open or self._writing)

    @property
    def wants(self) -> int:
        """How many more completions it should be given now."""
        if self._reading:
            return 0
        ready = sum(shard.size - shard.begun for shard in self._open.values())
        return max(self._engine.room + self._lookahead - ready, 0)

    @property
    def completions(self) -> dict[int, int]:
        """How many are finished, for each task that is not done."""
        writing = {number: size for number, (size, _) in self._writing.items()}
        return writing | {number: shard.finished for number, shard in self._open.items()}

    def run(self, shards: Iterable[int]) -> list[ShardStats]:
        """Make these shards of the spool, with no driver."""
        self.hold([ShardTask(shard, shard) for shard in shards])
        while self.busy:
            self.advance()
        return [stats for _, stats in sorted(self.done.items()) if stats]

    def hold(self, tasks: Iterable[ShardTask]) -> None:
        """Work on these tasks, in order, and drop all others."""
        wanted = {task.number: task for task in tasks}
        for number in self._held - wanted.keys():
            self.done.pop(number, None)
            if shard := self._open.pop(number, None):
                self._engine.cancel({key for talk in shard.conversations.values() for key in talk.in_flight})
        self._reading = deque(entry for entry in self._reading if entry[0] in wanted)
        for number, task in wanted.items():
            if number not in self._held:
                self._reading.append((number, self._storage.submit(OpenShard, task, self._plan)))
        self._held = set(wanted)

    def advance(self) -> None:
        """One step of the engine; or, if it has nothing to do, a short wait for storage."""
        self._collect()
        self._feed()
        if not self._engine.idle:
            for completion in self._engine.step():
                self._receive(completion)
        elif not self._open:
            futures: list[Future[Any]] = [future for _, future in self._writing.values()]
            if self._reading:
                futures.append(self._reading[0][1])
            wait(futures, timeout=0.05, return_when=FIRST_COMPLETED)

    def close(self) -> None:
        """Let the writes that have begun end."""
        self._storage.shutdown(cancel_futures=True)

    def _collect(self) -> None:
        while self._reading and self._reading[0][1].done():
            number, read = self._reading.popleft()
            self._open[number] = read.result()
        for number in [number for number, (_, write) in self._writing.items() if write.done()]:
            stats = self._writing.pop(number)[1].result()
            if number in self._held:
                self.done[number] = stats

    def _feed(self) -> None:
        for shard in list(self._open.values()):
            while shard.waiting:
                if self._engine.room <= 0:
                    return
                row = shard.waiting.popleft()
                conversation = shard.conversations[row]
                shard.begun += conversation.size
                shard.note_time()
                numerics = self._engine.numerics, self._engine.probe
                for request in conversation.begin(self._renderer, crashed=row in shard.task.crashed, numerics=numerics):
                    self._engine.submit(request)
                self._credit(shard, len(conversation.records))

    def _receive(self, completion: Completion) -> None:
        key = cast(RequestKey, completion.key)
        shard = self._open[cast(int, key.task)]
        conversation = shard.conversations[key.row]
        before = len(conversation.records)
        shard.note_time()
        shard.count(key, completion)
        if request := conversation.proceed(key, completion, self._renderer):
            self._engine.submit(request, urgent=True)
        self._credit(shard, len(conversation.records) - before)

    def _credit(self, shard: OpenShard, completions: int) -> None:
        shard.finished += completions
        if shard.finished == shard.size:
            del self._open[shard.task.number]
            self._writing[shard.task.number] = shard.size, self._storage.submit(shard.commit, self._worker)
