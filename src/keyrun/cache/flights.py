"""Doing a slow thing once for all the requests that want it. It goes on if they leave."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Flights(Generic[T]):
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Future[T]] = {}

    async def join(self, key: Hashable, start: Callable[[], Awaitable[T]]) -> T:
        def land(ended: asyncio.Future[T]) -> None:
            del self._running[key]
            _ = ended.cancelled() or ended.exception()  # nobody may be left to take it

        if key not in self._running:
            self._running[key] = asyncio.ensure_future(start())
            self._running[key].add_done_callback(land)
        return await asyncio.shield(self._running[key])
