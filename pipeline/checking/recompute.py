"""Run stored rows through the model again, and judge each record by the one that the job would store."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import cast

from pipeline.checking.audit import StoredRow
from pipeline.checking.judge import Judge
from pipeline.checking.teacher_forcing import Mismatch, TeacherForcer
from pipeline.data.chat import Renderer
from pipeline.data.store.manifest import Manifest
from pipeline.engine.request import Completion, Request
from pipeline.generation.conversation import Conversation, RequestKey

_MOST_HELD = 4096  # rows that wait for an earlier one, so that faults are named in order


@dataclass
class _Row:
    stored: StoredRow
    chosen: Container[tuple[int, int]]
    conversation: Conversation
    misses: dict[tuple[int, int], list[Mismatch]] = field(default_factory=dict)
    running: int = 0  # requests


class Recomputation:
    """Prompts, seeds and settings come from the same `Conversation` as in a job. Only the tokens are the folder's."""

    def __init__(
        self, manifest: Manifest, retracer: TeacherForcer, renderer: Renderer, judge: Judge, stepped: Callable[[], None]
    ) -> None:
        self._manifest, self._retracer, self._renderer = manifest, retracer, renderer
        self._judge, self._stepped = judge, stepped
        self._rows: dict[int, _Row] = {}  # by number
        self._order: deque[_Row] = deque()

    def add(self, stored: StoredRow, chosen: Container[tuple[int, int]]) -> None:
        """Check these (child, turn) of a row. Returns once the batch has room for more."""
        conversation = Conversation(None, stored.number, stored.sample, self._manifest.seed, self._manifest.sampling)
        row = self._rows[stored.number] = _Row(stored, chosen, conversation)
        self._order.append(row)
        for request in conversation.begin(self._renderer):
            self._ask(row, request, urgent=False)
        self._settle()
        while self._order and (not self._retracer.engine.room or len(self._order) > _MOST_HELD):
            self._step()

    def drain(self) -> None:
        while self._order:
            self._step()

    def _ask(self, row: _Row, request: Request | None, *, urgent: bool) -> None:
        """A turn that is not chosen is taken as it is stored. A missing one is generated if a later turn needs it."""
        while request is not None:
            key = cast(RequestKey, request.key)
            if not any((key.child, turn) in row.chosen for turn in range(key.turn, row.stored.sample.answers)):
                return
            record = row.stored.records.get((key.child, key.turn))
            if record is None or (key.child, key.turn) in row.chosen:
                row.running += 1
                self._retracer.submit(request, record.token_ids if record else (), urgent=urgent)
                return
            trusted = Completion(key, record.finish_reason, text=record.text, error=record.error)
            request = row.conversation.proceed(key, trusted, self._renderer)

    def _step(self) -> None:
        for completion, misses in self._retracer.step():
            key = cast(RequestKey, completion.key)
            row = self._rows[key.row]
            row.running -= 1
            row.misses[key.child, key.turn] = misses
            if self._judge.first_lost(misses):  # later turns saw the stored text, and need not be at fault too
                completion = replace(completion, text=row.stored.records[key.child, key.turn].text, error=None)
            self._ask(row, row.conversation.proceed(key, completion, self._renderer), urgent=True)
        self._settle()
        self._stepped()

    def _settle(self) -> None:
        while self._order and not self._order[0].running:
            row = self._rows.pop(self._order.popleft().stored.number)
            for expected in sorted(row.conversation.records, key=lambda record: (record.child, record.turn)):
                if (key := (expected.child, expected.turn)) in row.chosen:
                    self._judge.compare(row.stored.records[key], expected, row.misses.get(key, []))
