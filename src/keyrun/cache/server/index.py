"""The records of entries, and each space's running size."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from keyrun.cache.catalog import declared
from keyrun.cache.entries import Entry
from keyrun.cache.rule import Space
from keyrun.cache.server.quotas import OVERHEAD, Quotas
from keyrun.db.protocol import batches, marks
from keyrun.db.quick import QuickReads
from keyrun.db.server import Database

_COLUMNS = ", ".join(Entry._fields)
_AFTER_ALL = "\U0010ffff"


class Removed(NamedTuple):
    space: str
    digest: str
    size: int


class Index:
    """Whatever changes it returns what it removed, whose blobs may now be needless."""

    def __init__(self, db: Database, quotas: Quotas) -> None:
        self._db = db
        self._quotas = quotas
        self.quick = QuickReads(db)

    async def get(self, spaces: tuple[str, ...], protocol: str, key: str) -> Entry | None:
        """As it was when the newest request arrived, or later."""
        rows = await self.quick.rows(_one_key(len(spaces)), (*spaces, protocol, key)) if spaces else ()
        if len(rows) > 1:
            return min(map(Entry._make, rows), key=lambda entry: spaces.index(entry.space))
        return Entry._make(rows[0]) if rows else None

    def get_many(self, spaces: Sequence[str], protocol: str, keys: Iterable[str]) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for batch in batches(keys):
            for space in reversed(spaces):
                condition = f"space = ? AND protocol = ? AND key IN ({marks(batch)})"
                found |= {entry.key: entry for entry in self.select(condition, space, protocol, *batch)}
        return found

    def below(self, space: str, protocol: str, prefix: str, limit: int) -> list[Entry]:
        """The newest first."""
        condition = "space = ? AND protocol = ? AND key >= ? AND key < ? ORDER BY created_at DESC LIMIT ?"
        return self.select(condition, space, protocol, prefix, prefix + _AFTER_ALL, limit)

    def select(self, condition: str, *values: Any) -> list[Entry]:
        return list(
            map(Entry._make, self._db.execute(f"SELECT {_COLUMNS} FROM cache_entries WHERE {condition}", values))
        )

    def add(self, entry: Entry, *, replace: bool) -> tuple[bool, list[Removed]]:
        place, now = "space = ? AND protocol = ? AND key = ?", time.time()
        with self._db.transaction():
            if old := self.select(place, *entry[:3]):
                if not replace:
                    return False, []
                # Its first writer stays, so that a purge of that one still finds it.
                if (old[0].digest, old[0].headers) == (entry.digest, entry.headers):
                    self._db.execute(f"UPDATE cache_entries SET used_at = ? WHERE {place}", (now, *entry[:3]))
                    return True, []
            removed = self.remove(place, *entry[:3]) if old else []
            self._db.execute(f"INSERT INTO cache_entries VALUES ({marks(entry)}, ?, ?)", (*entry, now, now))
            self._resize(entry.space, 1, entry.size)
            return True, removed + self.evict(entry.space)

    def publish(self, pending: str, shared: str) -> list[Removed]:
        unchanging = [name for name, protocol in declared().items() if protocol.is_unchanging]
        with self._db.transaction():
            # As in `add`, an entry stays with its first writer if it cannot change or would not.
            stays = f"""SELECT 1 FROM cache_entries old WHERE old.space = ? AND old.protocol = cache_entries.protocol
                        AND old.key = cache_entries.key AND (old.protocol IN ({marks(unchanging)})
                        OR (old.digest = cache_entries.digest AND old.headers = cache_entries.headers))"""
            removed = self.remove(f"space = ? AND EXISTS ({stays})", pending, shared, *unchanging)
            same_key = "(protocol, key) IN (SELECT protocol, key FROM cache_entries WHERE space = ?)"
            removed += self.remove(f"space = ? AND {same_key}", shared, pending)
            query = "UPDATE cache_entries SET space = ?1, used_at = ?2 WHERE space = ?3 RETURNING size"
            sizes = self._db.column(query, shared, time.time(), pending)
            self._resize(pending, -len(sizes), -sum(sizes))
            self._resize(shared, len(sizes), sum(sizes))
            return removed + self.evict(shared)

    def remove_below(self, space: str, protocol: str, prefix: str) -> list[Removed]:
        return self.remove(
            "space = ? AND protocol = ? AND key >= ? AND key < ?", space, protocol, prefix, prefix + _AFTER_ALL
        )

    def remove(self, condition: str, *values: Any) -> list[Removed]:
        with self._db.transaction():
            query = f"DELETE FROM cache_entries WHERE {condition} RETURNING space, digest, size"
            removed, sizes = list(map(Removed._make, self._db.execute(query, values))), defaultdict(list)
            for each in removed:
                sizes[each.space].append(each.size)
            for space, listed in sizes.items():
                self._resize(space, -len(listed), -sum(listed))
        return removed

    def may_overflow(self, name: str, size: int) -> bool:
        held = self._db.value(f"SELECT bytes + entries * {OVERHEAD} FROM cache_spaces WHERE name = ?", name) or 0
        return bool(held + size + OVERHEAD > self._quotas.of(Space.named(name)))

    def evict(self, name: str) -> list[Removed]:
        """A space makes room only in itself. So does one repository's set of overlays."""
        space, charged = Space.named(name), f"SELECT sum(bytes + entries * {OVERHEAD}) FROM cache_spaces WHERE"
        removed = []
        while (excess := int(self._db.value(f"{charged} name = ?", name) or 0) - self._quotas.of(space)) > 0:
            removed += self._remove_oldest(name, excess, float("inf"))
        overlays, quota = "kind = 'overlay' AND repository = ?", self._quotas.of_repository(space.repository).overlays
        while space.kind == "overlay":
            if (excess := int(self._db.value(f"{charged} {overlays}", space.repository) or 0) - quota) <= 0:
                break
            oldest = "SELECT min(used_at) FROM cache_entries WHERE space = name"
            query = f"SELECT name, ({oldest}) AS oldest FROM cache_spaces WHERE {overlays} ORDER BY oldest LIMIT 2"
            (first, _), *others = self._db.execute(query, (space.repository,))
            removed += self._remove_oldest(first, excess, others[0][1] if others else float("inf"))
        return removed

    def unused(self, digests: Iterable[str]) -> list[str]:
        found: list[str] = []
        for batch in batches(dict.fromkeys(digests)):
            used = set(
                self._db.column(f"SELECT DISTINCT digest FROM cache_entries WHERE digest IN ({marks(batch)})", *batch)
            )
            found += (digest for digest in batch if digest not in used)
        return found

    def _remove_oldest(self, space: str, excess: int, until: float) -> list[Removed]:
        query = "SELECT protocol, key, size, used_at FROM cache_entries WHERE space = ? ORDER BY used_at LIMIT 100"
        removed: list[Removed] = []
        for protocol, key, size, used_at in (rows := self._db.execute(query, (space,))):
            if excess <= 0 or (removed and used_at > until):
                break
            removed += self.remove("space = ? AND protocol = ? AND key = ?", space, protocol, key)
            excess -= size + OVERHEAD
        if not rows:  # its size was wrong, and would keep its caller going for ever
            self._db.execute("DELETE FROM cache_spaces WHERE name = ?", (space,))
        return removed

    def _resize(self, name: str, entries: int, size: int) -> None:
        query = """INSERT INTO cache_spaces AS old VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE
                   SET entries = old.entries + excluded.entries, bytes = old.bytes + excluded.bytes RETURNING entries"""
        if self._db.value(query, name, *Space.named(name)[:2], entries, size) <= 0:
            self._db.execute("DELETE FROM cache_spaces WHERE name = ?", (name,))


@cache
def _one_key(spaces: int) -> str:
    return f"SELECT {_COLUMNS} FROM cache_entries WHERE space IN ({marks(range(spaces))}) AND protocol = ? AND key = ?"
