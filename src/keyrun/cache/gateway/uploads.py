"""Writes go to the server behind the build's back, so that it never waits for one."""

import asyncio
import json
from contextlib import suppress

from keyrun.cache import wire
from keyrun.cache.entries import Entry
from keyrun.cache.gateway.connection import Connection
from keyrun.cache.gateway.link import Breaker, Outage, Refusal
from keyrun.cache.gateway.near import Near
from keyrun.cache.incoming import from_file
from keyrun.model.units import MIB, format_size

_AT_ONCE, _PAUSE_S = 8, 5
_TO_THE_BUCKET = 20 * MIB
"""Bytes a second. The server answers only once an entry is there."""


class Uploads:
    def __init__(self, connection: Connection, near: Near) -> None:
        self._connection, self._near = connection, near
        self._breaker = Breaker(lambda outage: connection.warn(f"the cache server takes no writes: {outage}"))
        self._waiting: dict[tuple[str, str], tuple[Entry, bool]] = {}
        """Of two writes to one key, only the later is sent."""
        self._sending: dict[tuple[str, str], asyncio.Task[None]] = {}

    def add(self, entry: Entry, *, replace: bool) -> None:
        self._waiting[entry.protocol, entry.key] = entry, replace
        self._start_some()

    async def keep_trying(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_S)
            if not self._sending:
                self._breaker.close()
            self._start_some()

    async def finish(self) -> int:
        """Waits for as long as the server takes them. Returns how many it never got."""
        self._start_some()
        while self._sending and self._may_send:
            await asyncio.wait(self._sending.values(), return_when=asyncio.FIRST_COMPLETED)
        session = self._connection.session
        return len(self._waiting.keys() | self._sending.keys()) if session and session.may_write else 0

    @property
    def _may_send(self) -> bool:
        session = self._connection.session
        return bool(session and session.may_write and self._connection.is_up and not self._breaker.is_open)

    def _start_some(self) -> None:
        while self._may_send and len(self._sending) < _AT_ONCE:
            if (name := next((name for name in self._waiting if name not in self._sending), None)) is None:
                return
            self._sending[name] = asyncio.create_task(self._attempt(name, *self._waiting.pop(name)))

    async def _attempt(self, name: tuple[str, str], entry: Entry, replace: bool) -> None:
        try:
            with suppress(OSError):
                await self._send(entry, replace)
            self._breaker.worked()
        except Outage as outage:
            self._waiting.setdefault(name, (entry, replace))
            self._breaker.failed(outage)
        except Refusal as refusal:
            self._connection.refused(refusal)
            self._connection.warn(f"the cache refused a write: {refusal}")
        finally:
            del self._sending[name]
            self._start_some()

    async def _send(self, entry: Entry, replace: bool) -> None:
        if (session := self._connection.session) and entry.size > session.max_entry:
            raise Refusal(413, f"an entry may have at most {format_size(session.max_entry)}")
        query = {"protocol": entry.protocol, "key": entry.key, "digest": entry.digest} | (
            {} if replace else {"once": "1"}
        )
        headers = {wire.HEADERS: json.dumps(entry.header_values), "content-length": str(entry.size)}
        # The kernel takes the last few MiB long before a slow line has carried them.
        wait_s = entry.size / _TO_THE_BUCKET + min(entry.size / MIB, 2)
        body = from_file(self._near.job.blobs.path(entry.digest))
        async with self._connection.link.open(
            "PUT", wire.ROUTES + "entry", params=query, headers=headers, content=body, wait_s=wait_s, size=entry.size
        ) as answer:
            if answer.status != 204:
                raise Outage(f"it answered {answer.status}")
            await anext(answer.chunks, None)
