"""Python packages."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import IO, NamedTuple
from urllib.parse import urljoin

from packaging.utils import canonicalize_name, canonicalize_version

from keyrun.egress.addresses import below, normalized
from keyrun.egress.checksums import from_hashes
from keyrun.egress.lockfiles.python import file_name
from keyrun.egress.messages import Denied, FetchError, NotFound, Reply, Request
from keyrun.egress.once import Once
from keyrun.egress.routes import simple_pages
from keyrun.egress.routes.context import Context, no_upstream, reading
from keyrun.egress.settings.common import Registry, registry
from keyrun.egress.settings.python import Indexes, pip_indexes, uv_explicit_indexes, uv_indexes
from keyrun.egress.verifier import Download

_NAME = r"([A-Za-z0-9][\w.-]*)"
_METADATA = ".metadata"


class _Listed(NamedTuple):
    entry: simple_pages.Entry
    base: str
    source: Registry


_Listing = dict[str, _Listed]
"""By file name."""


class Pypi:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._listings: Once[_Listing] = Once(keep=True)
        self._shown: dict[str, _Listing] = {}
        """By package: the files that the task has been told of."""

    def serve(self, path: str, request: Request) -> Reply | None:
        if match := re.fullmatch(rf"files/{_NAME}/([^/]+)", path):
            return self._context.verifier.serve(self.download(canonicalize_name(match[1]), match[2], request))
        return self._page(path.removeprefix("simple/"), request) if path.startswith("simple/") else None

    def serve_configured(self, request: Request) -> Reply | None:
        for index in self._configured:
            # At the usual address, the task is to find what all of this machine's indexes have.
            if (path := below(index.url, request.url)) and index.url != self._context.defaults().pypi:
                return self._page(path, request, index)
        return None

    def serve_usual(self, request: Request) -> Reply | None:
        defaults = self._context.defaults()
        if defaults.pypi and (path := below(defaults.pypi, request.url)):
            return self._page(path, request)
        path = below(urljoin(defaults.pypi, "../pypi/"), request.url) if defaults.pypi else None
        if match := re.fullmatch(rf"{_NAME}/([^/]+)/json", path or ""):
            return self._release(canonicalize_name(match[1]), match[2], request)
        if self._is_usual_file(request.url):
            filename = file_name(request.url)
            if name := simple_pages.name_and_version(filename.removesuffix(_METADATA))[0]:
                return self._context.verifier.serve(self.download(name, filename, request))
        return None

    def download(self, name: str, filename: str, request: Request) -> Download:
        is_metadata = filename.endswith(_METADATA)

        def find() -> _Listed:
            return self._find(name, filename.removesuffix(_METADATA), request)

        def fetch() -> IO[bytes]:
            # With no mirror to go through, the index would only give this same address.
            if not self._configured and self._is_usual_file(request.url):
                return self._context.upstream.file(request.url, lambda _: None)
            return self._context.upstream.file(self.address(name, filename, request), find().source.authorize)

        def published() -> str | None:
            hashes = find().entry.get("core-metadata" if is_metadata else "hashes")
            return from_hashes(hashes) if isinstance(hashes, dict) else None

        pins, version = self._context.pins, canonicalize_version(simple_pages.name_and_version(filename)[1])
        pinned = pins.of("pypi", name, filename) or pins.of("pypi", name, version)
        return Download(filename, pinned, fetch, published)

    def address(self, name: str, filename: str, request: Request) -> str:
        """As its index lists it."""
        entry, base, _ = self._find(name, filename.removesuffix(_METADATA), request)
        with reading(base):
            address, mark, query = normalized(urljoin(base, entry["url"])).partition("?")
        return address + _METADATA * filename.endswith(_METADATA) + mark + query

    def authorization(self, url: str) -> str | None:
        return next(filter(None, (index.authorize(url) for index in self._configured)), None)

    @cached_property
    def _settings(self) -> tuple[Indexes, Indexes]:
        return pip_indexes(), uv_indexes()

    @cached_property
    def _configured(self) -> list[Registry]:
        return [*self._settings[0].configured, *self._settings[1].configured, *uv_explicit_indexes()]

    def _usual(self) -> Registry:
        if not (url := self._context.defaults().pypi):
            raise no_upstream("index for pip or uv", "pip or uv")
        return registry(url, "default index")

    def _is_usual_file(self, url: str) -> bool:
        files = self._context.defaults().pypi_files
        return bool(files) and url.startswith(files)

    def _page(self, path: str, request: Request, only: Registry | None = None) -> Reply | None:
        if not (match := re.fullmatch(rf"{_NAME}/?", path)):
            return None
        name = canonicalize_name(match[1])
        entries = [listed.entry for listed in self._show(name, request, only).values()]
        return simple_pages.write(self._context.base, name, entries, request.headers.get("accept", ""))

    def _release(self, name: str, version: str, request: Request) -> Reply:
        entries = [
            listed.entry
            for filename, listed in self._show(name, request, None).items()
            if canonicalize_version(simple_pages.name_and_version(filename)[1]) == canonicalize_version(version)
        ]
        if not entries:
            raise NotFound(f"no index has {name} {version}")
        return simple_pages.write_release(self._context.base, name, version, entries)

    def _show(self, name: str, request: Request, only: Registry | None) -> _Listing:
        listing = self._listing(only, name) if only else self._merged(name, request)
        if not listing:
            raise NotFound(f"no index has {name}")
        self._shown.setdefault(name, {}).update(listing)
        return listing

    def _merged(self, name: str, request: Request) -> _Listing:
        settings = self._settings_for(request)
        merged: _Listing = {}
        denied: FetchError | None = None
        for index in (*settings.extra, settings.default or self._usual()):
            try:
                merged |= self._listing(index, name)
            except Denied as error:  # which is how an index in a storage bucket says that it lacks a package
                denied = error
            if merged and settings.first_wins:
                break
        if denied and not merged:
            raise denied
        return merged

    def _settings_for(self, request: Request) -> Indexes:
        pip, uv = self._settings
        own, other = (uv, pip) if request.headers.get("user-agent", "").startswith("uv/") else (pip, uv)
        return own if own.configured else other

    def _find(self, name: str, filename: str, request: Request) -> _Listed:
        def listings() -> Iterator[_Listing]:
            yield self._shown.get(name, {})
            yield self._merged(name, request)
            # A lockfile may have taken the file from an index that the search did not come to.
            yield from (self._listing(index, name) for index in self._configured)
            if not self._settings_for(request).default:
                yield self._listing(self._usual(), name)

        for listing in listings():
            if filename in listing:
                return listing[filename]
        raise NotFound("no index lists it")

    def _listing(self, index: Registry, name: str) -> _Listing:
        def read() -> _Listing:
            try:
                page = self._context.upstream.page(f"{index.url}{name}/", index.authorize, simple_pages.ACCEPT)
            except NotFound:
                return {}
            with reading(index.url):
                base, entries = simple_pages.read(page)
                has_files = any(simple_pages.name_and_version(entry["filename"])[0] for entry in entries)
                if not has_files and canonicalize_name(file_name(page.url.rstrip("/"))) != name:
                    raise ValueError("it led to another page, such as a login form")
                return {entry["filename"]: _Listed(entry, base, index) for entry in entries if entry["filename"]}

        return self._listings.get((index, name), read)
