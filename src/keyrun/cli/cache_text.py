"""The cache's values as text."""

from collections.abc import Sequence

from keyrun.cache import values
from keyrun.cli.text import table
from keyrun.model.units import format_duration, format_size
from keyrun.model.wording import counted


def stats(value: values.Stats) -> str:
    parts = [[f"{_held(value)} stored."]]
    if value.hit_rate is None:
        parts[0].append(f"Nothing was asked for in {counted(value.days, 'day')}.")
    else:
        asked = f"{value.hit_rate:.0%} of {counted(value.hits + value.misses, 'look-up')} hit"
        parts[0].append(f"In {counted(value.days, 'day')}, {asked}, and restored {format_size(value.bytes_restored)}.")
    protocols = [
        (p.protocol, f"{p.hit_rate or 0:.0%}", str(p.hits), str(p.misses), format_size(p.bytes))
        for p in value.protocols
    ]
    tiers = [(t.tier, str(t.restores), format_size(t.bytes), format_duration(t.seconds)) for t in value.tiers]
    spaces = [
        (s.kind, s.repository, s.scope, str(s.entries), f"{format_size(s.bytes)} of {format_size(s.quota)}")
        for s in value.spaces
    ]
    writers = [
        (w.writer, w.repository, w.token_class, w.state, str(w.entries), format_size(w.bytes), w.name)
        for w in value.writers
    ]
    parts += _table("protocol, hit rate, hits, misses, restored", protocols)
    parts += _table("tier, restores, bytes, time", tiers)
    parts += _table("space, repository, scope, entries, size", spaces)
    parts += _table("writer, repository, class, state, entries, size, name", writers)
    parts += _table("mirror of, upstream", [(each.name or each.protocol, each.url) for each in value.upstreams])
    return _joined(parts)


def purge(value: values.Purge) -> str:
    done = (
        f"Removed {_held(value)}. {value.writer} can write no more." if value.is_done else f"{_held(value)} would go."
    )
    return _joined([[done], *_readers(value.readers)])


def ended(value: values.WriterInfo) -> str:
    return f"{value.writer} is {value.state}, and has {_held(value)}."


def details(value: values.WriterDetails) -> str:
    own = value.writer
    head = f"{own.writer} ({own.name}): {own.token_class} in {own.repository}, {own.state}, made by {own.made_by}."
    entries = [(e.protocol, e.key, format_size(e.size), e.space) for e in value.entries]
    restores = [
        (r.at, r.protocol, r.key, r.tier, str(r.times), format_size(r.bytes), format_duration(r.seconds))
        for r in value.restores
    ]
    listed = _table("wrote, key, size, space", entries) + _table(
        "restored, protocol, key, tier, times, bytes, time", restores
    )
    return _joined([[head, f"It has {_held(own)}."], *listed, *_readers(value.readers)])


def _readers(readers: list[values.Reader]) -> list[list[str]]:
    rows = [
        (r.writer.writer, r.writer.token_class, str(r.reads), r.last_at, str(r.writer.entries), r.writer.name)
        for r in readers
    ]
    is_spread = any(r.writer.entries and r.writer.token_class == "protected" for r in readers)
    advice = [["A protected reader may have built its own entries from these. If they were bad, purge it too."]]
    return (
        _table("read by, class, reads, last, own entries, name", rows) or [["Nobody else has read its entries."]]
    ) + advice * is_spread


def _held(value: values.Stats | values.Purge | values.WriterInfo) -> str:
    return f"{counted(value.entries, 'entry', 'entries')} ({format_size(value.bytes)})"


def _table(headings: str, rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [table([headings.split(", "), *rows])] if rows else []


def _joined(parts: list[list[str]]) -> str:
    return "\n\n".join(map("\n".join, parts))
