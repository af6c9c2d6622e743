"""What several protocols have in common: bytes under a key, by GET and HEAD."""

from keyrun.cache.calls import BYTES, Call, no_route
from keyrun.cache.core import Cache


async def read(call: Call, cache: Cache, protocol: str, key: str) -> None:
    if call.method == "GET":
        if found := await cache.open(protocol, key):
            kept = found.entry.headers
            return await call.restore(cache, found, BYTES | found.entry.header_values if kept else BYTES)
        cache.missed(protocol)
    elif call.method != "HEAD":
        raise no_route()
    elif entry := (await cache.find(protocol, [key])).get(key):
        return await call.answer_head(entry.size, BYTES | entry.header_values)
    return await call.answer(404)
