"""Which protocol answers a path, and how each wants to hear a refusal."""

import logging
import re
from collections.abc import Awaitable, Callable

from keyrun.cache.calls import Call, no_route
from keyrun.cache.core import Cache
from keyrun.cache.protocols import actions, bazel, gradle, nx, oci, packages, turbo, webdav
from keyrun.model.errors import KeyrunError, MachineError
from keyrun.model.plain import plain_error

Handler = Callable[[Call, Cache, str], Awaitable[None]]

PREFIXES = ("/cache/", "/twirp/", "/v2/")
WITH_LINKS = ("/cache/actions/", "/cache/npm/", "/cache/pypi/", "/twirp/")
_HANDLERS: dict[str, Handler] = {
    "turbo": turbo.serve,
    "nx": nx.serve,
    "bazel": bazel.serve,
    "gradle": gradle.serve,
    "webdav": webdav.serve,
    "actions": actions.serve,
    "go": packages.serve_go,
    "npm": packages.serve_npm,
    "pypi": packages.serve_pypi,
}
_STATUSES = {"unauthorized": 401, "forbidden": 403, "conflict": 409, "too_large": 413, "upstream_failed": 502}
_OCI_CODES = {401: "UNAUTHORIZED", 403: "DENIED", 404: "NAME_UNKNOWN", 413: "SIZE_INVALID"}

_log = logging.getLogger(__name__)


def serve(call: Call, cache: Cache, path: str) -> Awaitable[None]:
    _, first, rest = path.split("/", 2)
    if first == "v2":
        return oci.serve(call, cache, rest)
    if first == "twirp":
        return actions.serve_twirp(call, cache, rest)
    name, _, rest = rest.partition("/")
    if name not in _HANDLERS:
        raise no_route()
    return _HANDLERS[name](call, cache, rest)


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
    if path.startswith("/v2/"):
        code = "DIGEST_INVALID" if error.code == "bad_digest" else _OCI_CODES.get(status, "UNSUPPORTED")
        await call.answer_json({"errors": [{"code": code, "message": error.message}]}, status, headers)
    elif path.startswith("/twirp/"):
        await call.answer_json({"code": error.code, "msg": error.message}, status, headers)
    elif path.startswith("/cache/actions/"):  # as its clients read one
        kind = "ArtifactCacheItemAlreadyExistsException" if status == 409 else error.code
        await call.answer_json(plain_error(error) | {"message": error.message, "typeKey": kind}, status, headers)
    elif re.match("/cache/(nx|go|pypi)/", path):  # these show a body to their user only if it is text
        text = f"{error.message}\n".encode(errors="replace")
        await call.answer(status, text, headers | {"content-type": "text/plain"})
    else:
        await call.answer_json(plain_error(error), status, headers)
