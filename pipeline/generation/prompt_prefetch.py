"""Renders and tokenises a shard's first prompts in another thread, a little ahead of the engine's need."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future

from pipeline.generation.conversation import Conversation

_BATCH_ROWS = 8  # to hand a row to a thread costs about as much as to render it
_BATCHES_AHEAD = 8  # bounds the memory, as a prompt's tokens are many times the size of its text


def _prepare(batch: list[Conversation]) -> list[Conversation]:
    for conversation in batch:
        conversation.prepare()
    return batch


class PrefetchQueue:
    """The rows that have not begun, in order."""

    def __init__(self, conversations: Iterable[Conversation], thread: Executor) -> None:
        self._thread = thread
        self._unprepared = deque(conversations)
        self._preparing: deque[Future[list[Conversation]]] = deque()
        self._prepared: deque[Conversation] = deque()
        self._prefetch()

    def __bool__(self) -> bool:
        return bool(self._prepared or self._preparing)

    def pop(self) -> Conversation:
        """Waits if the thread has fallen behind, and raises whatever it raised."""
        if not self._prepared:
            batch = self._preparing.popleft()
            self._prefetch()
            self._prepared.extend(batch.result())
        return self._prepared.popleft()

    def _prefetch(self) -> None:
        while self._unprepared and len(self._preparing) < _BATCHES_AHEAD:
            batch = [self._unprepared.popleft() for _ in range(min(_BATCH_ROWS, len(self._unprepared)))]
            self._preparing.append(self._thread.submit(_prepare, batch))
