"""Reading ahead while the devices work."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_END: Any = object()


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items, made up to `depth` ahead by a thread, which `close()` stops.

    An error is raised where its item would have come.
    """
    iterator = iter(items)
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="meshformer-prefetch")
    try:
        ahead = deque(executor.submit(next, iterator, _END) for _ in range(max(1, depth)))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(executor.submit(next, iterator, _END))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
