"""Turborepo's remote cache. The team that it names is ignored: the token says whose entries these are."""

import re

from keyrun.cache.calls import Call, no_route
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import Cache
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.reading import read

_ARTIFACT = re.compile(r"v8/artifacts/([\w.-]{1,200})", re.ASCII)


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not (match := _ARTIFACT.fullmatch(path)):
        raise no_route()
    if (key := match[1]) == "status":
        await call.answer_json({"status": "enabled"})
    elif key == "events":
        await call.answer_json({})
    elif call.method == "PUT":
        await cache.put("turbo", key, call.chunks(cache.max_entry), call.headers_from("x-artifact-"))
        await call.answer_json({"urls": [key]})
    else:
        await read(call, cache, "turbo", key)


def turbo(gateway: Gateway) -> Env:
    return {"TURBO_API": f"http://{gateway.address}/cache/turbo", "TURBO_TOKEN": gateway.token, "TURBO_TEAM": "keyrun"}


PROTOCOLS = [Protocol("turbo", [Route("/cache/turbo/", serve)], [turbo], wires_pools=True, headers="x-artifact-.+")]
