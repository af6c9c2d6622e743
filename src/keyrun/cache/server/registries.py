"""The package registries that a server mirrors: those of its own machine's clients, through the dependency proxy."""

import json
import logging
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from packaging.utils import canonicalize_name

from keyrun.cache.core import Page
from keyrun.cache.values import Upstream
from keyrun.cache.wire import download_key
from keyrun.egress import defaults, upstream
from keyrun.egress.addresses import PROXY, comparable
from keyrun.egress.checksums import compute, kind_of
from keyrun.egress.defaults import Defaults
from keyrun.egress.messages import BadSetting, NotFound, Refused, Reply, Request, Unavailable, reply
from keyrun.egress.once import Once
from keyrun.egress.pins import Pins
from keyrun.egress.routes.context import Context, reading
from keyrun.egress.routes.go import Go
from keyrun.egress.routes.npm import Npm
from keyrun.egress.routes.pypi import Pypi
from keyrun.egress.settings.common import Registry, registry
from keyrun.egress.settings.go import go_options, proxies
from keyrun.egress.settings.npm import NpmSettings
from keyrun.egress.settings.python import pip_indexes, uv_explicit_indexes, uv_indexes
from keyrun.egress.verifier import Download, Verifier
from keyrun.store.downloads import Downloads
from keyrun.store.store import Store

_ROUTES: dict[str, type[Go | Npm | Pypi]] = {"go": Go, "npm": Npm, "pypi": Pypi}

_log = logging.getLogger(__name__)


class Source(NamedTuple):
    upstream: Upstream
    has_login: bool

    def key(self, path: str) -> str:
        return download_key(self.upstream.url, path)


class _Checking(Verifier):
    """Keeps nothing itself, and has only the registry's own checksum to go by."""

    def serve(self, download: Download) -> Reply:
        checksum = None
        with suppress(Refused, NotFound):  # as for a module that Go's checksum database is not to be asked about
            checksum = download.published()
        stream = download.fetch()
        if checksum and (found := compute(kind_of(checksum), download.name, stream)) != checksum:
            stream.close()
            raise Unavailable(f"{download.name} was refused: it has {found}, and its index says {checksum}")
        return reply(stream, {}, pinned=bool(checksum))


class Registries:
    """Safe to share between threads."""

    def __init__(self, store: Store) -> None:
        self.upstreams = {name: upstream.Upstream(store.scratch, store.settings.output_size) for name in _ROUTES}
        self.known: dict[str, Source] | None = None
        self._unused = Downloads(store)
        self._usual = Once[Defaults](keep=True)

    def sources(self) -> dict[str, Source]:
        if self.known is None:
            found = {}
            for protocol, listed in (("go", self._for_go), ("npm", self._for_npm), ("pypi", self._for_pypi)):
                try:
                    if registries := listed():
                        first, has_login = registries[0].url, any(each.authorization for each in registries)
                        is_usual_index = protocol == "pypi" and first == self._defaults().pypi
                        files = self._defaults().pypi_files if is_usual_index else ""
                        found[protocol] = Source(Upstream(protocol, first, files), has_login)
                except BadSetting as error:
                    _log.warning(f"the cache does not mirror {protocol}: {error}")
            self.known = found
        return self.known

    def fetch(self, protocol: str, path: str) -> Reply | None:
        route, request = self._route(protocol, path, PROXY), Request("GET", PROXY, {})
        if not (found := route.serve(path, request)):
            return None
        if isinstance(route, Pypi):
            # Two indexes may have different files of one name. A gateway compares this with what its client asked.
            _, name, filename = path.split("/")
            source = comparable(route.address(canonicalize_name(name), filename, request).partition("?")[0])
            return found._replace(headers={"source": json.dumps(source)[1:-1]})
        if path.endswith(".info"):
            with reading(PROXY):
                version = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", json.load(found.body)["Version"])
            found.body.seek(0)
            return found._replace(headers={}) if path.endswith(f"/{version}.info") else None
        return found

    def page(self, protocol: str, path: str, accept: str, base: str) -> Page | None:
        if not (found := self._route(protocol, path, base).serve(path, Request("GET", PROXY, {"accept": accept}))):
            return None
        with found.body:
            return Page(found.body.read(), found.headers.get("content-type", "application/octet-stream"))

    def _route(self, protocol: str, path: str, base: str) -> Go | Npm | Pypi:
        """A new one each time, for a route remembers the pages that it has read."""
        if protocol == "npm" and (settings := NpmSettings()).for_package(path) != settings.for_package(""):
            raise Refused("a scope with a registry of its own is not mirrored")
        pins, checking = Pins([], lambda _: None), _Checking(self._unused)
        context = Context(self.upstreams[protocol], checking, self._unused, pins, self._defaults, base, is_mirror=True)
        return _ROUTES[protocol](context)

    def _for_go(self) -> list[Registry]:
        return [proxy.registry for proxy in proxies(go_options().get("GOPROXY") or self._defaults().go)]

    def _for_npm(self) -> list[Registry]:
        return self._or_usual((settings := NpmSettings()).for_package(""), lambda usual: usual.npm, settings.registry)

    def _for_pypi(self) -> list[Registry]:
        pip, uv = pip_indexes(), uv_indexes()
        default = (pip if pip.configured else uv).default
        first = self._or_usual(default, lambda usual: usual.pypi, lambda url: registry(url, "default index"))
        return first and [*first, *pip.configured, *uv.configured, *uv_explicit_indexes()]

    def _or_usual(
        self, chosen: Registry | None, usual: Callable[[Defaults], str], make: Callable[[str], Registry]
    ) -> list[Registry]:
        return [chosen] if chosen else [make(url)] if (url := usual(self._defaults())) else []

    def _defaults(self) -> Defaults:
        return self._usual.get((), _ask_clients)


def _ask_clients() -> Defaults:
    """With none of this machine's settings, so that they say what they were built with."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": os.environ.get("HOME", "/"), "GOENV": "off"}
    env |= {"GOTOOLCHAIN": "local", "npm_config_userconfig": os.devnull, "npm_config_logs_max": "0"}
    with suppress(OSError, subprocess.TimeoutExpired):
        asked = ["sh", "-c", defaults.OFFLINE_SCRIPT]
        said = subprocess.run(asked, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60).stdout
        return defaults.parse(said.decode(errors="replace"))[0]
    return Defaults()
