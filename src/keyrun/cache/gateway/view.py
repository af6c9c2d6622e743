"""The cache as a job's tools see it. It takes every write, and whatever goes wrong is a miss."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

from keyrun.cache import wire
from keyrun.cache.core import SMALL, Cache, Found
from keyrun.cache.entries import PART, Entry, is_key, packed
from keyrun.cache.flights import Flights
from keyrun.cache.gateway.connection import Connection
from keyrun.cache.gateway.fetching import Fetcher, Stalled
from keyrun.cache.gateway.link import Breaker, Outage, damaged
from keyrun.cache.gateway.near import Near
from keyrun.cache.gateway.uploads import Uploads
from keyrun.cache.images import Images
from keyrun.cache.incoming import Chunks, Incoming, from_stream
from keyrun.cache.values import Upstream
from keyrun.db.protocol import batches
from keyrun.egress.messages import FetchError
from keyrun.store.store import Store

_Name = tuple[str, str]
Watcher = Callable[[Found | None, int, float], None]
"""Is told of each restore, with its bytes and seconds, and of each miss."""


class JobView(Cache):
    max_entry = 1 << 62

    def __init__(self, connection: Connection, store: Store, secret: str, watch: Watcher) -> None:
        self._connection, self._secret, self._watch = connection, secret, watch
        self.near = Near(store)
        self.uploads, self._fetcher = Uploads(connection, self.near), Fetcher(connection, self.near)
        self.staging = self.near.staging
        self.upstreams = connection.session.upstreams if connection.session else []
        self.mirrors = [each.name for each in self.upstreams if each.protocol == "image"]
        self._own: dict[_Name, Entry] = {}
        self._promised: dict[_Name, tuple[Found, float]] = {}
        """What a search has found and fetched, and how long that took."""
        self._fetching = Flights[Found | None]()
        self._breakers = {name: Breaker(partial(self._warn_of_mirror, name)) for name in wire.DOWNLOAD_PROTOCOLS}

    @property
    def may_write(self) -> bool:  # type: ignore[override]
        return self._connection.session is None or self._connection.session.may_write

    def require_write(self) -> None:
        """What the server would refuse stays on the job's disk: several tools fail a build over a refusal."""

    async def open(self, protocol: str, key: str) -> Found | None:
        if own := self._own.get((protocol, key)):
            return await self.near.open(own)
        if promised := self._promised.get((protocol, key)):
            return promised[0]
        return await self._fetch("entry", protocol, key, key) if protocol != PART else None

    async def find(self, protocol: str, keys: Sequence[str]) -> dict[str, Entry]:
        found = {key: self._own[protocol, key] for key in keys if (protocol, key) in self._own}
        for batch in batches(key for key in keys if key not in found and is_key(key)):
            wanted = set(batch)
            found |= {entry.key: entry for entry in await self._ask("find", protocol, batch) if entry.key in wanted}
        return found

    async def search(self, protocol: str, prefixes: Sequence[str]) -> Entry | None:
        """It fetches the bytes too, so that a client is promised nothing that an outage could still take away."""
        started, theirs = time.monotonic(), await self._ask("search", protocol, list(prefixes))
        newest_first = [*(entry for entry in reversed(self._own.values()) if entry.protocol == protocol), *theirs]
        for prefix in prefixes:
            if matching := [entry for entry in newest_first if entry.key.startswith(prefix)]:
                key = prefix if any(entry.key == prefix for entry in matching) else matching[0].key
                if found := await self.open(protocol, key):
                    self._promised[protocol, key] = found, time.monotonic() - started
                return found.entry if found else None
        return None

    async def download(self, protocol: str, path: str) -> Found | None:
        name = path.partition("/")[0] if protocol == "image" else ""
        if not (upstream := self.upstream(protocol, name)):
            return None
        found = await self._fetch("download", protocol, path, wire.download_key(upstream.url, path))
        # Other clients turn to the upstream themselves. One that has a manifest from a mirror wants the rest there too.
        if not found and name and "/sha256:" in path:
            with suppress(FetchError, OSError):
                return await self._pull(path)
        return found

    def upstream(self, protocol: str, name: str = "") -> Upstream | None:
        return next((each for each in self.upstreams if (each.protocol, each.name) == (protocol, name)), None)

    def restored(self, found: Found, size: int, seconds: float) -> None:
        entry = found.entry
        seconds += self._promised.pop((entry.protocol, entry.key), (None, 0))[1]
        self._connection.count(entry.protocol, entry.key, found.tier, size, seconds)
        self._watch(found, size, seconds)

    def missed(self, protocol: str) -> None:
        self._connection.count(protocol, "", "miss", 0, 0)
        self._watch(None, 0, 0)

    def link(self, method: str, path: str) -> str:
        return f"/{self._secret}{path}"

    async def put(
        self,
        protocol: str,
        key: str,
        chunks: Chunks,
        headers: Mapping[str, str] | None = None,
        *,
        replace: bool = True,
        digest: str | None = None,
    ) -> bool:
        try:
            return await super().put(protocol, key, chunks, headers, replace=replace, digest=digest)
        except OSError as error:
            self._connection.warn(f"the job's disk takes no cache entries: {error.strerror}")
            return True

    async def parts(self, upload: str) -> dict[str, Entry]:
        listed = (entry for entry in self._own.values() if entry.protocol == PART)
        return {entry.key.partition("/")[2]: entry for entry in listed if entry.key.startswith(f"{upload}/")}

    async def drop_parts(self, upload: str) -> None:
        dropped = [self._own.pop((PART, part.key)) for part in (await self.parts(upload)).values()]
        needed = {entry.digest for entry in self._own.values()}
        for part in dropped:
            if part.size > SMALL and part.digest not in needed:
                self.near.job.forget(part.digest)

    async def _keep(self, entry: Entry, path: str | None, *, replace: bool) -> bool:
        if (name := (entry.protocol, entry.key)) in self._own and not replace:
            return False
        if path:
            self.near.job.adopt(path, entry.digest, entry.size)
        self._own[name] = entry
        if entry.protocol != PART and self.may_write:
            self.near.share(entry.digest, entry.size)
            self.uploads.add(entry, replace=replace)
        return True

    async def _fetch(self, route: str, protocol: str, asked: str, key: str) -> Found | None:
        own = self._breakers.get(protocol)

        async def fetch() -> Found | None:
            try:
                return await self._fetcher.fetch(route, protocol, asked, key)
            except Stalled as stalled:
                (own or self._connection.breaker).failed(Outage(str(stalled), is_silent=True), fetch)
                if own:
                    return None
                raise
            except OSError as error:
                self._connection.warn(f"the job's disk takes no cache entries: {error.strerror}")
                return None

        if not is_key(key):
            return None
        return await self._fetching.join((protocol, key), lambda: self._connection.attempt(fetch, own))

    async def _ask(self, route: str, protocol: str, keys: list[str]) -> list[Entry]:
        async def ask() -> list[Entry]:
            match await self._connection.post(route, protocol=protocol, keys=keys):
                case {"entries": list(listed)}:
                    return [self._connection.entry(each, protocol) for each in listed]
            raise damaged()

        return await self._connection.attempt(ask) or []

    async def _pull(self, path: str) -> Found | None:
        if not (reply := await asyncio.to_thread(self._images.fetch, path)):
            return None
        with reply.body, Incoming(self.staging, reply.size) as incoming:
            await incoming.take(from_stream(reply.body))
            self.near.job.adopt(incoming.path, incoming.digest, reply.size)
        return self.near.job.at_hand(
            Entry("", "image", path, reply.sha256, reply.size, packed(reply.headers)), "upstream"
        )

    @cached_property
    def _images(self) -> Images:
        return Images(self.staging, self.max_entry, {each.name: each.url for each in self.upstreams if each.name})

    def _warn_of_mirror(self, protocol: str, outage: Outage) -> None:
        self._connection.warn(f"the cache server has failed at {protocol} downloads: {outage}; they come from upstream")
