"""Crates, by Cargo's sparse protocol."""

import io
import json
import re
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

from keyrun.egress.addresses import PROXY, below, normalized
from keyrun.egress.checksums import from_hashes
from keyrun.egress.lockfiles.cargo import package_in
from keyrun.egress.messages import BadSetting, Missing, NotFound, Reply, Request, Unavailable, json_page, page
from keyrun.egress.once import Once
from keyrun.egress.routes.context import Context, no_upstream, reading
from keyrun.egress.settings.cargo import CargoSettings
from keyrun.egress.settings.common import Registry, registry
from keyrun.egress.verifier import Download
from keyrun.model.ids import canonical_json, digest_of

_NAME = r"([A-Za-z0-9_][\w-]*)"
_INDEX = re.compile(rf"(?:[12]|3/\w|[\w-]{{2}}/[\w-]{{2}})/{_NAME}")
_DOWNLOAD = re.compile(rf"-/{_NAME}/(\d[\w.+-]*)/download")

_Versions = dict[str, dict[str, Any]]


class Crates:
    """Where `named` is None, it is the default registry or what replaces it on this machine."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._indexes: Once[_Versions] = Once(keep=True)
        self._templates: Once[str] = Once(keep=True)

    def serve(self, path: str, request: Request, named: Registry | None = None) -> Reply | None:
        if path == "config.json":
            return json_page({"dl": f"{named.url}-" if named else f"{PROXY}/crates/-"}, pinned=True)
        if match := _DOWNLOAD.fullmatch(path):
            return self._context.verifier.serve(self._download(named, match[1], match[2]))
        if match := _INDEX.fullmatch(path):
            return page(b"".join(canonical_json(entry) + b"\n" for entry in self._index(named, match[1]).values()))
        return None

    def serve_locked(self, path: str, request: Request) -> Reply | None:
        if not (match := _INDEX.fullmatch(path)):
            return self.serve(path, request)
        pinned = self._context.pins.packages("crates").get(package_in("", match[1]))
        if not pinned:
            return page(f"no Cargo.lock pins {match[1]}\n".encode(), pinned=True, status=404)
        lines, all_agree = [], True
        for version, checksums in sorted(pinned.items()):
            with suppress(Missing):  # a lockfile that cargo is not using may name what was never published
                line, agrees = self._locked_line(match[1], version, set(checksums))
                lines.append(line)
                all_agree &= agrees
        return page(b"".join(lines), pinned=all_agree and len(lines) == len(pinned))

    def serve_configured(self, request: Request) -> Reply | None:
        for named in self._settings.named.values():
            if path := below(named.url, request.url):
                return self.serve(path, request, named)
        return None

    def serve_usual(self, request: Request) -> Reply | None:
        usual = self._context.defaults().crates
        return self.serve(path, request) if usual and (path := below(usual, request.url)) else None

    def locked_registries(self) -> dict[str, str]:
        """This machine's names for the registries whose addresses the task's lockfiles already hold."""
        try:
            named = self._settings.named
        except BadSetting:  # which is reported if the task wants a crate
            return {}
        packages = self._context.pins.packages("crates") if named else {}
        return {name: own.url for name, own in named.items() if any(key.startswith(own.url) for key in packages)}

    @cached_property
    def _settings(self) -> CargoSettings:
        return CargoSettings()

    @cached_property
    def _default(self) -> Registry:
        if replacement := self._settings.replacement():
            return replacement
        if not (usual := self._context.defaults().crates):
            raise no_upstream("source replacement for cargo", "cargo")
        return registry(usual, "default registry")

    def _locked_line(self, crate: str, version: str, checksums: set[str]) -> tuple[bytes, bool]:
        """Also returns whether the index agrees with the lockfile. If it does not, cargo says so."""
        name, downloads = f"the index entry of {crate.lower()} {version}", self._context.downloads
        if kept := downloads.open(name, sorted(checksums)):
            with kept[0] as stream:
                return stream.read(), True
        try:
            entry = self._index(None, crate)[version]
        except (NotFound, KeyError):
            raise Missing(f"the registry has no {crate} {version}") from None
        # Being yanked is the one thing about a version that changes, and a lockfile overrides it.
        line, checksum = canonical_json(entry | {"yanked": False}) + b"\n", f"sha256:{entry.get('cksum')}"
        if checksum in checksums:
            downloads.keep(name, checksum, io.BytesIO(line), digest_of(line))
        return line, checksum in checksums

    def _index(self, named: Registry | None, crate: str) -> _Versions:
        source, name = named or self._default, crate.lower()

        def read() -> _Versions:
            data = self._context.upstream.page(f"{source.url}{_prefix(name)}/{name}", source.authorize).data
            with reading(source.url):
                return {entry["vers"]: entry for entry in map(json.loads, filter(bytes.strip, data.splitlines()))}

        return self._indexes.get((source, name), read)

    def _template(self, source: Registry) -> str:
        def read() -> str:
            try:
                data = self._context.upstream.page(f"{source.url}config.json", source.authorize).data
            except NotFound as error:
                raise Unavailable(f"the registry for cargo has no config.json: {error}") from None
            with reading(source.url):
                template = normalized(json.loads(data)["dl"])
            return template if "{" in template else template.rstrip("/") + "/{crate}/{version}/download"

        return self._templates.get(source, read)

    def _download(self, named: Registry | None, crate: str, version: str) -> Download:
        def published() -> str | None:
            if version not in (versions := self._index(named, crate)):
                raise NotFound("the registry does not list that version")
            return from_hashes({"sha256": versions[version].get("cksum", "")})

        def fetch() -> IO[bytes]:
            source = named or self._default
            url = self._template(source)
            markers = {"crate": crate, "version": version, "prefix": _prefix(crate)}
            markers["lowerprefix"] = _prefix(crate).lower()
            if "{sha256-checksum}" in url:
                markers["sha256-checksum"] = (published() or "").removeprefix("sha256:")
            for marker, value in markers.items():
                url = url.replace(f"{{{marker}}}", value)
            return self._context.upstream.file(url, source.authorize)

        pins = self._context.pins.of("crates", package_in(named.url if named else "", crate), version)
        return Download(f"{crate}-{version}.crate", pins, fetch, published, named.url if named else "")


def _prefix(name: str) -> str:
    return f"{name[:2]}/{name[2:4]}" if len(name) > 3 else f"3/{name[0]}" if len(name) == 3 else str(len(name))
