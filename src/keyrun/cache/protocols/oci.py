"""An OCI registry for build caches, and a pull-through mirror of other registries."""

import json
import os
import re
import secrets
import tomllib
from contextlib import suppress
from typing import Any

import tomli_w

from keyrun.cache.calls import BYTES, MAX_DOCUMENT, Call, no_route
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import Cache, Found
from keyrun.cache.entries import Entry, bad_request
from keyrun.cache.gateway.wiring import Env, Gateway, Unwired
from keyrun.cache.incoming import at_once
from keyrun.egress.settings.common import config_home, read_text
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.ids import digest_of

PROTOCOL, MIRROR = "oci", "image"
REFERENCE = r"sha256:[0-9a-f]{64}|\w[\w.-]{0,127}"
NAME = r"[a-z0-9]+(?:(?:[._/]|__|-+)[a-z0-9]+)*"

_OBJECT = re.compile(rf"({NAME})/(blobs|manifests)/({REFERENCE})", re.ASCII)
_UPLOAD = re.compile(rf"({NAME})/blobs/uploads/?([0-9a-f]{{32}})?")
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CODES = {401: "UNAUTHORIZED", 403: "DENIED", 404: "NAME_UNKNOWN", 413: "SIZE_INVALID"}


async def serve(call: Call, cache: Cache, path: str) -> None:
    if not path:
        return await call.answer_json({}, headers={"docker-distribution-api-version": "registry/2.0"})
    # containerd and BuildKit name the registry that they want mirrored in the query.
    if registry := call.query.get("ns"):
        if registry not in cache.mirrors:  # or what a job has pushed could pass for that registry's image
            raise no_route()
        path = f"{registry}/{path}"
    is_read, is_mirrored = call.method in ("GET", "HEAD"), path.partition("/")[0] in cache.mirrors
    if is_mirrored and not is_read:
        raise UsageError("forbidden", "a mirror is only read", "Push to the registry itself.")
    if len(path) < 500 and (match := _UPLOAD.fullmatch(path)):
        return await _upload(call, cache, match[2])
    if len(path) >= 500 or not (match := _OBJECT.fullmatch(path)):
        raise no_route()
    name, kind, reference = match.groups()
    if is_read:
        return await _read(call, cache, kind, path if is_mirrored else _key(name, kind, reference), is_mirrored)
    if call.method != "PUT" or kind != "manifests":
        raise no_route()
    cache.require_write()
    data = await call.body()
    about, digest = {"content-type": _type_of(call, data)}, f"sha256:{digest_of(data)}"
    for each in dict.fromkeys([reference] if ":" in reference else [digest, reference]):
        await cache.put(PROTOCOL, _key(name, kind, each), at_once(data), about)
    return await _created(call, kind, digest)


async def _read(call: Call, cache: Cache, kind: str, key: str, is_mirrored: bool) -> None:
    if call.method == "HEAD" and not is_mirrored:
        if entry := (await cache.find(PROTOCOL, [key])).get(key):
            return await call.answer_head(entry.size, _about(entry))
    elif found := await (cache.download(MIRROR, key) if is_mirrored else _open(cache, kind, key)):
        return await call.restore(cache, found, _about(found.entry))
    else:
        cache.missed(MIRROR if is_mirrored else PROTOCOL)
    code = "BLOB_UNKNOWN" if kind == "blobs" else "MANIFEST_UNKNOWN"
    return await call.answer_json({"errors": [{"code": code, "message": "it is not in the cache"}]}, 404)


async def _open(cache: Cache, kind: str, key: str) -> Found | None:
    """A manifest is there only while all that it names is: BuildKit fetches layers much later, or never."""
    found = await cache.open(PROTOCOL, key)
    if not found or kind != "manifests":
        return found
    with suppress(ValueError, TypeError, AttributeError, LookupError, RecursionError):
        manifest = json.loads(await found.read(MAX_DOCUMENT))
        listed = [
            *filter(None, [manifest.get("config")]),
            *(manifest.get("layers") or ()),
            *manifest.get("manifests", ()),
        ]
        named = {each["digest"].removeprefix("sha256:") for each in listed if not each.get("urls")}
        there = await cache.find(PROTOCOL, [f"{kind}/{digest}" for kind in ("blobs", "manifests") for digest in named])
        return found if named <= {entry.digest for entry in there.values()} else None
    return None


async def _upload(call: Call, cache: Cache, upload: str | None) -> None:
    cache.require_write()
    query = call.query
    if (upload is None) != (call.method == "POST"):
        raise no_route()
    if upload is None:
        # A blob belongs to the token's repository, under every name. So one that it can read is mounted already.
        if (mounted := query.get("mount")) and await cache.find(PROTOCOL, [_blob(mounted)]):
            return await _created(call, "blobs", mounted)
        if "digest" not in query:
            return await _accepted(call, secrets.token_hex(16), 0)
    elif call.method == "DELETE":
        await cache.drop_parts(upload)
        return await call.answer(204)
    parts = await cache.parts(upload) if upload else {}
    size = sum(part.size for part in parts.values())
    if upload and call.method in ("PATCH", "GET"):
        if (start := call.header("content-range").removeprefix("bytes ").partition("-")[0]) and start != str(size):
            return await _accepted(call, upload, size, 416)
        if call.method == "PATCH":
            await cache.put_part(upload, f"{size:018}", call.chunks(cache.max_entry))
            size = sum(part.size for part in (await cache.parts(upload)).values())
        return await _accepted(call, upload, size, 202 if call.method == "PATCH" else 204)
    key = _blob(digest := query.get("digest", ""))
    if not upload or not parts:
        await cache.put(PROTOCOL, key, call.chunks(cache.max_entry))
    else:
        await cache.put_part(upload, f"{size:018}", call.chunks(cache.max_entry))
        await cache.join(PROTOCOL, key, upload, sorted(n for n, p in (await cache.parts(upload)).items() if p.size))
    return await _created(call, "blobs", digest)


async def _accepted(call: Call, upload: str, size: int, status: int = 202) -> None:
    location = _location(call, f"blobs/uploads/{upload}")
    await call.answer(status, headers={"location": location, "range": f"0-{max(0, size - 1)}"})


async def _created(call: Call, kind: str, digest: str) -> None:
    location = _location(call, f"{kind}/{digest}")
    await call.answer(201, headers={"location": location, "docker-content-digest": digest})


def _location(call: Call, rest: str) -> str:
    """From the path as it came, which at a gateway has more before the name."""
    before = re.sub(r"/(blobs/uploads/?[0-9a-f]*|manifests/[^/]+)$", "", call.scope["path"])
    return f"{before}/{rest}"


def _about(entry: Entry) -> dict[str, str]:
    kind = entry.header_values.get("content-type") or BYTES["content-type"]
    return {"content-type": kind, "docker-content-digest": f"sha256:{entry.digest}"}


def _type_of(call: Call, manifest: bytes) -> str:
    with suppress(ValueError, AttributeError, RecursionError):
        return str(json.loads(manifest).get("mediaType") or call.header("content-type") or _MANIFEST)
    raise bad_request("a manifest is a JSON object")


def _key(name: str, kind: str, reference: str) -> str:
    return f"{kind}/{reference[7:]}" if ":" in reference else f"tags/{name}/{kind}/{reference}"


def _blob(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise UsageError("bad_digest", "a digest is sha256: and 64 hexadecimal digits", "Send that.")
    return f"blobs/{digest[7:]}"


def containers(gateway: Gateway) -> Env:
    """For buildah and podman. They turn to the registry itself if its mirror fails."""
    paths = (
        os.environ.get("CONTAINERS_REGISTRIES_CONF"),
        config_home("containers/registries.conf"),
        "/etc/containers/registries.conf",
    )
    try:
        settings = tomllib.loads(next((read_text(path) for path in paths if path and os.path.exists(path)), ""))
        if "registries" in settings:
            raise Unwired("registries.conf is in its first format, which has no mirrors")
        text = with_mirrors(settings, gateway)
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise Unwired("registries.conf cannot be read") from None
    return {"CONTAINERS_REGISTRIES_CONF": gateway.write("registries.conf", text)}


def with_mirrors(settings: dict[str, Any], gateway: Gateway) -> str:
    listed = settings.setdefault("registry", [])
    for name in (each.name for each in gateway.upstreams if each.name):
        if not (known := next((each for each in listed if each.get("prefix", each.get("location")) == name), None)):
            listed.append(known := {"location": name})
        known["mirror"] = [
            {"location": f"{gateway.address}/{gateway.secret}/{name}", "insecure": True},
            *known.get("mirror", []),
        ]
    listed.append({"location": gateway.address, "insecure": True})
    return tomli_w.dumps(settings)


def _refusal(error: KeyrunError, status: int) -> object:
    code = "DIGEST_INVALID" if error.code == "bad_digest" else _CODES.get(status, "UNSUPPORTED")
    return {"errors": [{"code": code, "message": error.message}]}


PROTOCOLS = [
    Protocol(
        PROTOCOL,
        [Route("/v2/", serve, _refusal)],
        [containers],
        headers="content-type",
        named_by_content=("blobs/", "manifests/"),
    )
]
