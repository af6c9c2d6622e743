"""Dependencies. Only the server writes these entries, and only with what it has fetched from its own upstreams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, TypeVar

from keyrun.cache.core import Found, Page
from keyrun.cache.entries import Entry, is_key, packed
from keyrun.cache.flights import Flights
from keyrun.cache.images import Images
from keyrun.cache.incoming import Incoming, from_stream
from keyrun.cache.rule import DOWNLOADS, SERVER, UNVERIFIED
from keyrun.cache.server.registries import Registries, Source
from keyrun.cache.server.site import Site
from keyrun.cache.server.writers import Writer
from keyrun.cache.values import Upstream
from keyrun.egress.messages import FetchError, Missing, NotFound, Refused
from keyrun.model.errors import MachineError
from keyrun.store.store import Store

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Downloads:
    def __init__(self, site: Site, store: Store, images: Mapping[str, str]) -> None:
        self._site = site
        self._registries, self._images = Registries(store), Images(store.scratch, store.settings.output_size, images)
        self._mirrored = {
            name: Source(Upstream("image", each.url, name=name), bool(each.authorization))
            for name, each in self._images.registries.items()
        }
        self.mirrors = list(images)
        self._fetching = Flights[Entry | None]()
        self._threads = ThreadPoolExecutor(32, "cache-fetch")

    def upstreams(self, writer: Writer | None = None) -> list[Upstream]:
        """The first call asks this machine's clients, which takes a moment."""
        sources = [*self._registries.sources().values(), *self._mirrored.values()]
        return [source.upstream for source in sources if writer is None or _may_use(writer, source)]

    def progress(self, protocol: str) -> int:
        return (self._images.upstream if protocol == "image" else self._registries.upstreams[protocol]).chunks_received

    async def file(self, writer: Writer, protocol: str, path: str) -> Found | None:
        if not (source := await self._source(writer, protocol, path)) or not is_key(key := source.key(path)):
            return None
        kept, readable = await self._site.index.get((DOWNLOADS, UNVERIFIED), protocol, key), writer.grant.downloads
        may_have_moved = protocol == "image" and "/sha256:" not in path
        if UNVERIFIED not in readable and (may_have_moved or (kept and kept.space == UNVERIFIED)):
            return None
        if kept and not may_have_moved and (found := await self._opened(kept)):
            return found
        try:
            if kept and may_have_moved:
                is_same = await self._asking(protocol, partial(self._images.still_names, path, kept.digest))
                if is_same and (found := await self._opened(kept)):
                    return found
            entry = await self._fetching.join((protocol, key), partial(self._fetch, protocol, path, key))
        except MachineError:
            if not (kept and may_have_moved):
                raise
            return await self._opened(kept)
        found = await self._opened(entry) if entry and entry.space in readable else None
        return found._replace(tier="upstream") if found else None

    async def page(self, writer: Writer, protocol: str, path: str, accept: str, base: str) -> Page | None:
        if not await self._source(writer, protocol, path):
            return None
        return await self._asking(protocol, partial(self._registries.page, protocol, path, accept, base))

    async def _source(self, writer: Writer, protocol: str, path: str) -> Source | None:
        if protocol == "image":
            source = self._mirrored.get(path.partition("/")[0])
        else:
            source = (self._registries.known or await asyncio.to_thread(self._registries.sources)).get(protocol)
        return source if source and _may_use(writer, source) else None

    async def _opened(self, entry: Entry) -> Found | None:
        self._site.tally.uses.append((entry, None))
        return await self._site.open(entry)

    async def _fetch(self, protocol: str, path: str, key: str) -> Entry | None:
        fetch = (
            partial(self._images.fetch, path)
            if protocol == "image"
            else partial(self._registries.fetch, protocol, path)
        )
        if not (reply := await self._asking(protocol, fetch)):
            return None
        space = DOWNLOADS if reply.pinned else UNVERIFIED
        with reply.body, Incoming(self._site.staging, self._site.quotas.max_entry(space)) as incoming:
            await incoming.take(self._copied(reply.body))
            entry = Entry(space, protocol, key, incoming.digest, incoming.size, packed(reply.headers), SERVER)
            return await asyncio.to_thread(self._site.keep, entry, incoming.path, space, replace=True)

    async def _copied(self, stream: IO[bytes]) -> AsyncIterator[bytes]:
        async for chunk in from_stream(stream):
            self._site.disk.blobs.chunks_moved += 1
            yield chunk

    async def _asking(self, protocol: str, ask: Callable[[], T | None]) -> T | None:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, ask)
        except (NotFound, Missing, Refused):
            return None
        except FetchError as error:
            _log.warning(f"the cache's upstream failed: {error}", extra={"protocol": protocol})
            raise MachineError("upstream_failed", str(error), "Ask the upstream itself.") from None


def _may_use(writer: Writer, source: Source) -> bool:
    """The server's logins are not for strangers."""
    return writer.token_class != "fork" or not source.has_login
