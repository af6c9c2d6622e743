"""Gradle's HTTP build cache."""

import re

from keyrun.cache.calls import Call, no_route
from keyrun.cache.core import Cache
from keyrun.cache.protocols.plain import read
from keyrun.model.errors import UsageError

_KEY = re.compile(r"[\w.-]{1,200}", re.ASCII)


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not _KEY.fullmatch(path):
        raise no_route()
    if call.method != "PUT":
        return await read(call, cache, "gradle", path)
    try:
        await cache.put("gradle", path, call.chunks(cache.max_entry))
    except UsageError as error:
        if error.code not in ("forbidden", "too_large"):
            raise
        # After one refusal, Gradle would not even read for the rest of the build.
        return await call.answer(200, f"discarded: {error.message}\n".encode(), {"content-type": "text/plain"})
    return await call.answer(200)
