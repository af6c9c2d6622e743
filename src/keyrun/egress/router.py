"""Who answers a task's request: a registry's route, a host on its list, or nobody."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from keyrun.egress.addresses import HOST, PORT, below, is_listed, origin_of
from keyrun.egress.messages import BadSetting, Missing, NotFound, Refused, Reply, Request, WrongPin, reply, unlisted
from keyrun.egress.routes.context import Context
from keyrun.egress.routes.crates import Crates
from keyrun.egress.routes.go import Go
from keyrun.egress.routes.npm import Npm
from keyrun.egress.routes.pypi import Pypi
from keyrun.egress.settings.common import from_netrc
from keyrun.egress.verifier import Download

_SENT = ("accept", "authorization", "content-encoding", "content-type", "git-protocol", "range", "user-agent")
_RETURNED = (
    *("content-disposition", "content-encoding", "content-range", "content-type", "docker-content-digest"),
    *("etag", "last-modified", "link", "location", "www-authenticate"),
)


class Router:
    """One for each attempt of a task. Safe to share between threads."""

    def __init__(self, context: Context, hosts: Sequence[str]) -> None:
        self._context = context
        self._hosts = hosts
        self._pypi, self._npm, self.crates = Pypi(context), Npm(context), Crates(context)
        go = Go(context)
        self._registries = (self._pypi, self._npm, go, self.crates)
        self._routes: dict[str, Callable[[str, Request], Reply | None]] = {
            "pypi": self._pypi.serve,
            "npm": self._npm.serve,
            "go": go.serve,
            "crates": self.crates.serve,
            "crates-locked": self.crates.serve_locked,
        }

    def answer(self, request: Request) -> Reply:
        """Raises FetchError."""
        origin, listed = origin_of(request.url), is_listed(request.url, self._hosts)
        if request.method == "POST" and urlsplit(request.url).path.endswith("/git-upload-pack"):
            if not listed:
                raise unlisted(request.url)
            return self._forward(request)
        if request.method not in ("GET", "HEAD"):
            raise Refused(f'a declared task may only fetch, and this is a {request.method}; use level = "open" to send')
        if origin.host in (HOST, "localhost") and origin.port == PORT:
            route, _, path = (below(f"{origin}/", request.url) or "").partition("/")
            if route in self._routes and (served := self._routes[route](path, request)):
                return served
            raise NotFound("the proxy serves packages under /pypi/simple/, /npm/, /go/ and /crates/")
        if download := self._pinned(request):
            return self._serve_pinned(download, request, listed=listed)
        for registry in self._registries:
            with suppress(BadSetting):  # which stops only the tasks that want that registry
                if served := registry.serve_configured(request):
                    return served
        if listed:
            return self._forward(request)
        for registry in self._registries:
            if served := registry.serve_usual(request):
                return served
        raise unlisted(request.url)

    def _pinned(self, request: Request) -> Download | None:
        for ecosystem in ("npm", "pypi"):
            if found := self._context.pins.at(ecosystem, request.url):
                pin, checksums = found
                route = self._npm if ecosystem == "npm" else self._pypi
                return route.download(pin.package, pin.item, request)._replace(pins=checksums)
        return None

    def _serve_pinned(self, download: Download, request: Request, *, listed: bool) -> Reply:
        url, origin = request.url, origin_of(request.url)
        if not listed:
            try:
                return self._context.verifier.serve(download)
            except (Missing, WrongPin) as error:
                hint = f'If only {origin.authority} has it, add hosts = ["{origin.authority}"] to the task'
                raise type(error)(f"{error}. {hint}") from None

        def authorize(address: str) -> str | None:
            """Only here do this machine's credentials go to a listed host: the task already knows the checksum."""
            if origin_of(address) != origin:
                return None
            if "authorization" in request.headers:
                return request.headers["authorization"]
            known = self._npm.authorization(address) or self._pypi.authorization(address)
            return known or (from_netrc(address) if origin.keeps_secrets else None)

        def may_visit(address: str) -> bool:
            return is_listed(address, self._hosts)

        direct = download._replace(fetch=lambda: self._context.upstream.file(url, authorize, may_visit))
        return self._context.verifier.serve(direct._replace(source=f"{url} {self._hosts}"))

    def _forward(self, request: Request) -> Reply:
        """A redirect goes back to the task, whose next request is judged afresh."""
        sent = {name: request.headers[name] for name in _SENT if name in request.headers}
        status, headers, body, _ = self._context.upstream.send(request.method, request.url, sent, request.body)
        names = (*_RETURNED, "content-length") if request.method == "HEAD" else _RETURNED
        return reply(body, {name: headers[name] for name in names if name in headers}, status=status)
