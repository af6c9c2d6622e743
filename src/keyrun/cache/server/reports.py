"""What the records say of the cache, and purging a writer."""

import time
from collections.abc import Sequence
from typing import Any, get_args

from keyrun.cache import values
from keyrun.cache.entries import PART, Entry, Tier, statement
from keyrun.cache.rule import Space
from keyrun.cache.server.site import Site
from keyrun.cache.server.tally import MISS
from keyrun.cache.server.writers import WRITERS, Writer
from keyrun.db.protocol import marks
from keyrun.db.server import Database
from keyrun.model.times import DAY_S, timestamp
from keyrun.signing.dsse import envelope_of

_LISTED = 100
_FAMILY = "(SELECT id FROM cache_writers WHERE id = ?1 OR parent = ?1)"
"""A writer, and the jobs that it started."""


def info(db: Database, writer: Writer) -> values.WriterInfo:
    query = f"SELECT count(*), coalesce(sum(size), 0) FROM cache_entries WHERE writer IN {_FAMILY}"
    held = map(int, db.execute(query, (writer.id,))[0])
    ends = timestamp(writer.expires_at) if writer.expires_at and writer.state == "active" else None
    return values.WriterInfo(writer.id, *writer[2:8], writer.state, timestamp(writer.created_at), ends, *held)


def stats(site: Site, repositories: Sequence[str] | None, days: int, upstreams: list[values.Upstream]) -> values.Stats:
    """With None, of every repository."""
    site.tally.flush()
    db, named = site.db, repositories or ()
    within = "1 = 1" if repositories is None else f"repository IN ({marks(named)})"
    query = f"""SELECT protocol, tier, sum(times), sum(bytes), sum(seconds) FROM cache_counts
                WHERE day > ? AND {within} GROUP BY protocol, tier"""
    counts = db.execute(query, (int(time.time() // DAY_S) - days, *named))

    def total(rows: list[Any]) -> tuple[int, int, float]:
        return int(sum(row[2] for row in rows)), int(sum(row[3] for row in rows)), round(sum(r[4] for r in rows), 3)

    def rates(rows: list[Any]) -> tuple[int, int, float | None, int, float]:
        """What had to come from an upstream was restored, but is no hit."""
        hits, misses = (
            total([row for row in rows if (row[1] in (MISS, "upstream")) == kind]) for kind in (False, True)
        )
        return hits[0], misses[0], hits[0] / (hits[0] + misses[0]) if rows else None, hits[1], hits[2]

    protocols = [
        values.ProtocolStats(name, *rates([row for row in counts if row[0] == name]))
        for name in sorted({row[0] for row in counts})
    ]
    by_tier = {tier: [row for row in counts if row[1] == tier] for tier in get_args(Tier)}
    tiers = [values.TierStats(tier, *total(rows)) for tier, rows in by_tier.items() if rows]
    held = f"FROM cache_spaces WHERE ({within} OR repository = '') AND kind != 'parts'"
    spaces = [
        values.SpaceStats(*Space.named(name), entries, size, site.quotas.of(Space.named(name)))
        for name, entries, size in db.execute(
            f"SELECT name, entries, bytes {held} ORDER BY 3 DESC LIMIT ?", (*named, _LISTED)
        )
    ]
    entries, size = db.execute(f"SELECT coalesce(sum(entries), 0), coalesce(sum(bytes), 0) {held}", named)[0]
    of_note = "(kind != 'session' AND ended_at IS NULL OR EXISTS (SELECT 1 FROM cache_entries WHERE writer = id))"
    writers = WRITERS.select(db, f"{within} AND {of_note} ORDER BY created_at DESC LIMIT ?", *named, _LISTED)
    listed = protocols, tiers, spaces, [info(site.db, writer) for writer in writers], upstreams
    hits, misses, hit_rate, restored, _ = rates(counts)
    return values.Stats(days, hits, misses, hit_rate, restored, int(entries), int(size), *listed)


def details(site: Site, writer: Writer, limit: int) -> values.WriterDetails:
    site.tally.flush()
    condition = f"writer IN {_FAMILY} AND protocol != ?2 ORDER BY created_at DESC LIMIT ?3"
    entries = [_signed(site, writer, entry) for entry in site.index.select(condition, writer.id, PART, limit)]
    query = f"""SELECT at, reader, protocol, key, tier, times, bytes, seconds FROM cache_restores
                WHERE reader IN {_FAMILY} ORDER BY at DESC LIMIT ?2"""
    restores = [values.Restore(timestamp(at), *rest) for at, *rest in site.db.execute(query, (writer.id, limit))]
    return values.WriterDetails(
        info(site.db, writer), entries, restores, _readers(site, writer), site.signer.public_key.hex()
    )


def purge(site: Site, writer: Writer, *, is_dry: bool) -> values.Purge:
    """Look-ups always come here, so no tier serves an entry once its record is gone. Nodes drop the bytes later."""
    if is_dry:
        site.tally.settle()
        held = info(site.db, writer)
        return values.Purge(writer.id, held.entries, held.bytes, _readers(site, writer), is_done=False)
    with site.db.transaction():
        # Later than the last, whatever this server's clock says, for nodes ask for what is after that.
        now = max(time.time(), (site.db.value("SELECT max(at) FROM cache_purged") or 0) + 0.001)
        query = f"UPDATE cache_writers SET ended_at = coalesce(ended_at, ?2), outcome = 'purged' WHERE id IN {_FAMILY}"
        site.db.execute(query, (writer.id, now))
        removed = site.index.remove(f"writer IN {_FAMILY}", writer.id)
        digests = {each.digest for each in removed}
        site.db.executemany("INSERT INTO cache_purged VALUES (?, ?, ?)", [(now, writer.repository, d) for d in digests])
    site.discard(removed)
    site.tally.settle()
    return values.Purge(
        writer.id, len(removed), sum(each.size for each in removed), _readers(site, writer), is_done=True
    )


def _readers(site: Site, writer: Writer) -> list[values.Reader]:
    query = f"""SELECT reader, sum(reads), min(first_at), max(last_at) FROM cache_reads WHERE writer IN {_FAMILY}
                GROUP BY reader ORDER BY 3"""
    return [
        values.Reader(info(site.db, WRITERS.get(site.db, reader)), int(reads), timestamp(first_at), timestamp(last_at))
        for reader, reads, first_at, last_at in site.db.execute(query, (writer.id,))
    ]


def _signed(site: Site, writer: Writer, entry: Entry) -> values.SignedEntry:
    is_pending = Space.named(entry.space).kind == "pending"
    as_signed = entry._replace(space=str(Space("shared", writer.repository))) if is_pending else entry
    envelope = envelope_of(statement(as_signed), site.signer.key_id, entry.signature)
    return values.SignedEntry(*entry[:5], envelope.decode())
