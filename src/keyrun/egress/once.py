"""Doing a thing once for all the threads that want it."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Callers that overlap share one value or error. With `keep`, later callers get the value too."""

    def __init__(self, *, keep: bool) -> None:
        self._keep = keep
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[T]] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        own: Future[T] = Future()
        with self._lock:
            future = self._futures.setdefault(key, own)
        if future is own:
            try:
                own.set_result(make())
            except BaseException as error:
                own.set_exception(error)
            if not self._keep or own.exception():
                with self._lock:
                    del self._futures[key]
        return future.result()
