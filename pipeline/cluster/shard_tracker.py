"""Which worker holds which shard, and what follows when one dies. It does no I/O and reads no clock.

A shard whose worker died runs alone next. If it dies alone too, pieces of it run as trials, then pieces of the pieces
that die, down to one row. A row that dies twice on its own is `crashed`, and the shard is made without it.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from pipeline.errors import JobError
from pipeline.generation.task import ShardTask

_PIECES = 32
_DEATHS_OF_A_ROW = 2
_FRUITLESS_SEARCHES = 3  # after which the cause is not a row
_CRASHES_WITHOUT_SUCCESS = 3  # likewise
_BACKUP_AFTER_S = 2.0
_BACKUP_AFTER_SHARDS = 1.5  # times the mean time of a shard


@dataclass
class _Suspect:
    """A shard that a worker held when it died."""

    crashed: set[int] = field(default_factory=set)
    deaths: Counter[int] = field(default_factory=Counter)  # of rows on their own
    trials: int = 0  # not yet passed or settled
    fruitless: int = 0  # searches since the last row was found


class ShardTracker:
    def __init__(self, pending: Iterable[int], rows_of: Callable[[int], range], *, proven: bool = False) -> None:
        """`proven`: some row of this job has been generated before."""
        self._queue = deque(pending)
        self.unfinished = set(self._queue)
        self._rows_of, self._proven = rows_of, proven
        self._alone: deque[tuple[int, range | None]] = deque()  # shards and trials that wait for an idle worker
        self._held: defaultdict[str, dict[int, ShardTask]] = defaultdict(dict)
        self._holders: dict[
            int, dict[str, tuple[ShardTask, float]]
        ] = {}  # of whole shards, oldest first, and since when
        self._suspects: dict[int, _Suspect] = {}
        self._numbers = count()
        self._timed, self._seconds = 0, 0.0

    def tasks(self, worker: str) -> tuple[ShardTask, ...]:
        return tuple(self._held[worker].values())

    def grant(self, worker: str, shards: int, workers: int, now: float) -> bool:
        """Give a worker up to `shards` more, within its fair share among `workers`. Says whether it got any."""
        held = self._held[worker]
        before = len(held)
        if not held and self._alone:
            shard, trial = self._alone.popleft()
            self._give(worker, now, shard, trial, alone=True)
        elif self._queue and not any(task.alone for task in held.values()):
            fair = -(-len(self.unfinished) // workers)
            for _ in range(min(shards, fair - before, len(self._queue))):
                self._give(worker, now, self._queue.popleft())
        elif not held and (straggler := self._straggler(now)) is not None:
            self._give(worker, now, straggler)
        return len(held) > before

    def complete(self, worker: str, number: int, now: float) -> tuple[bool, list[str]]:
        """A task is done. Says whether that finished a shard, and names the workers that no longer hold something."""
        task = self._held[worker].pop(number, None)
        if task is None:
            return False, []
        self._proven = True
        if task.trial is not None:
            self._settle(task.shard)
            return False, [worker]
        holders = self._holders.pop(task.shard)
        self._timed += 1
        self._seconds += now - holders[worker][1]
        for holder, (copy, _) in holders.items():
            self._held[holder].pop(copy.number, None)
        self.unfinished.remove(task.shard)
        self._suspects.pop(task.shard, None)
        return True, list(holders)

    def release(self, worker: str, *, blame: bool) -> list[int]:
        """Take back a lost worker's tasks. Returns the rows that this shows to be `crashed`."""
        found = []
        for task in reversed(self._held.pop(worker, {}).values()):
            shard = task.shard
            if task.trial is not None:
                if blame:
                    found += self._narrow(shard, task.trial)
                else:
                    self._alone.appendleft((shard, task.trial))
                continue
            del self._holders[shard][worker]
            if blame:
                self._suspects.setdefault(shard, _Suspect())
            if self._holders[shard]:
                continue
            del self._holders[shard]
            if blame and task.alone:
                self._search(shard)
            elif shard in self._suspects:
                self._alone.appendleft((shard, None))
            else:
                self._queue.appendleft(shard)
        return found

    def _give(self, worker: str, now: float, shard: int, trial: range | None = None, *, alone: bool = False) -> None:
        crashed = frozenset(self._suspects[shard].crashed if shard in self._suspects else ())
        task = ShardTask(next(self._numbers), shard, crashed, trial, alone)
        self._held[worker][task.number] = task
        if trial is None:
            self._holders.setdefault(shard, {})[worker] = task, now

    def _straggler(self, now: float) -> int | None:
        """The shard that has been held the longest, if that is unusually long and nobody has a copy of it."""
        late = now - max(_BACKUP_AFTER_S, _BACKUP_AFTER_SHARDS * self._seconds / max(self._timed, 1))
        for shard, holders in self._holders.items():
            if len(holders) == 1 and shard not in self._suspects:
                return shard if next(iter(holders.values()))[1] <= late else None
        return None

    def _search(self, shard: int) -> None:
        suspect, rows = self._suspects[shard], self._rows_of(shard)
        suspect.fruitless += 1
        if suspect.fruitless > _FRUITLESS_SEARCHES:
            raise JobError(
                f"Workers keep dying on rows {rows[0]} to {rows[-1]} together, but on none of them alone. See the "
                "causes above; if memory is short, lower engine.max_sequences or engine.kv_cache_gb."
            )
        self._split(shard, rows)

    def _split(self, shard: int, rows: range) -> None:
        size = -(-len(rows) // _PIECES)
        pieces = [(shard, rows[start : start + size]) for start in range(0, len(rows), size)]
        self._suspects[shard].trials += len(pieces)
        self._alone.extendleft(reversed(pieces))

    def _narrow(self, shard: int, rows: range) -> list[int]:
        suspect = self._suspects[shard]
        found = []
        if len(rows) == 1:
            suspect.deaths[rows[0]] += 1
        if len(rows) > 1 or suspect.deaths[rows[0]] < _DEATHS_OF_A_ROW:
            self._split(shard, rows)
        elif rows[0] in suspect.crashed:
            raise JobError(f"Workers keep dying on row {rows[0]}, even when it is not run. See the causes above.")
        else:
            found.append(rows[0])
            suspect.crashed.add(rows[0])
            suspect.fruitless = 0
            crashes = sum(len(other.crashed) for other in self._suspects.values())
            if not self._proven and crashes >= _CRASHES_WITHOUT_SUCCESS:
                raise JobError("Workers die on every row that they try, so no row is at fault. See the causes above.")
        self._settle(shard)
        return found

    def _settle(self, shard: int) -> None:
        self._suspects[shard].trials -= 1
        if not self._suspects[shard].trials:
            self._alone.appendleft((shard, None))
