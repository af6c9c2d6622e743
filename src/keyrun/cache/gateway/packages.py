"""npm's, pip's and uv's way to the cache: a proxy, since a registry's address would end up in lockfiles.

It looks only into the traffic with registries that the server mirrors, and takes only their files from the cache.
"""

import asyncio
import hmac
import json
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import httpx

from keyrun.cache.core import Found
from keyrun.cache.gateway.passing import pass_on
from keyrun.cache.gateway.view import JobView
from keyrun.cache.protocols.packages import FILES
from keyrun.egress.addresses import Origin, below, comparable, origin_of
from keyrun.egress.authority import Authority
from keyrun.egress.lockfiles.python import file_name
from keyrun.egress.messages import FetchError, Reply, Request, page, reply
from keyrun.egress.routes.simple_pages import name_and_version
from keyrun.egress.server import Server
from keyrun.egress.settings.common import basic
from keyrun.egress.upstream import Upstream
from keyrun.model.units import GIB

_OWN_HEADERS = {"connection", "keep-alive", "transfer-encoding", "content-length", "expect", "host", "te", "upgrade"}


class PackageProxy(Server):
    max_body = GIB
    """A package that is being published passes through."""

    def __init__(
        self,
        view: JobView,
        loop: asyncio.AbstractEventLoop,
        secret: str,
        warn: Callable[[str], None],
        authority: Authority | None,
    ) -> None:
        self.authority = authority or Authority("keyrun cache gateway")
        super().__init__(
            self._respond, self.authority, lambda _: warn("a client does not trust the cache's gateway; see --without")
        )
        self._view, self._loop, self._login = view, loop, basic("keyrun", secret).encode()
        self._upstream = Upstream(view.staging, 1 << 62)
        mirrored = (each for each in view.upstreams if each.protocol in ("npm", "pypi"))
        self._origins = {origin_of(url)[1:] for each in mirrored for url in (each.url, each.files) if url}

    def stop(self) -> None:
        super().stop()
        self._upstream.close()

    def admits(self, headers: Mapping[str, str]) -> bool:
        return hmac.compare_digest(headers.get("proxy-authorization", "").encode("latin-1"), self._login)

    def tunnel(self, client: socket.socket, target: Origin) -> None:
        if target[1:] in self._origins:
            return super().tunnel(client, target)
        return pass_on(client, target)

    def _respond(self, request: Request) -> Reply:
        with suppress(OSError):
            if found := self._cached(request):
                kind = {"content-type": "application/octet-stream"}
                return Reply(open(found.path, "rb"), found.entry.digest, found.entry.size, kind)
        sent = {
            name: value for name, value in request.headers.items() if name not in _OWN_HEADERS and name[:6] != "proxy-"
        }
        try:
            status, headers, body, _ = self._upstream.forward(request.method, request.url, sent, request.body)
        except (httpx.HTTPError, httpx.InvalidURL, FetchError, OSError, UnicodeError) as error:
            origin = origin_of(request.url)
            if _is_about_tls(error):  # the client has its own certificate, or its own idea of whom to trust
                self._origins.discard(origin[1:])
            failed = page(f"keyrun: {origin} could not be reached\n".encode(), status=502)
            return failed._replace(headers={"connection": "close"})
        dropped = _OWN_HEADERS - {"content-length"} if request.method == "HEAD" else _OWN_HEADERS
        return reply(body, {name: value for name, value in headers.items() if name not in dropped}, status=status)

    def _cached(self, request: Request) -> Found | None:
        if request.method != "GET" or "range" in request.headers or not (wanted := self._file_at(request.url)):
            return None

        async def download(protocol: str, path: str) -> Found | None:
            started, found = time.monotonic(), await self._view.download(protocol, path)
            source = json.dumps(comparable(request.url.partition("?")[0]))[1:-1]
            if found and found.entry.header_values.get("source", source) == source:
                self._view.restored(found, found.entry.size, time.monotonic() - started)
                return found
            self._view.missed(protocol)
            return None

        return asyncio.run_coroutine_threadsafe(download(*wanted), self._loop).result()

    def _file_at(self, url: str) -> tuple[str, str] | None:
        npm, pypi = self._view.upstream("npm"), self._view.upstream("pypi")
        if npm and "?" not in url and FILES["npm"].fullmatch(path := below(npm.url, url) or ""):
            return "npm", path
        if pypi and origin_of(url) in [origin_of(each) for each in (pypi.url, pypi.files) if each]:
            filename = file_name(url)
            if name := name_and_version(filename.removesuffix(".metadata"))[0]:
                return "pypi", f"files/{name}/{filename}"
        return None


def _is_about_tls(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLError) or _is_about_tls(error.__cause__ or error.__context__)
    )
