"""Go modules, npm and PyPI, as registries. The dependency proxy's routes know their formats."""

import re
from functools import partial

from keyrun.cache.calls import Call, no_route
from keyrun.cache.catalog import Protocol, Route, as_text
from keyrun.cache.core import Cache
from keyrun.model.errors import UsageError

FILES = {
    "go": re.compile(r".+/@v/v\d+\.\d+\.\d+[^/]*\.(mod|zip|info)"),
    "npm": re.compile(r".+/-/.+\.tgz"),
    "pypi": re.compile(r"files/[^/]+/[^/]+"),
}
"""The paths whose bytes never change."""


async def serve(protocol: str, call: Call, cache: Cache, path: str) -> None:
    if call.method not in ("GET", "HEAD") or len(path) > 500:
        raise no_route()
    if FILES[protocol].fullmatch(path):
        if found := await cache.download(protocol, path):
            return await call.restore(cache, found)
        cache.missed(protocol)
    # A branch may be named like a version, and go asks what that stands for in the same way.
    is_page = path.endswith(".info") or not FILES[protocol].fullmatch(path)
    if is_page and (page := await cache.page(protocol, path, call.header("accept"), call.url("/cache"))):
        return await call.answer(200, page.data, {"content-type": page.content_type})
    raise UsageError("unknown_entry", "the cache cannot get that from its upstream", "Ask the upstream itself.")


PROTOCOLS = [
    Protocol("go", [Route("/cache/go/", partial(serve, "go"), as_text)], is_download=True),
    Protocol("npm", [Route("/cache/npm/", partial(serve, "npm"), has_links=True)], is_download=True),
    Protocol("pypi", [Route("/cache/pypi/", partial(serve, "pypi"), as_text, has_links=True)], is_download=True),
]
