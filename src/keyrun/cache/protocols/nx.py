"""Nx's self-hosted remote cache."""

import re

from keyrun.cache.calls import Call, no_route
from keyrun.cache.catalog import Protocol, Route, as_text
from keyrun.cache.core import Cache
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.reading import read
from keyrun.model.errors import KeyrunError

_ENTRY = re.compile(r"v1/cache/([\w.-]{1,200})", re.ASCII)


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not (match := _ENTRY.fullmatch(path)):
        raise no_route()
    if call.method != "PUT":
        return await read(call, cache, "nx", match[1])
    # Any other status than these three fails the build.
    try:
        is_new = await cache.put("nx", match[1], call.chunks(cache.max_entry), replace=False)
    except KeyrunError as error:
        return await call.answer(403, error.message.encode(), {"content-type": "text/plain"})
    return await call.answer(200 if is_new else 409)


def nx(gateway: Gateway) -> Env:
    name = "NX_SELF_HOSTED_REMOTE_CACHE_"
    return {f"{name}SERVER": f"http://{gateway.address}/cache/nx", f"{name}ACCESS_TOKEN": gateway.token}


PROTOCOLS = [Protocol("nx", [Route("/cache/nx/", serve, as_text)], [nx], wires_pools=True, is_unchanging=True)]
