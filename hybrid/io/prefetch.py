"""Bounded prefetch: an ordered parallel map that reads only a fixed number of items ahead."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], *, thread_count: int, buffer_size: int
) -> Generator[R]:
    """Applies `function` to `items` on a thread pool.

    Closing the generator cancels the pending calls and waits for the running ones.

    Args:
        function: Called once for each item. Its exception is raised at the index of that item.
        items: Consumed lazily on the caller's thread, so it may be infinite.
        thread_count: The size of the pool.
        buffer_size: The maximum number of items that are submitted beyond the last yielded result.

    Yields:
        The results, in the order of `items`.
    """
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from executor.map(function, items, buffersize=buffer_size)
    finally:
        executor.shutdown(cancel_futures=True)
