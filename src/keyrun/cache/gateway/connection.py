"""A job's session with the server: opening it, keeping it, and ending it."""

import asyncio
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from keyrun.cache import wire
from keyrun.cache.entries import Entry, statement
from keyrun.cache.gateway.identity import credential
from keyrun.cache.gateway.link import Breaker, Link, Outage, Refusal, damaged
from keyrun.cache.values import Session
from keyrun.db.protocol import batches
from keyrun.model.plain import revive
from keyrun.signing.dsse import envelope_of, verify

T = TypeVar("T")

_LOOK_S = 5
"""How often a server that has failed is tried again, and restores are reported."""


class Connection:
    def __init__(self, link: Link, asked: Mapping[str, object], warn: Callable[[str], None]) -> None:
        self.link, self.warn, self._asked = link, warn, asked
        self.session: Session | None = None
        self.breaker = Breaker(lambda outage: warn(f"the cache server has failed: {outage}; going on without it"))
        self.restores: dict[tuple[str, str, str], tuple[int, int, float]] = {}
        self._is_refused = False
        self._renewed_at = time.monotonic()

    @property
    def is_up(self) -> bool:
        return self.session is not None and not self.breaker.is_open

    async def open(self) -> None:
        try:
            async with asyncio.timeout(2 * self.link.deadline_s):
                link = self.link
                link.token = link.credential or await credential(os.environ, link.url, link.deadline_s)
                self.session = _session(await self.link.post("/api/v1/cache/sessions", self._asked))
        except Refusal as refusal:
            self._is_refused = True
            self.warn(f"the cache refused this job: {refusal}; going on without it")
        except (Outage, TimeoutError) as outage:
            self.breaker.failed(Outage(str(outage) or "it did not answer in time", is_silent=True))
        else:
            self.link.token = self.session.token or self.link.token
            self.breaker.close()

    async def attempt(self, request: Callable[[], Awaitable[T]], own: Breaker | None = None) -> T | None:
        """None if the server is not to be asked, or fails. With `own`, only silence counts against all of it."""
        async with self.link.turn:
            if not self.is_up or (own and own.is_open):
                return None
            try:
                answer = await request()
            except Refusal as refusal:
                self.refused(refusal)
            except Outage as outage:
                (self.breaker if outage.is_silent or not own else own).failed(outage, request)
            else:
                (own or self.breaker).worked()
                return answer
        return None

    def refused(self, refusal: Refusal) -> None:
        if refusal.status == 401 and self.session:
            # A session that lapsed in an outage can be replaced. Any other token is refused again, for good.
            self._asked, self.session = {**self._asked, "replaces": self.session.writer}, None
            self.warn(f"the cache refused this job: {refusal}")

    async def post(self, route: str, **body: object) -> Any:
        return await self.link.post(wire.ROUTES + route, body)

    def entry(self, described: object, protocol: str) -> Entry:
        """Raises Outage unless the server signed just this, for a space that the job may read."""
        with suppress(ValueError, TypeError, RecursionError):
            entry = Entry(*json.loads(described))  # type: ignore[arg-type]
            if self.session and entry.protocol == protocol and entry.space in self.session.reads:
                verify(envelope_of(statement(entry), "", entry.signature), bytes.fromhex(self.session.public_key))
                return entry
        raise damaged()

    def count(self, protocol: str, key: str, tier: str, size: int, seconds: float) -> None:
        old = self.restores.get((protocol, key, tier), (0, 0, 0))
        self.restores[protocol, key, tier] = old[0] + 1, old[1] + size, old[2] + seconds

    async def maintain(self) -> None:
        while not self._is_refused:
            await asyncio.sleep(min(_LOOK_S, self.session.lease_s / 5 if self.session else _LOOK_S))
            try:
                await self._look()
            except Refusal as refusal:
                self.refused(refusal)
            except (Outage, OSError):
                pass

    async def report(self) -> None:
        restores, self.restores = self.restores, {}
        for batch in batches([*what, *sums] for what, sums in restores.items()):
            await self.attempt(lambda batch=batch: self.post("report", restores=batch))  # type: ignore[misc]

    async def finish(self, *, has_passed: bool) -> None:
        """Tried even in an outage. If it fails, the token lapses by itself, and nothing is published."""
        if self.session and self.session.token:
            try:
                await self.post("finish", passed=has_passed)
            except (Outage, Refusal) as error:
                if has_passed and self.session.token_class == "protected":
                    self.warn(f"this job's entries may not have been published: {error}")

    async def _look(self) -> None:
        if not self.session:
            return await self.open()
        if self.breaker.is_open or time.monotonic() > self._renewed_at + self.session.lease_s / 5:
            await self.post("renew")
            self._renewed_at = time.monotonic()
        if self.breaker.is_open:
            if self.breaker.retry:
                await self.breaker.retry()
            self.breaker.close()
        return await self.report()


def _session(document: object) -> Session:
    with suppress(TypeError, AttributeError, ValueError):
        session = revive(Session, document)
        texts = [session.token or "-", *(each.url + each.files + each.name for each in session.upstreams)]
        is_sound = len(bytes.fromhex(session.public_key)) == 32 and session.lease_s > 0 and session.max_entry >= 0
        if is_sound and all(re.fullmatch("[!-~]+", text) for text in texts):
            return session
    raise damaged()
