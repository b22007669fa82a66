"""Run stored rows through the model again, and compare each record with the one that the job would store."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from pipeline.checking.audit import StoredRow
from pipeline.checking.record_checker import RecordChecker
from pipeline.checking.teacher_forcing import Mismatch, TeacherForcer
from pipeline.data.chat import Renderer
from pipeline.data.store.manifest import Manifest
from pipeline.engine.request import Completion, Request
from pipeline.generation.conversation import Conversation, key_of, text_for_next_turn
from pipeline.generation.parsing.parser import ResponseParser

_MAX_OPEN_ROWS = 4096  # a finished row waits for the earlier ones, so that differences are reported in order


@dataclass
class _OpenRow:
    stored: StoredRow
    chosen: Container[tuple[int, int]]  # the (child, turn) to check
    conversation: Conversation
    mismatches: dict[tuple[int, int], list[Mismatch]] = field(default_factory=dict)
    running: int = 0  # requests


class Recomputation:
    """Prompts, seeds and settings come from the same `Conversation` as in a job. Only the tokens are the folder's."""

    def __init__(
        self,
        manifest: Manifest,
        forcer: TeacherForcer,
        renderer: Renderer,
        parser: ResponseParser | None,
        checker: RecordChecker,
        on_step: Callable[[], None],
    ) -> None:
        self._manifest, self._forcer, self._renderer, self._parser = manifest, forcer, renderer, parser
        self._checker, self._on_step = checker, on_step
        self._rows: OrderedDict[int, _OpenRow] = OrderedDict()  # by number

    def add(self, stored: StoredRow, chosen: Container[tuple[int, int]]) -> None:
        """Check these (child, turn) of a row. Returns once the batch has room for more."""
        manifest = self._manifest
        conversation = Conversation(
            stored.number, stored.sample, manifest.seed, manifest.sampling, self._renderer, parser=self._parser
        )
        row = self._rows[stored.number] = _OpenRow(stored, chosen, conversation)
        for request in conversation.begin():
            self._submit(row, request, urgent=False)
        self._check_finished_rows()
        while self._rows and (not self._forcer.engine.room or len(self._rows) > _MAX_OPEN_ROWS):
            self._step()

    def drain(self) -> None:
        while self._rows:
            self._step()

    def _submit(self, row: _OpenRow, request: Request | None, *, urgent: bool) -> None:
        """A turn that is not chosen is taken as it is stored. A missing one is generated if a later turn needs it."""
        while request is not None:
            key = key_of(request)
            if not any((key.child, turn) in row.chosen for turn in range(key.turn, row.stored.sample.answers)):
                return
            record = row.stored.records.get((key.child, key.turn))
            if record is None or (key.child, key.turn) in row.chosen:
                row.running += 1
                self._forcer.submit(request, record.token_ids if record else (), urgent=urgent)
                return
            as_stored = Completion(
                key, record.finish_reason, text=text_for_next_turn(record._asdict()), error=record.error
            )
            request = row.conversation.proceed(as_stored)

    def _step(self) -> None:
        for completion, mismatches in self._forcer.step():
            key = key_of(completion)
            row = self._rows[key.row]
            row.running -= 1
            row.mismatches[key.child, key.turn] = mismatches
            if self._checker.first_wrong(mismatches):  # later turns saw the stored text, and need not be wrong too
                text = text_for_next_turn(row.stored.records[key.child, key.turn]._asdict())
                completion = replace(completion, token_ids=[], text=text, error=None)
            self._submit(row, row.conversation.proceed(completion), urgent=True)
        self._check_finished_rows()
        self._on_step()

    def _check_finished_rows(self) -> None:
        while self._rows and not next(iter(self._rows.values())).running:
            _, row = self._rows.popitem(last=False)
            for expected in sorted(row.conversation.records, key=lambda record: (record.child, record.turn)):
                if (key := (expected.child, expected.turn)) in row.chosen:
                    self._checker.check(row.stored.records[key], expected, row.mismatches.get(key, []))
