"""Go modules, and the checksum database."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import IO, TypeVar
from urllib.parse import quote

from keyrun.egress.addresses import below
from keyrun.egress.lockfiles.go import go_sum
from keyrun.egress.messages import FetchError, NotFound, Refused, Reply, Request, Unavailable, json_page, page
from keyrun.egress.once import Once
from keyrun.egress.routes.context import Context, no_upstream, reading
from keyrun.egress.settings.common import Registry, registry
from keyrun.egress.settings.go import GoProxy, go_options, matches, proxies
from keyrun.egress.upstream import Authorize
from keyrun.egress.verifier import Download

T = TypeVar("T")

_WORD = r"[\w!~+-][\w.!~+-]*"
_MODULE = rf"{_WORD}(?:/{_WORD})*"
_PATH = re.compile(rf"({_MODULE})/(?:@latest|@v/list|@v/({_WORD})\.(info|mod|zip))")
_SUMS = re.compile(rf"sumdb/({_WORD})/(supported|latest|lookup/({_MODULE})@{_WORD}|tile(?:/{_WORD})+)")


class Go:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sum_servers: Once[Registry] = Once(keep=True)

    def serve(self, path: str, request: Request) -> Reply | None:
        if match := _SUMS.fullmatch(path):
            if match[2] == "supported":
                return page(b"", pinned=True)
            return page(self._sums(match[1], match[2], _unescaped(match[3] or "")))
        if not (match := _PATH.fullmatch(path)):
            return None
        module, version, kind = _unescaped(match[1]), _unescaped(match[2] or ""), match[3]
        pins, upstream = self._context.pins, self._context.upstream
        if kind in ("mod", "zip"):

            def fetch() -> IO[bytes]:
                return self._ask(module, path, upstream.file)

            def published() -> str | None:
                """Go itself asks about a file that is not pinned."""
                return self._published(module, f"{match[1]}@{match[2]}", item) if is_checked else None

            item = f"{version}.{kind}"
            pinned = pins.of("go", module, item)
            is_checked = bool(pinned) or self._context.is_mirror
            return self._context.verifier.serve(Download(f"{module}@{item}", pinned, fetch, published))
        if kind and (pins.of("go", module, f"{version}.mod") or pins.of("go", module, f"{version}.zip")):
            # The rest of the page is optional, differs between proxies, and has no checksum.
            return json_page({"Version": version}, pinned=True)
        return page(self._ask(module, path, upstream.page).data)

    def serve_configured(self, request: Request) -> Reply | None:
        return self._serve_below(self._options.get("GOPROXY", ""), request)

    def serve_usual(self, request: Request) -> Reply | None:
        defaults = self._context.defaults()
        if defaults.go_sums and (path := below(f"https://{defaults.go_sums}/", request.url)):
            return self.serve(f"sumdb/{defaults.go_sums}/{path}", request)
        return self._serve_below(defaults.go, request)

    @cached_property
    def _options(self) -> dict[str, str]:
        return go_options()

    @cached_property
    def _proxies(self) -> list[GoProxy]:
        if not (setting := self._options.get("GOPROXY") or self._context.defaults().go):
            raise no_upstream("GOPROXY", "go")
        if not (found := proxies(setting)):
            raise Unavailable("this machine's GOPROXY names no proxy, and modules are fetched only through one")
        return found

    def _serve_below(self, setting: str, request: Request) -> Reply | None:
        paths = (below(proxy.registry.url, request.url) for proxy in proxies(setting))
        return next((self.serve(path, request) for path in paths if path), None)

    def _is_exempt(self, module: str, variable: str) -> bool:
        return matches(self._options.get(variable) or self._options.get("GOPRIVATE", ""), module)

    def _ask(self, module: str, path: str, get: Callable[[str, Authorize], T]) -> T:
        if self._is_exempt(module, "GONOPROXY"):
            raise Refused(
                f"this machine's GOPRIVATE or GONOPROXY keeps {module} from its proxies; "
                "to fetch it with git, give the task the same variable in env, and the server in hosts"
            )
        errors: list[FetchError] = []
        for proxy, passes_on_errors in self._proxies:
            try:
                return get(proxy.url + quote(path, safe="/@!+"), proxy.authorize)
            except (NotFound, Unavailable) as error:
                errors.append(error)
                if error.is_machine and not passes_on_errors:
                    break
        raise max(errors, key=lambda error: error.is_machine)

    def _sums(self, database: str, path: str, module: str) -> bytes:
        if self._options.get("GOSUMDB") == "off" or (module and self._is_exempt(module, "GONOSUMDB")):
            raise Refused(
                f"this machine's settings keep {module or 'tasks'} from the checksum database; "
                "complete go.sum, or give the task GONOSUMDB or GOSUMDB=off in env"
            )
        server = self._sum_servers.get(database, lambda: self._sum_server(database))
        return self._context.upstream.page(server.url + quote(path, safe="/@!+"), server.authorize).data

    def _sum_setting(self) -> tuple[str, str]:
        """The database's name and address, from NAME[+KEY] [URL]."""
        key, _, url = (self._options.get("GOSUMDB") or self._context.defaults().go_sums).partition(" ")
        return key.partition("+")[0], url.strip()

    def _sum_server(self, database: str) -> Registry:
        name, url = self._sum_setting()
        if name == database and url:
            return registry(url, "GOSUMDB")
        for proxy, _ in self._proxies:
            with suppress(NotFound):
                self._context.upstream.page(f"{proxy.url}sumdb/{database}/supported", proxy.authorize)
                return Registry(f"{proxy.url}sumdb/{database}/", proxy.authorization)
        if database not in (name, self._context.defaults().go_sums):
            raise Refused(f"{database} is not this machine's checksum database, and its GOPROXY does not serve it")
        return registry(f"https://{database}", "GOSUMDB")

    def _published(self, module: str, escaped: str, item: str) -> str | None:
        """The database's signature is not checked: go does that, and has the last word on any file."""
        if not (database := self._sum_setting()[0]):
            return None
        record = self._sums(database, f"lookup/{escaped}", module)
        with reading(f"https://{database}"):
            lines = record.decode().partition("\n")[2].partition("\n\n")[0]
            return next((pin.checksum for pin in go_sum(lines) if pin.item == item), None)


def _unescaped(text: str) -> str:
    return re.sub("!(.)", lambda match: match[1].upper(), text)
