import threading
from contextlib import closing
from itertools import count

import pytest

from hybrid.io.prefetch import map_prefetched


def test_results_keep_input_order_when_calls_finish_in_reverse():
    second_finished = threading.Event()

    def finish_in_reverse(index):
        if index == 0:
            assert second_finished.wait(10)
        second_finished.set()
        return index

    assert list(map_prefetched(finish_in_reverse, range(2), thread_count=2, buffer_size=2)) == [0, 1]


def test_infinite_input_is_read_only_buffer_size_ahead_and_close_joins_threads():
    items, threads_before = count(), set(threading.enumerate())
    with closing(map_prefetched(str, items, thread_count=2, buffer_size=3)) as results:
        assert next(results) == "0"
    assert next(items) == 4
    assert set(threading.enumerate()) <= threads_before


def test_exception_is_raised_after_preceding_results():
    results = map_prefetched(int, ["1", "x", "3"], thread_count=2, buffer_size=3)
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)
