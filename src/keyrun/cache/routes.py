"""Which protocol answers a path, or words a refusal."""

import logging
from collections.abc import Awaitable

from keyrun.cache.calls import Call, no_route
from keyrun.cache.catalog import as_json, declared
from keyrun.cache.core import Cache
from keyrun.model.errors import KeyrunError, MachineError

_ROUTES = {route.prefix: route for protocol in declared().values() for route in protocol.routes}
PREFIXES = tuple(sorted({f"/{prefix.split('/')[1]}/" for prefix in _ROUTES}))
WITH_LINKS = tuple(prefix for prefix, route in _ROUTES.items() if route.has_links)
_STATUSES = {"unauthorized": 401, "forbidden": 403, "conflict": 409, "too_large": 413, "upstream_failed": 502}

_log = logging.getLogger(__name__)


def serve(call: Call, cache: Cache, path: str) -> Awaitable[None]:
    _, first, rest = path.split("/", 2)
    if first == "cache":
        name, _, rest = rest.partition("/")
        first = f"cache/{name}"
    if not (route := _ROUTES.get(f"/{first}/")):
        raise no_route()
    return route.serve(call, cache, rest)


async def refuse(call: Call, path: str, error: Exception) -> None:
    if isinstance(error, FileNotFoundError):
        error = KeyrunError("unknown_entry", "the entry has just been evicted", "It is a miss.")
    if not isinstance(error, KeyrunError):
        _log.error("a request to the cache failed", exc_info=error)
        error = MachineError("internal", f"the cache failed: {type(error).__name__}", "Its log has the details.")
    if call.is_answered:
        return  # the body is short, which tells the client
    status = 503 if isinstance(error, MachineError) else 404 if error.code.startswith("unknown_") else 400
    status = _STATUSES.get(error.code, status)
    headers = {"www-authenticate": 'Basic realm="keyrun"'} if status == 401 else {}
    refusal = next((route.refusal for prefix, route in _ROUTES.items() if path.startswith(prefix)), as_json)
    if isinstance(body := refusal(error, status), str):
        await call.answer(status, body.encode(errors="replace"), headers | {"content-type": "text/plain"})
    else:
        await call.answer_json(body, status, headers)
