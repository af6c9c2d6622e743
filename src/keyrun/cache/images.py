"""Pulling from the container registries that are mirrored."""

import json
import re
import time
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import parse_http_list, parse_keqv_list

from keyrun.cache.protocols.oci import NAME, REFERENCE
from keyrun.egress import upstream
from keyrun.egress.addresses import origin_of
from keyrun.egress.messages import NotFound, Reply, Unavailable, reply
from keyrun.egress.routes.context import reading
from keyrun.egress.settings.common import Registry, registry

_PATH = re.compile(rf"([^/]+)/({NAME})/(blobs|manifests)/({REFERENCE})", re.ASCII)
_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *("oci.image.index.v1", "oci.image.manifest.v1"),
        *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
    )
)
_TOKEN_S = 50
"""A registry's tokens last at least 60."""


class _Login(NamedTuple):
    authorization: str | None
    until: float


class Images:
    """Safe to share between threads."""

    def __init__(self, scratch: str, max_size: int, mirrored: Mapping[str, str]) -> None:
        """Each registry's address, by the name that images have for it. A login comes from there, or from .netrc."""
        self.upstream = upstream.Upstream(scratch, max_size)
        self.registries = {name: registry(url, "cache.images") for name, url in mirrored.items()}
        self._logins: dict[tuple[str, str], _Login] = {}

    def fetch(self, path: str) -> Reply | None:
        if not (match := _PATH.fullmatch(path)):
            return None
        mirror, name, kind, reference = match.groups()
        source = self.registries[mirror]
        login = self._login(source, name)
        response = self.upstream.get(
            f"{source.url}v2/{name}/{kind}/{reference}",
            Registry(source.url, login).authorize,
            _MANIFESTS if kind == "manifests" else "*/*",
        )
        headers = {"content-type": response.headers.get("content-type", "")} if kind == "manifests" else {}
        found = reply(response.body, headers, pinned=":" in reference)
        if found.pinned and reference != f"sha256:{found.sha256}":
            found.body.close()
            raise Unavailable(f"{origin_of(source.url)} sent other bytes than {reference[:19]} names")
        return found

    def still_names(self, path: str, digest: str) -> bool:
        """Of a tag. Unlike fetching its manifest, asking does not count against a registry's limit on pulls."""
        if not (match := _PATH.fullmatch(path)):
            return False
        mirror, name, kind, reference = match.groups()
        login = self._login(source := self.registries[mirror], name)
        headers = {"accept": _MANIFESTS} | ({"authorization": login} if login else {})
        response = self.upstream.send("HEAD", f"{source.url}v2/{name}/{kind}/{reference}", headers)
        response.body.close()
        return response.status == 200 and response.headers.get("docker-content-digest") == f"sha256:{digest}"

    def _login(self, source: Registry, name: str) -> str | None:
        known = self._logins.get((source.url, name))
        if not known or known.until < time.monotonic():
            if len(self._logins) > 1000:
                self._logins.clear()
            known = self._logins[source.url, name] = _Login(self._log_in(source, name), time.monotonic() + _TOKEN_S)
        return known.authorization

    def _log_in(self, source: Registry, name: str) -> str | None:
        response = self.upstream.send("GET", f"{source.url}v2/", {})
        response.body.close()
        scheme, _, parameters = response.headers.get("www-authenticate", "").partition(" ")
        if scheme.lower() != "bearer":
            return source.authorization
        with reading(source.url):
            asked = parse_keqv_list(parse_http_list(parameters))
            query = {"service": asked.get("service", ""), "scope": f"repository:{name}:pull"}
            realm = Registry(asked["realm"], source.authorization if origin_of(asked["realm"]).keeps_secrets else None)
            try:
                given = json.loads(self.upstream.page(f"{realm.url}?{urlencode(query)}", realm.authorize).data)
            except NotFound:
                raise ValueError("its token service is not there") from None
            return f"Bearer {given.get('token') or given['access_token']}"
