"""Reading an entry through the tiers. The server says what a key means, and the nearest copy gives the bytes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import get_args

from keyrun.cache import wire
from keyrun.cache.core import SMALL, Found
from keyrun.cache.entries import Entry, Tier
from keyrun.cache.gateway.connection import Connection
from keyrun.cache.gateway.link import Answer, Outage, damaged
from keyrun.cache.gateway.near import Near
from keyrun.cache.incoming import Incoming
from keyrun.model.errors import UsageError


class Stalled(Outage):
    """The server answers, but its upstream or its bucket does not."""


class Fetcher:
    def __init__(self, connection: Connection, near: Near) -> None:
        self._connection, self._link, self._near = connection, connection.link, near

    async def fetch(self, route: str, protocol: str, asked: str, key: str) -> Found | None:
        """`key` is what the entry must be signed as. Raises Outage."""
        name = self._link.url, self._connection.session.repository if self._connection.session else "", protocol, key
        likely, progress, moved_at = self._near.recall(*name), None, time.monotonic()
        may_use_near = may_wait = True
        while True:
            headers = {"if-none-match": likely} if may_use_near and likely.isalnum() and self._near.has(likely) else {}
            query = {"protocol": protocol, "key": asked}
            async with self._link.open("GET", wire.ROUTES + route, params=query, headers=headers) as answer:
                if answer.status in (202, 404):
                    await _to_the_end(answer)
                    if answer.status == 404:
                        return None
                    if progress != (progress := answer.headers.get(wire.PROGRESS, "")):
                        moved_at = time.monotonic()
                    elif time.monotonic() > moved_at + self._link.deadline_s:
                        raise Stalled("it is getting nowhere with its bucket or its upstream")
                    await asyncio.sleep(0.01)
                    continue
                entry = self._connection.entry(answer.headers.get(wire.ENTRY), protocol)
                if entry.key != key or (answer.status != 200 and not headers):
                    raise damaged()
                if entry.digest != likely:
                    self._near.remember(entry.digest, *name)
                if answer.status != 200:
                    await _to_the_end(answer)
                elif not (may_use_near and self._near.has(entry.digest)):
                    is_large = entry.size > SMALL
                    if (claim := self._near.claim(entry.digest) if is_large else None) or not (is_large and may_wait):
                        with claim or nullcontext():
                            return await self._receive(entry, answer, is_claimed=bool(claim))
            if not self._near.has(entry.digest):
                await self._near.wait_for_other(entry.digest, self._link.deadline_s)
            if found := await self._near.open(entry):
                return found
            may_use_near = may_wait = False

    async def _receive(self, entry: Entry, answer: Answer, *, is_claimed: bool) -> Found | None:
        async def chunks() -> AsyncIterator[bytes]:
            async for chunk in answer.chunks:
                if is_claimed:
                    self._near.show_progress(entry.digest)
                yield chunk

        with Incoming(self._near.staging, entry.size) as incoming:
            try:
                await incoming.take(chunks())
            except UsageError:
                raise damaged() from None
            if incoming.digest != entry.digest:
                raise damaged()
            self._near.job.adopt(incoming.path, entry.digest, entry.size)
        self._near.share(entry.digest, entry.size)
        tiers: tuple[Tier, ...] = get_args(Tier)
        return self._near.job.at_hand(entry, next((t for t in tiers if t == answer.headers.get(wire.TIER)), "server"))


async def _to_the_end(answer: Answer) -> None:
    """Or its connection could not be used again."""
    await anext(answer.chunks, None)
