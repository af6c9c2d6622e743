"""Talking to upstreams: connections kept alive, brief retries, and credentials kept to their origin."""

import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple
from urllib.parse import urljoin
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

from keyrun.egress.addresses import Origin, normalized, origin_of
from keyrun.egress.messages import Denied, NotFound, TooLarge, Unavailable, unlisted
from keyrun.egress.once import Once
from keyrun.egress.settings.trust import upstream_context
from keyrun.model.units import MIB, format_size

Authorize = Callable[[str], str | None]
"""Gives the Authorization header for an address."""

SILENCE_S = 60
_TIMEOUTS = {"connect": 10, "read": SILENCE_S, "write": SILENCE_S, "pool": None}
_PAUSES_S = (0.2, 0.6, 1.5)
_OUTAGE_S = 10
"""For this long after an origin was given up on, it gets no retries."""
_MAX_REDIRECTS = 10
_MAX_PAGE = 256 * MIB
_IN_MEMORY = 2 * MIB
_REDIRECTS = (301, 302, 303, 307, 308)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: IO[bytes]
    url: str


class Page(NamedTuple):
    data: bytes
    content_type: str
    url: str
    """After redirects."""


class Upstream:
    """Safe to share between threads."""

    def __init__(self, scratch: str, max_size: int, *, has_logins: bool = True) -> None:
        self._has_logins = has_logins
        self._scratch = scratch
        self._max_size = max_size
        self._closed = threading.Event()
        self._context: Once[ssl.SSLContext] = Once(keep=True)
        self._pools: Once[httpx.HTTPTransport] = Once(keep=True)
        self._opened: list[httpx.HTTPTransport] = []
        self._pages: Once[Page] = Once(keep=False)
        self._gave_up_at: dict[Origin, float] = {}
        self.chunks_received = 0
        """Shows that a long fetch is still going."""

    def page(self, url: str, authorize: Authorize, accept: str = "*/*") -> Page:
        def fetch() -> Page:
            response = self._follow(url, authorize, {"accept": accept, "accept-encoding": "gzip"}, None)
            with response.body:
                return Page(response.body.read(), response.headers.get("content-type", ""), response.url)

        return self._pages.get((url, accept, authorize(url)), fetch)

    def file(self, url: str, authorize: Authorize, may_visit: Callable[[str], bool] | None = None) -> IO[bytes]:
        """Without `may_visit`, it is from a registry of this machine's choice, which may keep its files anywhere."""
        return self._follow(url, authorize, {"accept": "*/*"}, may_visit).body

    def get(self, url: str, authorize: Authorize, accept: str) -> Response:
        return self._follow(url, authorize, {"accept": accept}, None)

    def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes = b"") -> Response:
        """Returns any answer but one that means an outage, and follows no redirect."""
        origin = origin_of(url)
        pauses = list(_PAUSES_S)
        while True:
            try:
                response = self._exchange(method, url, headers, body, is_page="accept-encoding" in headers)
                if response.status < 500 and response.status not in (407, 408, 429):  # 407 is from a proxy
                    return response
                response.body.close()
                problem = f"answered {response.status}"
            except httpx.TimeoutException:
                problem, pauses = "did not answer in time", pauses[:1] if len(pauses) == len(_PAUSES_S) else []
            except (httpx.LocalProtocolError, httpx.InvalidURL, UnicodeError):  # their text would quote the request
                raise Unavailable(
                    f"the address or the credentials for {origin} hold characters that HTTP forbids"
                ) from None
            except (httpx.ConnectError, httpx.ProxyError) as error:
                problem = f"could not be reached ({error})"
            except httpx.HTTPError:
                problem = "broke off its answer"
            if not pauses or time.monotonic() < self._gave_up_at.get(origin, -_OUTAGE_S) + _OUTAGE_S:
                if not pauses:
                    self._gave_up_at[origin] = time.monotonic()
                raise Unavailable(f"{origin} {problem}")
            if self._closed.wait(pauses.pop(0)):
                raise Unavailable("the run has ended")

    def forward(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Response:
        """Once, and with the answer as it came. Raises httpx's errors."""
        return self._exchange(method, url, headers, body, is_page=False)

    def close(self) -> None:
        self._closed.set()
        for pool in self._opened:
            pool.close()

    def _follow(
        self, url: str, authorize: Authorize, headers: Mapping[str, str], may_visit: Callable[[str], bool] | None
    ) -> Response:
        for _ in range(_MAX_REDIRECTS):
            origin, authorization = origin_of(url), authorize(url) if self._has_logins else None
            response = self.send("GET", url, {**headers, **({"authorization": authorization} if authorization else {})})
            if response.status == 200:
                return response
            response.body.close()
            if response.status in (400, 404, 410):
                raise NotFound(f"{origin} does not have it")
            if response.status in (401, 403):
                if authorization:
                    raise Unavailable(f"{origin} answered {response.status} to this machine's credentials")
                kind = Denied if response.status == 403 else Unavailable
                raise kind(f"{origin} answered {response.status}, and this machine has no credentials for it")
            if response.status not in _REDIRECTS or "location" not in response.headers:
                raise Unavailable(f"{origin} answered {response.status}")
            try:
                url = normalized(urljoin(url, response.headers["location"]))
            except ValueError:
                raise Unavailable(f"{origin} redirected to something that is not an http or https address") from None
            if may_visit and not may_visit(url):
                raise unlisted(url)
        raise Unavailable(f"{origin} redirected more than {_MAX_REDIRECTS} times")

    def _exchange(self, method: str, url: str, headers: Mapping[str, str], body: bytes, *, is_page: bool) -> Response:
        limit = _MAX_PAGE if is_page else self._max_size
        sent = {"user-agent": "keyrun", "accept-encoding": "identity", **headers}
        request = httpx.Request(method, url, headers=sent, content=body or None, extensions={"timeout": _TIMEOUTS})
        spool = SpooledTemporaryFile(_IN_MEMORY, dir=self._scratch)  # noqa: SIM115
        try:
            with closing(self._pool(origin_of(url)).handle_request(request)) as response:
                # Servers label .tar.gz files as encoded, and checksums are of the bytes as they are.
                for chunk in response.iter_bytes() if is_page else response.iter_raw():
                    spool.write(chunk)
                    self.chunks_received += 1
                    if spool.tell() > limit:
                        hint = "" if is_page else "; KEYRUN_MAX_OUTPUT_SIZE raises the limit"
                        raise TooLarge(f"it is larger than {format_size(limit)}{hint}")
        except BaseException:
            spool.close()
            raise
        spool.seek(0)
        return Response(response.status_code, response.headers, spool, url)

    def _pool(self, origin: Origin) -> httpx.HTTPTransport:
        def make() -> httpx.HTTPTransport:
            # Reading the authorities takes longer than many plain requests do.
            context = self._context.get((), upstream_context) if origin.scheme == "https" else None
            try:
                pool = httpx.HTTPTransport(
                    verify=context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                    proxy=proxy_for(origin),
                    limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=20),
                )
            except (ImportError, ValueError, httpx.InvalidURL):
                raise Unavailable(f"this machine's proxy for {origin.scheme} is not an HTTP proxy") from None
            self._opened.append(pool)
            return pool

        return self._pools.get(origin, make)


def proxy_for(origin: Origin) -> str | None:
    """This machine's own, from the environment."""
    proxies = getproxies_environment()
    proxy = proxies.get(origin.scheme) or proxies.get("all")
    if not proxy or proxy_bypass_environment(f"{origin.host}:{origin.port}", proxies):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
