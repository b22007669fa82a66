import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.generation.prompt_prefetch import PrefetchQueue


class Row:
    def __init__(self, failure=None):
        self.prepared_by, self._failure = None, failure

    def prepare(self):
        if self._failure:
            raise self._failure
        self.prepared_by = threading.current_thread()


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.mark.parametrize("count", [0, 1, 8, 101])
def test_rows_come_in_order_and_prepared_by_another_thread(thread, count):
    rows = [Row() for _ in range(count)]
    queue = PrefetchQueue(rows, thread)
    for row in rows:
        assert queue
        assert queue.pop() is row
        assert row.prepared_by not in (None, threading.current_thread())
    assert not queue


def test_it_stays_a_few_rows_ahead(thread):
    rows = [Row() for _ in range(1000)]
    queue = PrefetchQueue(rows, thread)
    for _ in range(100):
        queue.pop()
    thread.submit(lambda: None).result()
    assert 110 < sum(row.prepared_by is not None for row in rows) < 200


def test_a_failure_in_the_thread_reaches_the_caller(thread):
    queue = PrefetchQueue([Row(MemoryError("no room"))], thread)
    with pytest.raises(MemoryError, match="no room"):
        queue.pop()
