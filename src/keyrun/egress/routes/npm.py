"""npm packages."""

import json
import re
from functools import cached_property
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from keyrun.egress.addresses import below, normalized, origin_of
from keyrun.egress.checksums import from_hashes, from_integrity
from keyrun.egress.lockfiles.npm import BASE_NAME, NAME, SCOPE
from keyrun.egress.messages import NotFound, Reply, Request, json_page
from keyrun.egress.routes.context import Context, no_upstream, reading
from keyrun.egress.settings.common import Registry
from keyrun.egress.settings.npm import NpmSettings
from keyrun.egress.verifier import Download

_VERSION = r"\w[\w.+-]*"
_TARBALL = rf"(?P<name>{SCOPE}(?P<base>{BASE_NAME}))/-/{SCOPE}(?P=base)-(?P<version>{_VERSION})\.tgz"
_BRIEF = "application/vnd.npm.install-v1+json"


class _Tarball(NamedTuple):
    url: str
    checksum: str | None


class Npm:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tarballs: dict[tuple[str, str], _Tarball] = {}
        """By package and version, from the pages read so far."""
        self._shown_from: dict[str, Registry] = {}

    def serve(self, path: str, request: Request, registry: Registry | None = None) -> Reply | None:
        if match := re.fullmatch(_TARBALL, path):
            return self._context.verifier.serve(self.download(match["name"], match["version"], request))
        if not (match := re.fullmatch(rf"({NAME})(?:/({_VERSION}))?/?", path)) or match[1] == "-":
            return None
        name, wanted = match.groups()
        registry = self._shown_from[name] = registry or self._registry(name)
        brief = _BRIEF in request.headers.get("accept", "") and not wanted
        document, content_type = self._packument(registry, name, brief=brief)
        if not wanted:
            return json_page(document, content_type)
        # Not every registry serves one version's page, which Corepack asks for.
        if manifest := document.get("versions", {}).get(document.get("dist-tags", {}).get(wanted, wanted)):
            return json_page(manifest)
        raise NotFound(f"{name} has no version {wanted}")

    def serve_configured(self, request: Request) -> Reply | None:
        registry = self._holding(request.url)
        return self.serve(below(registry.url, request.url) or "", request, registry) if registry else None

    def serve_usual(self, request: Request) -> Reply | None:
        usual = self._context.defaults().npm
        if usual and (path := below(usual, request.url)):
            return self.serve(path, request)
        # pnpm's and Bun's lockfiles have no addresses: the repository's .npmrc may name any registry.
        match = re.search(rf"/{_TARBALL}$", unquote(request.url))
        if match and self._context.pins.of("npm", match["name"], match["version"]):
            return self._context.verifier.serve(self.download(match["name"], match["version"], request))
        return None

    def download(self, name: str, version: str, request: Request) -> Download:
        def registry() -> Registry:
            return self._holding(request.url) or self._shown_from.get(name) or self._registry(name)

        def find() -> _Tarball:
            if not re.fullmatch(NAME, name):
                raise NotFound("it is not a registry's package")
            if (name, version) not in self._tarballs:
                self._packument(registry(), name, brief=True)
            if (name, version) not in self._tarballs:
                raise NotFound("the registry does not list that version")
            return self._tarballs[name, version]

        def get(url: str) -> IO[bytes]:
            own = registry()
            return self._context.upstream.file(url, lambda url: self.authorization(url) or own.authorize(url))

        def fetch() -> IO[bytes]:
            if (name, version) not in self._tarballs and re.fullmatch(_TARBALL, _path(name, version)):
                try:
                    return get(registry().url + _path(name, version))
                except NotFound:
                    pass  # a few registries have their own layout
            return get(find().url)

        pins = self._context.pins.of("npm", name, version)
        return Download(f"{name}@{version}", pins, fetch, lambda: find().checksum)

    def authorization(self, url: str) -> str | None:
        return self._settings.authorization(url) if origin_of(url).keeps_secrets else None

    @cached_property
    def _settings(self) -> NpmSettings:
        return NpmSettings()

    def _registry(self, name: str) -> Registry:
        if configured := self._settings.for_package(name):
            return configured
        if not (usual := self._context.defaults().npm):
            raise no_upstream("registry for npm", "npm")
        return self._settings.registry(usual)

    def _is_usual(self, registry: Registry) -> bool:
        return registry.url == self._context.defaults().npm

    def _holding(self, url: str) -> Registry | None:
        """A token for publishing to the usual registry does not take its packages away from a mirror."""
        holding = [registry for registry in self._settings.configured if url.startswith(registry.url)]
        found = max(holding, key=lambda registry: len(registry.url), default=None)
        return None if found and self._is_usual(found) else found

    def _packument(self, registry: Registry, name: str, *, brief: bool) -> tuple[dict[str, Any], str]:
        accept = f"{_BRIEF}; q=1.0, application/json; q=0.8, */*" if brief else "application/json"
        page = self._context.upstream.page(registry.url + name.replace("/", "%2f"), registry.authorize, accept)
        with reading(registry.url):
            document = json.loads(page.data)
            for version, manifest in document.get("versions", {}).items():
                if url := (dist := manifest.get("dist", {})).get("tarball"):
                    checksum = from_integrity(dist.get("integrity") or "") or from_hashes({"sha1": dist.get("shasum")})
                    self._tarballs[name, version] = _Tarball(_absolute(page.url, url), checksum)
                    dist["tarball"] = f"{self._context.base}/npm/{_path(name, version)}"
        return document, _BRIEF if _BRIEF in page.content_type else "application/json"


def _path(name: str, version: str) -> str:
    return f"{name}/-/{name.rpartition('/')[2]}-{quote(version, safe='+')}.tgz"


def _absolute(base: str, url: str) -> str:
    """Most need no work, and a package can have thousands of versions."""
    return url if url.startswith("https://") and "@" not in url.split("/")[2] else normalized(urljoin(base, url))
