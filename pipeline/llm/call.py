"""One call's conversations, as the requests that an engine is to get."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pipeline.engine.request import Completion, Request
from pipeline.generation.conversation import Conversation, key_of
from pipeline.generation.prompt_prefetch import PrefetchQueue
from pipeline.generation.row_order import by_shared_prefix


class Call:
    """What an `OpenShard` is to a job, with no storage: the records stay in the conversations."""

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        """A conversation's `row` is its index."""
        self.total = sum(conversation.size for conversation in conversations)  # in records, as is `finished`
        self.finished = 0
        self._conversations = conversations
        self._prompt_thread = ThreadPoolExecutor(1, thread_name_prefix="prompts")
        self._waiting = PrefetchQueue(by_shared_prefix(conversations), self._prompt_thread)
        self._ready: deque[Request] = deque()  # of the latest row to begin: its children that have not started

    def next_request(self) -> Request | None:
        """The first request of the next child that needs one. None if all have started."""
        while self._waiting and not self._ready:
            conversation = self._waiting.pop()
            self._ready.extend(conversation.begin())
            self.finished += len(conversation.records)  # errors
        return self._ready.popleft() if self._ready else None

    def proceed(self, completion: Completion) -> Request | None:
        """Record an answer, and return its child's next request, if there is one."""
        conversation = self._conversations[key_of(completion).row]
        recorded = len(conversation.records)
        request = conversation.proceed(completion)
        self.finished += len(conversation.records) - recorded
        return request

    def close(self) -> None:
        self._prompt_thread.shutdown(cancel_futures=True)
