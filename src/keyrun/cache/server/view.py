"""A server's cache, as one token sees it."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Mapping, Sequence

from keyrun.cache.core import MAX_PARTS, Cache, Found, Page
from keyrun.cache.entries import PART, Entry, is_key
from keyrun.cache.incoming import Chunks
from keyrun.cache.server.downloads import Downloads
from keyrun.cache.server.site import Site
from keyrun.cache.server.tally import MISS
from keyrun.cache.server.writers import Writer
from keyrun.model.errors import UsageError
from keyrun.model.ids import canonical_json

SIGNED = "/cache/signed/"
_LINK_S = 6 * 3600


class View(Cache):
    def __init__(self, site: Site, downloads: Downloads, writer: Writer, link_key: bytes) -> None:
        self.site, self.downloads, self.writer, self.grant = site, downloads, writer, writer.grant
        self.may_write = self.grant.writes is not None
        self.max_entry = site.quotas.max_entry(self.grant.writes) if self.grant.writes else 0
        self.staging = site.staging
        self.mirrors = downloads.mirrors
        self._link_key = link_key
        self._under_way = 0

    async def entry(self, protocol: str, key: str) -> Entry | None:
        """Counts as a read."""
        spaces, key = ((self.grant.parts,), self._own(key)) if protocol == PART else (self.grant.reads, key)
        if entry := is_key(key) and await self.site.index.get(spaces, protocol, key):
            self.site.tally.uses.append((entry, self.writer.id))
        return entry or None

    async def open(self, protocol: str, key: str) -> Found | None:
        entry = await self.entry(protocol, key)
        return await self.site.open(entry) if entry else None

    async def find(self, protocol: str, keys: Sequence[str]) -> dict[str, Entry]:
        found = await asyncio.to_thread(self.site.index.get_many, self.grant.reads, protocol, filter(is_key, keys))
        # Whoever finds a blob here will not send it, and counts on it staying.
        self.site.tally.uses.extend((entry, None) for entry in found.values())
        return found

    async def search(self, protocol: str, prefixes: Sequence[str]) -> Entry | None:
        def first() -> Entry | None:
            for prefix in filter(is_key, prefixes):
                if exact := self.site.index.get_many(self.grant.reads, protocol, [prefix]):
                    return exact[prefix]
                for space in self.grant.reads:
                    if newest := self.site.index.below(space, protocol, prefix, 1):
                        return newest[0]
            return None

        return await asyncio.to_thread(first)

    async def download(self, protocol: str, path: str) -> Found | None:
        return await self.downloads.file(self.writer, protocol, path) if is_key(path) else None

    async def page(self, protocol: str, path: str, accept: str, base: str) -> Page | None:
        return await self.downloads.page(self.writer, protocol, path, accept, base)

    def restored(self, found: Found, size: int, seconds: float) -> None:
        self.count(found.entry.protocol, found.entry.key, found.tier, 1, size, seconds)

    def missed(self, protocol: str) -> None:
        self.count(protocol, "", MISS, 1, 0, 0)

    def count(self, protocol: str, key: str, tier: str, times: int, size: int, seconds: float) -> None:
        what = self.writer.id, self.writer.repository, protocol, key, tier
        self.site.tally.restores.append((what, times, size, seconds))

    def link(self, method: str, path: str) -> str:
        until = str(int(time.time() + _LINK_S))
        return f"{SIGNED}{self.writer.id}.{until}.{seal(self._link_key, self.writer.id, until, method, path)}{path}"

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
        """No quota counts an upload before it has ended, so one token's unfinished ones are bounded here."""
        size = 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size
            async for chunk in chunks:
                size, self._under_way = size + len(chunk), self._under_way + len(chunk)
                if self._under_way > 4 * self.max_entry and size <= self.max_entry:
                    raise UsageError("too_large", "this token is uploading too much at once", "Send less at a time.")
                yield chunk

        try:
            return await super().put(protocol, key, counted(), headers, replace=replace, digest=digest)
        finally:
            self._under_way -= size

    async def parts(self, upload: str) -> dict[str, Entry]:
        prefix = self._own(f"{upload}/")
        listed = await asyncio.to_thread(self.site.index.below, self.grant.parts, PART, prefix, MAX_PARTS)
        return {entry.key.partition("/")[2]: entry for entry in listed}

    async def drop_parts(self, upload: str) -> None:
        site, prefix = self.site, self._own(f"{upload}/")
        await asyncio.to_thread(lambda: site.discard(site.index.remove_below(self.grant.parts, PART, prefix)))

    def _own(self, part: str) -> str:
        return f"{self.writer.id} {part}"

    async def _keep(self, entry: Entry, path: str | None, *, replace: bool) -> bool:
        assert self.grant.writes and self.grant.destination, "put and join ask first"
        is_part = entry.protocol == PART
        space, key = (self.grant.parts, self._own(entry.key)) if is_part else (self.grant.writes, entry.key)
        entry = entry._replace(space=self.grant.destination, key=key, writer=self.writer.id)
        kept = await asyncio.to_thread(self.site.keep, entry, path, space, replace=replace)
        self.site.index.quick.as_of(time.monotonic())  # this very request may go on to read it
        return bool(kept)


def seal(key: bytes, writer: str, until: str, method: str, path: str) -> str:
    return hmac.digest(
        key, canonical_json([writer, until, "GET" if method == "HEAD" else method, path]), "sha256"
    ).hex()
