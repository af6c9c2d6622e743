"""The routes that a gateway calls. Each entry comes with its signature, so that damage on the way shows."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, get_args

from keyrun.cache import wire
from keyrun.cache.calls import BYTES, Call, no_route, text_of, texts_of
from keyrun.cache.catalog import build_protocols
from keyrun.cache.core import Found
from keyrun.cache.entries import Entry, Tier, bad_request, is_key
from keyrun.cache.server import sessions
from keyrun.cache.server.tally import MISS
from keyrun.cache.server.view import View
from keyrun.model.errors import UsageError


async def serve(call: Call, view: View, path: str) -> None:
    if (handle := _ROUTES.get(f"{call.method} {path}")) is None:
        raise no_route()
    await handle(call, view)


async def _get(call: Call, view: View) -> None:
    query = call.query
    if not (entry := await view.entry(_protocol(query), text_of(query, "key"))):
        return await call.answer(404)
    if call.header("if-none-match") == entry.digest:
        return await call.answer(304, headers={wire.ENTRY: _described(view, entry)})
    return await _patiently(call, view, view.site.open(entry), lambda: 0)


async def _download(call: Call, view: View) -> None:
    protocol = _protocol(query := call.query, wire.DOWNLOAD_PROTOCOLS)
    await _patiently(
        call, view, view.download(protocol, text_of(query, "key")), lambda: view.downloads.progress(protocol)
    )


async def _patiently(call: Call, view: View, opening: Awaitable[Found | None], progress: Callable[[], int]) -> None:
    try:
        async with asyncio.timeout(wire.PATIENCE_S):
            found = await opening
    except TimeoutError:
        return await call.answer(202, headers={wire.PROGRESS: str(progress() + view.site.disk.blobs.chunks_moved)})
    if not found:
        return await call.answer(404)
    about = {wire.ENTRY: _described(view, found.entry), wire.TIER: found.tier}
    if call.header("if-none-match") == found.entry.digest:
        return await call.answer(304, headers=about)
    await call.send_bytes(found, BYTES | about)
    return None


async def _put(call: Call, view: View) -> None:
    query, headers = call.query, None
    with suppress(ValueError, RecursionError):
        headers = json.loads(call.header(wire.HEADERS) or "{}")
    if not isinstance(headers, dict) or not all(isinstance(value, str) for value in headers.values()):
        raise bad_request(f"{wire.HEADERS} must be a JSON object of texts")
    sent = call.chunks(view.max_entry)
    await view.put(
        _protocol(query), text_of(query, "key"), sent, headers, replace="once" not in query, digest=query.get("digest")
    )
    await call.answer(204)


async def _find(call: Call, view: View) -> None:
    sent = await call.document()
    found = await view.find(_protocol(sent), texts_of(sent, "keys", wire.MAX_KEYS))
    await call.answer_json({"entries": [_described(view, entry) for entry in found.values()]})


async def _search(call: Call, view: View) -> None:
    sent = await call.document()
    entry = await view.search(_protocol(sent), texts_of(sent, "keys", 100))
    await call.answer_json({"entries": [_described(view, entry)] if entry else []})


async def _report(call: Call, view: View) -> None:
    """Only the figures are a gateway's word. Who read an entry is noted when it is asked for."""
    listed = (await call.document()).get("restores")
    if not isinstance(listed, list) or len(listed) > wire.MAX_RESTORES or not all(map(_is_restore, listed)):
        raise bad_request("restores must be a list of [protocol, key, tier, times, bytes, seconds]")
    for each in listed:
        view.count(*each)
    await call.answer_json({})


async def _renew(call: Call, view: View) -> None:
    await asyncio.to_thread(sessions.renew, view.site, view.writer)
    await call.answer_json({})


async def _finish(call: Call, view: View) -> None:
    if view.writer.kind != "session":
        raise UsageError("forbidden", "only whoever made this token can end it", "See `keyrun cache finish`.")
    outcome: Any = "finished" if (await call.document()).get("passed") is True else "failed"
    await call.answer_json({"state": (await asyncio.to_thread(view.site.end, view.writer.id, outcome)).state})


async def _purged(call: Call, view: View) -> None:
    """The blobs that a node should drop, a page at a time."""
    after = (await call.document()).get("after") or [time.time(), ""]
    if not isinstance(after, list) or len(after) != 2 or not _is_amount(after[0]) or not isinstance(after[1], str):
        raise bad_request("after must be what the last answer gave")
    query = "SELECT at, digest FROM cache_purged WHERE (at, digest) > (?, ?) AND repository = ? ORDER BY 1, 2 LIMIT ?"
    rows = await asyncio.to_thread(view.site.db.execute, query, (*after, view.writer.repository, wire.PURGED_PAGE))
    await call.answer_json({"digests": [digest for _, digest in rows], "after": rows[-1] if rows else after})


def _described(view: View, entry: Entry) -> str:
    is_own = entry.space == view.grant.writes
    return json.dumps(entry._replace(space=view.grant.destination or "") if is_own else entry)


def _protocol(sent: Mapping[str, Any], known: tuple[str, ...] = ()) -> str:
    known = known or build_protocols()
    if (protocol := text_of(sent, "protocol")) not in known:
        raise bad_request(f"protocol must be one of {', '.join(known)}")
    return protocol


def _is_amount(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**40  # type: ignore[operator]


def _is_restore(row: object) -> bool:
    match row:
        case [str(protocol), str(key), str(tier), int(), int(), int() | float()] if all(map(_is_amount, row[3:])):
            is_known = protocol in build_protocols() + wire.DOWNLOAD_PROTOCOLS and tier in (*get_args(Tier), MISS)
            return is_known and (not key or is_key(key))
    return False


_ROUTES: dict[str, Callable[[Call, View], Awaitable[None]]] = {
    "GET entry": _get,
    "PUT entry": _put,
    "GET download": _download,
    "POST find": _find,
    "POST search": _search,
    "POST report": _report,
    "POST renew": _renew,
    "POST finish": _finish,
    "POST purged": _purged,
}
