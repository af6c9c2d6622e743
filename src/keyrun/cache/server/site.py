"""What every request to a server's cache works with."""

import asyncio
import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from keyrun.cache.core import Found
from keyrun.cache.disk import Disk
from keyrun.cache.entries import PART, Entry, Tier, statement
from keyrun.cache.flights import Flights
from keyrun.cache.rule import SERVER, Space
from keyrun.cache.server import writers
from keyrun.cache.server.index import Index, Removed
from keyrun.cache.server.quotas import Quotas
from keyrun.cache.server.tally import Tally
from keyrun.cache.server.writers import WRITERS, Writer
from keyrun.cache.values import State
from keyrun.db.server import Database
from keyrun.model.errors import MachineError
from keyrun.model.units import MIB
from keyrun.signing.dsse import Signer
from keyrun.store.blobs import Blobs

_log = logging.getLogger(__name__)


class Site:
    """Its plain methods block, and are safe to share between threads."""

    def __init__(
        self, db: Database, blobs: Blobs, staging: str, quotas: Quotas, signer: Signer, lease_s: float
    ) -> None:
        self.db, self.staging, self.quotas, self.signer = db, staging, quotas, signer
        self.lease_s = lease_s
        self.disk, self.index, self.tally = Disk(blobs, "server", 8 * MIB), Index(db, quotas), Tally(db)
        self._filling = Flights[Tier | None]()
        self._slow = ThreadPoolExecutor(16, "cache-fill")
        self._arriving: list[str] = []
        """The digests of blobs that are here before their records."""

    async def open(self, entry: Entry) -> Found | None:
        if found := self.disk.at_hand(entry):
            return found
        loop = asyncio.get_running_loop()
        tier = await self._filling.join(entry.digest, lambda: loop.run_in_executor(self._slow, self._fill, entry))
        return self.disk.at_hand(entry, tier) if tier else None

    def keep(self, entry: Entry, path: str | None, space: str, *, replace: bool) -> Entry | None:
        """`entry` names where it ends up, and `space` where it is for now. The record comes last."""
        signature = "" if entry.protocol == PART else self.signer.signature(statement(entry))
        entry, removed = entry._replace(space=space, signature=signature), [Removed(space, entry.digest, 0)]
        self._arriving.append(entry.digest)
        try:
            if path:
                self.disk.adopt(path, entry.digest, entry.size)
            if self.tally.uses and self.index.may_overflow(space, entry.size):
                self.tally.flush()  # or what was read a moment ago would look unused
            with self.db.transaction():
                if entry.writer != SERVER and not writers.alive(self.db, "id", entry.writer):
                    raise writers.unauthorized("the token ended while its upload was under way")
                is_added, gone = self.index.add(entry, replace=replace)
            removed = gone if is_added else removed
        finally:
            self._arriving.remove(entry.digest)
            self.discard(removed)
        return entry if is_added else None

    def end(self, writer_id: str, outcome: State) -> Writer:
        """Only a job that is alive and has finished publishes. The sessions that a token started end with it."""
        self.tally.flush()
        removed = []
        with self.db.transaction():
            for writer in WRITERS.select(self.db, "(id = ?1 OR parent = ?1) AND ended_at IS NULL", writer_id):
                grant, ending = writer.grant, outcome if writer.id == writer_id else "revoked"
                ending = ending if writer.state == "active" else "expired"
                if ending == "finished" and grant.writes and grant.destination and grant.writes != grant.destination:
                    removed += self.index.publish(grant.writes, grant.destination)
                removed += self.index.remove("space = ?", str(Space("pending", writer.repository, writer.id)))
                removed += self.index.remove_below(grant.parts, PART, f"{writer.id} ")
                WRITERS.update(self.db, writer.id, ended_at=time.time(), outcome=ending)
        self.discard(removed)
        return WRITERS.get(self.db, writer_id)

    def empty(self, repository: str) -> None:
        self.discard(self.index.remove("space IN (SELECT name FROM cache_spaces WHERE repository = ?)", repository))

    def discard(self, removed: Iterable[Removed]) -> None:
        self.delete_unused(each.digest for each in removed)

    def delete_unused(self, digests: Iterable[str]) -> None:
        """Losing a race with another server's upload of the same bytes costs one miss."""
        with suppress(MachineError):  # the daily sweep tries again
            for digest in self.index.unused(digests):
                if digest not in self._arriving:
                    self.disk.forget(digest)
                    self.disk.blobs.delete(digest)

    def _fill(self, entry: Entry) -> Tier | None:
        try:
            if self.disk.has(entry.digest) and self.disk.check(entry.digest):
                return "server"
            if self.disk.check(entry.digest):
                return "bucket"
        except MachineError as error:
            _log.warning(f"a cache entry is a miss: {error}")
            return None
        if entry.digest not in self._arriving:
            _log.warning("a cache entry's bytes were gone or damaged", extra={"digest": entry.digest})
            self.discard(self.index.remove("digest = ?", entry.digest))
        return None
