"""The cache as one identity sees it. Protocols know nothing else, so none can go round the write rule."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from keyrun.cache.entries import PART, Entry, Tier, bad_request, check_content, check_headers, check_key, packed
from keyrun.cache.incoming import Chunks, Incoming, at_once, from_file
from keyrun.model.errors import UsageError
from keyrun.model.units import KIB

SMALL = 256 * KIB
"""Up to this size, a blob is read whole and checked each time that it is served."""
MAX_PARTS = 50_000


class Found(NamedTuple):
    """Its bytes have been checked."""

    entry: Entry
    tier: Tier
    path: str
    data: bytes | None = None

    def chunks(self, start: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        length = self.entry.size - start if length is None else length
        return from_file(self.path, start, length) if self.data is None else at_once(self.data[start : start + length])

    async def read(self, limit: int) -> bytes:
        if self.entry.size > limit:
            raise bad_request("the entry is too large to be what its key says")
        return b"".join([chunk async for chunk in self.chunks()])


class Page(NamedTuple):
    data: bytes
    content_type: str


class Cache(ABC):
    may_write: bool
    """Whether what it writes outlasts the job."""
    max_entry: int
    staging: str
    mirrors: Sequence[str]
    """The container registries that can be pulled through."""

    @abstractmethod
    async def find(self, protocol: str, keys: Sequence[str]) -> dict[str, Entry]:
        """Those that are there. Their bytes are not looked at."""

    @abstractmethod
    async def search(self, protocol: str, prefixes: Sequence[str]) -> Entry | None:
        """For the first prefix that has any: the entry with just that key, or else the newest."""

    @abstractmethod
    async def open(self, protocol: str, key: str) -> Found | None:
        """Anything doubtful is a miss."""

    @abstractmethod
    async def download(self, protocol: str, path: str) -> Found | None:
        """A dependency, from its upstream if no tier has it. None sends the client there itself."""

    async def page(self, protocol: str, path: str, accept: str, base: str) -> Page | None:
        """Of a registry, with its files' addresses below `base`. Pages change, so none is kept."""
        return None

    @abstractmethod
    def restored(self, found: Found, size: int, seconds: float) -> None: ...

    @abstractmethod
    def missed(self, protocol: str) -> None: ...

    @abstractmethod
    def link(self, method: str, path: str) -> str:
        """A path at which this one request needs no header."""

    @abstractmethod
    async def parts(self, upload: str) -> dict[str, Entry]:
        """By name."""

    @abstractmethod
    async def drop_parts(self, upload: str) -> None: ...

    @abstractmethod
    async def _keep(self, entry: Entry, path: str | None, *, replace: bool) -> bool:
        """With no path, the bytes are a part's."""

    def require_write(self) -> None:
        if not self.may_write:
            raise UsageError("forbidden", "this token may not write to the cache", "Forks and releases only read.")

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
        """False if the key is taken, and may not be replaced."""
        self.require_write()
        check_key(key)
        check_headers(protocol, headers or {})
        kept = packed(headers)
        with Incoming(self.staging, self.max_entry) as incoming:
            await incoming.take(chunks)
            check_content(protocol, key, incoming.digest, digest)
            entry = Entry("", protocol, key, incoming.digest, incoming.size, kept)
            return await self._keep(entry, incoming.path, replace=replace)

    async def put_part(self, upload: str, name: str, chunks: Chunks) -> None:
        await self.put(PART, f"{upload}/{name}", chunks)

    async def read_part(self, upload: str, name: str) -> bytes | None:
        found = await self.open(PART, f"{upload}/{name}")
        return await found.read(16 * SMALL) if found else None

    async def join(self, protocol: str, key: str, upload: str, names: Sequence[str], *, replace: bool = True) -> bool:
        """Makes an entry of these parts, and ends the upload."""
        self.require_write()
        check_key(key)

        async def part(name: str) -> Found:
            if found := await self.open(PART, f"{upload}/{name}"):
                return found
            raise bad_request("a piece of the upload never came, or has expired")

        async def chunks() -> AsyncIterator[bytes]:
            for name in names:
                async for chunk in (await part(name)).chunks():
                    yield chunk

        try:
            if len(names) != 1:
                return await self.put(protocol, key, chunks(), replace=replace)
            only = (await part(names[0])).entry
            check_content(protocol, key, only.digest)
            return await self._keep(Entry("", protocol, key, only.digest, only.size), None, replace=replace)
        finally:
            await self.drop_parts(upload)
