"""Which worker has which shard, and what follows when one dies. It does no I/O and reads no clock.

A shard whose worker died runs isolated next. If it dies then too, pieces of it run as trials, then pieces of the pieces
that die, down to one row. A row that dies twice on its own is `crashed`, and the shard is made without it.
No row is stored as `crashed` until some row has been answered: before that, the cause may be the workers themselves.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pipeline.errors import JobError
from pipeline.generation.task import ShardTask

_PIECES = 32
_DEATHS_OF_A_ROW = 2
# Past either of these, the cause is not a row, and the job stops.
_MAX_FRUITLESS_SEARCHES = 3
_MAX_CRASHES_WITHOUT_SUCCESS = 3
# A shard gets a backup copy once it has run for longer than both of these.
_BACKUP_AFTER_S = 2.0
_BACKUP_AFTER_SHARDS = 1.5  # times the mean time of a shard


class _Copy(NamedTuple):
    """One worker's run of a whole shard."""

    task: int
    started: float


@dataclass
class _Suspect:
    """A shard that a worker had when it died."""

    crashed: set[int] = field(default_factory=set)  # rows
    deaths: Counter[int] = field(default_factory=Counter)  # by row, when it ran on its own
    open_trials: int = 0
    fruitless_searches: int = 0  # since the last crashed row was found


class ShardTracker:
    def __init__(
        self,
        pending: Iterable[int],
        rows_of: Callable[[int], range],
        *,
        any_success: bool = False,
        backups: bool = True,
    ) -> None:
        """`any_success`: some row of this job has been generated before. `backups`: a shard may run twice at once."""
        self._backups = backups
        self._queue = deque(pending)
        self.unfinished = set(self._queue)
        self._rows_of, self._any_success = rows_of, any_success
        self._isolated_queue: deque[tuple[int, range | None]] = deque()  # shards and trials, for idle workers
        self._tasks: defaultdict[str, dict[int, ShardTask]] = defaultdict(dict)  # by worker and number
        self._copies: dict[int, dict[str, _Copy]] = {}  # by shard and worker, the oldest first
        self._suspects: dict[int, _Suspect] = {}
        self._held: list[int] = []  # shards with crashed rows, which wait for the job's first answer
        self._task_numbers = count()
        self._finished_shards, self._shard_seconds = 0, 0.0

    def tasks(self, worker: str) -> tuple[ShardTask, ...]:
        return tuple(self._tasks[worker].values())

    def assign(self, worker: str, shards: int, workers: int, now: float) -> bool:
        """Give a worker up to `shards` more, within its fair share among `workers`. Says whether it got any."""
        tasks = self.tasks(worker)
        if not tasks and self._isolated_queue:
            shard, trial_rows = self._isolated_queue.popleft()
            self._add_task(worker, now, shard, trial_rows, isolated=True)
        elif self._queue and not any(task.isolated for task in tasks):
            fair_share = math.ceil(len(self.unfinished) / workers)
            for _ in range(min(shards, fair_share - len(tasks), len(self._queue))):
                self._add_task(worker, now, self._queue.popleft())
        elif not tasks and self._backups and (straggler := self._straggler(now)) is not None:
            self._add_task(worker, now, straggler)
        return len(self._tasks[worker]) > len(tasks)

    def note_success(self) -> None:
        """Some row of this job has been answered."""
        self._any_success = True
        self._isolated_queue.extend((shard, None) for shard in self._held)
        self._held.clear()

    def complete(self, worker: str, number: int, now: float) -> tuple[bool, list[str]]:
        """A task is done. Says whether that finished a shard, and names the workers that now have a task less."""
        task = self._tasks[worker].pop(number, None)
        if task is None:  # reported before, or another copy finished first
            return False, []
        if task.trial_rows is not None:
            self._close_trial(task.shard)
            return False, [worker]
        copies = self._copies.pop(task.shard)
        self._finished_shards += 1
        self._shard_seconds += now - copies[worker].started
        for other, copy in copies.items():
            self._tasks[other].pop(copy.task, None)
        self.unfinished.remove(task.shard)
        self._suspects.pop(task.shard, None)
        self._stop_if_every_row_kills()
        return True, list(copies)

    def release(self, worker: str, *, blame: bool, advanced: Container[int] = ()) -> list[int]:
        """Take back a lost worker's tasks, whose rows may be to `blame`. Returns those now known to be `crashed`.

        An isolated task that has `advanced` is only tried again, or a long row would be crashed by a few accidents.
        """
        crashed = []
        for task in reversed(self._tasks.pop(worker, {}).values()):  # each goes to the front of its queue
            suspected = blame and not (task.isolated and task.number in advanced)
            if task.trial_rows is None:
                self._release_shard(worker, task, suspected)
            elif suspected:
                crashed += self._fail_trial(task.shard, task.trial_rows)
            else:
                self._isolated_queue.appendleft((task.shard, task.trial_rows))
        return crashed

    def _add_task(
        self, worker: str, now: float, shard: int, trial_rows: range | None = None, *, isolated: bool = False
    ) -> None:
        crashed = frozenset(self._suspects[shard].crashed if shard in self._suspects else ())
        task = ShardTask(next(self._task_numbers), shard, crashed, trial_rows, isolated)
        self._tasks[worker][task.number] = task
        if trial_rows is None:
            self._copies.setdefault(shard, {})[worker] = _Copy(task.number, now)

    def _straggler(self, now: float) -> int | None:
        """The oldest shard that has no backup copy, if it is unusually late."""
        mean_s = self._shard_seconds / max(self._finished_shards, 1)
        late_s = max(_BACKUP_AFTER_S, _BACKUP_AFTER_SHARDS * mean_s)
        for shard, copies in self._copies.items():
            if len(copies) == 1 and shard not in self._suspects:
                (copy,) = copies.values()
                return shard if now - copy.started >= late_s else None
        return None

    def _release_shard(self, worker: str, task: ShardTask, blame: bool) -> None:
        shard = task.shard
        if blame:
            self._suspects.setdefault(shard, _Suspect())
        del self._copies[shard][worker]
        if self._copies[shard]:  # another worker is still at it
            return
        del self._copies[shard]
        if blame and task.isolated:
            self._start_search(shard)
        elif shard in self._suspects:
            self._isolated_queue.appendleft((shard, None))
        else:
            self._queue.appendleft(shard)

    def _start_search(self, shard: int) -> None:
        suspect, rows = self._suspects[shard], self._rows_of(shard)
        suspect.fruitless_searches += 1
        if suspect.fruitless_searches > _MAX_FRUITLESS_SEARCHES:
            raise JobError(
                f"Workers keep dying on rows {rows[0]} to {rows[-1]} together, but on none of them alone. See the "
                "causes above; if memory is short, lower engine.max_sequences or engine.kv_cache_gb."
            )
        self._queue_trials(shard, rows)

    def _queue_trials(self, shard: int, rows: range) -> None:
        size = math.ceil(len(rows) / _PIECES)
        trials = [(shard, rows[start : start + size]) for start in range(0, len(rows), size)]
        self._suspects[shard].open_trials += len(trials)
        self._isolated_queue.extendleft(reversed(trials))

    def _fail_trial(self, shard: int, rows: range) -> list[int]:
        """Try smaller pieces, or a single row once more. Returns the row if it has died often enough."""
        deaths, crashed = self._suspects[shard].deaths, []
        if len(rows) == 1:
            deaths[rows[0]] += 1
        if len(rows) == 1 and deaths[rows[0]] >= _DEATHS_OF_A_ROW:
            self._mark_crashed(shard, rows[0])
            crashed = [rows[0]]
        else:
            self._queue_trials(shard, rows)
        self._close_trial(shard)
        return crashed

    def _mark_crashed(self, shard: int, row: int) -> None:
        suspect = self._suspects[shard]
        if row in suspect.crashed:
            raise JobError(f"Workers keep dying on row {row}, even when it is not run. See the causes above.")
        suspect.crashed.add(row)
        suspect.fruitless_searches = 0
        self._stop_if_every_row_kills()

    def _stop_if_every_row_kills(self) -> None:
        if self._any_success:
            return
        crashes = sum(len(suspect.crashed) for suspect in self._suspects.values())
        if crashes >= _MAX_CRASHES_WITHOUT_SUCCESS or (self._held and len(self._held) == len(self.unfinished)):
            raise JobError("Workers die on every row that they try, so no row is at fault. See the causes above.")

    def _close_trial(self, shard: int) -> None:
        """After its last trial the shard runs whole again."""
        suspect = self._suspects[shard]
        suspect.open_trials -= 1
        if suspect.open_trials:
            return
        if suspect.crashed and not self._any_success:
            self._held.append(shard)
            self._stop_if_every_row_kills()
        else:
            self._isolated_queue.appendleft((shard, None))
