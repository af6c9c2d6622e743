"""actions/cache: version 1, and version 2 with its Twirp calls and Azure-style uploads."""

import json
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Any

from keyrun.cache.calls import Call, no_route, text_of, texts_of
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import MAX_PARTS, Cache
from keyrun.cache.entries import bad_request, check_key
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.incoming import at_once, too_large
from keyrun.cache.reading import read
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.ids import digest_of
from keyrun.model.plain import plain_error

PROTOCOL = "actions"

_V1, _V2 = "_apis/artifactcache/", "github.actions.results.api.v1.CacheService/"
_MAX_KEYS = 20
_BLOCK = re.compile(rb"<(?:Latest|Uncommitted|Committed)>([^<]*)<")


async def serve(call: Call, cache: Cache, path: str) -> None:
    route = f"{call.method} {path.removeprefix(_V1)}"
    if route == "GET cache":
        query = call.query
        hit = await _look_up(call, cache, text_of(query, "version"), text_of(query, "keys").split(","))
        about = hit and {"cacheKey": hit[0], "archiveLocation": hit[1], "cacheVersion": query["version"], "scope": ""}
        await (call.answer_json(about) if about else call.answer(204))
    elif route == "GET caches":  # asked for only in debug logs
        await call.answer_json({"totalCount": 0, "artifactCaches": []})
    elif route == "POST caches":
        key = await _reserve(cache, await call.document())
        upload = str(1 + secrets.randbelow(2**52))  # JavaScript must hold it exactly
        await cache.put_part(upload, "key", at_once(key.encode()))
        await call.answer_json({"cacheId": int(upload)}, 201)
    elif match := re.fullmatch(r"(PATCH|POST) caches/([0-9]{1,16})", route):
        await (_add_range if match[1] == "PATCH" else _commit)(call, cache, match[2])
        await call.answer(204)
    elif match := re.fullmatch(r"(?:GET|HEAD) archives/((?:[\w-]{4})+)", route, re.ASCII):
        await read(call, cache, PROTOCOL, urlsafe_b64decode(match[1]).decode(errors="replace").rstrip("\n"))
    elif match := re.fullmatch(r"PUT uploads/([0-9a-f]{64})/([0-9a-f]{32})", route):
        await _upload(call, cache, *match.groups())
        await call.answer(201, headers={"x-ms-request-id": match[2]})
    else:
        raise no_route()


async def serve_twirp(call: Call, cache: Cache, path: str) -> None:
    method = path.removeprefix(_V2)
    if call.method != "POST" or method not in (
        "GetCacheEntryDownloadURL",
        "CreateCacheEntry",
        "FinalizeCacheEntryUpload",
    ):
        raise no_route()
    # Protobuf's JSON lets a client spell each name in either way.
    sent = {re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", name): v for name, v in (await call.document()).items()}
    if method == "GetCacheEntryDownloadURL":
        keys = [text_of(sent, "key"), *texts_of(sent, "restore_keys", _MAX_KEYS)]
        hit = await _look_up(call, cache, text_of(sent, "version"), keys)
        key, url = hit or ("", "")
        return await call.answer_json({"ok": bool(hit), "matched_key": key, "signed_download_url": url})
    try:
        answer = await (_create(call, cache, sent) if method == "CreateCacheEntry" else _finalize(cache, sent))
    except UsageError as error:
        if error.code == "conflict":  # BuildKit goes on only after an error that says so
            return await call.answer_json({"code": "already_exists", "msg": error.message}, 409)
        reason = "cache write denied: " * (error.code == "forbidden") + error.message
        return await call.answer_json({"ok": False, "message": reason})
    return await call.answer_json({"ok": True, **answer})


async def _look_up(call: Call, cache: Cache, version: str, keys: Sequence[str]) -> tuple[str, str] | None:
    """The key that matched, and where its archive is."""
    if len(keys) > _MAX_KEYS + 1:
        raise bad_request(f"a look-up has at most {_MAX_KEYS} restore keys")
    if not (entry := await cache.search(PROTOCOL, [_key(version, key) for key in keys if key])):
        cache.missed(PROTOCOL)
        return None
    name = entry.key.encode()
    name += b"\n" * (-len(name) % 3)  # so that the address needs no "="
    path = f"/cache/actions/archives/{urlsafe_b64encode(name).decode()}"
    return entry.key.partition("/")[2], call.url(cache.link("GET", path))


async def _reserve(cache: Cache, sent: dict[str, Any]) -> str:
    if not cache.may_write:
        raise UsageError("forbidden", "this job may not write to the cache", "Forks and releases only read.")
    key = _key(text_of(sent, "version"), text_of(sent, "key"))
    if isinstance(size := sent.get("cacheSize"), int) and size > cache.max_entry:
        raise too_large(cache.max_entry)
    if await cache.find(PROTOCOL, [key]):
        raise _taken()
    return key


async def _add_range(call: Call, cache: Cache, upload: str) -> None:
    if not (match := re.fullmatch(r"bytes ([0-9]{1,18})-[0-9]+/.*", call.header("content-range"))):
        raise bad_request("a piece needs a Content-Range")
    await cache.put_part(upload, f"{int(match[1]):018}", call.chunks(cache.max_entry))


async def _commit(call: Call, cache: Cache, upload: str) -> None:
    cache.require_write()
    size, key = (await call.document()).get("size"), await cache.read_part(upload, "key")
    pieces, end = sorted((name, part.size) for name, part in (await cache.parts(upload)).items() if name != "key"), 0
    for name, length in pieces:
        end += length if name == f"{end:018}" else 2**63
    if key is None or end != size:
        raise _incomplete()
    if not await cache.join(PROTOCOL, key.decode(), upload, [name for name, _ in pieces], replace=False):
        raise _taken()


async def _create(call: Call, cache: Cache, sent: dict[str, Any]) -> dict[str, str]:
    path = f"/cache/actions/uploads/{digest_of((await _reserve(cache, sent)).encode())}/{secrets.token_hex(16)}"
    return {"signed_upload_url": call.url(cache.link("PUT", path))}


async def _upload(call: Call, cache: Cache, entry: str, upload: str) -> None:
    """Two jobs may share a token and a key, so each upload has its own name, and the last to end is the entry's."""
    query = call.query
    if query.get("comp") == "block":
        return await cache.put_part(upload, _block(text_of(query, "blockid").encode()), call.chunks(cache.max_entry))
    if query.get("comp") == "blocklist":
        names = list(map(_block, _BLOCK.findall(await call.body())))
        if len(names) > MAX_PARTS:
            raise bad_request(f"an upload has at most {MAX_PARTS:,} blocks")
    else:
        names = ["whole"]
        await cache.put_part(upload, "whole", call.chunks(cache.max_entry))
    return await cache.put_part(entry, "upload", at_once(json.dumps([upload, names]).encode()))


async def _finalize(cache: Cache, sent: dict[str, Any]) -> dict[str, str]:
    cache.require_write()
    key = _key(text_of(sent, "version"), text_of(sent, "key"))
    if not (about := await cache.read_part(entry := digest_of(key.encode()), "upload")):
        raise _incomplete()
    upload, names = json.loads(about)
    parts = await cache.parts(upload)
    if not parts.keys() >= set(names) or str(sum(parts[name].size for name in names)) != str(sent.get("size_bytes", 0)):
        raise _incomplete()
    await cache.drop_parts(entry)
    if not await cache.join(PROTOCOL, key, upload, names, replace=False):
        raise _taken()
    return {"entry_id": str(int(entry[:13], 16))}


def _key(version: str, key: str) -> str:
    """A version is a client's own text, and is hashed so that it cannot run into the key."""
    check_key(key)
    check_key(joined := f"{digest_of(version.encode(errors='replace'))[:32]}/{key}")
    return joined


def _block(name: bytes) -> str:
    return digest_of(name)[:32]


def _taken() -> UsageError:
    return UsageError("conflict", "the cache already has an entry with this key and version", "Entries never change.")


def _incomplete() -> UsageError:
    return bad_request("the upload is not whole, or not of the size that was announced")


def actions(gateway: Gateway) -> Env:
    root = f"http://{gateway.address}/"
    return {
        "ACTIONS_CACHE_URL": f"{root}cache/actions/",
        "ACTIONS_RESULTS_URL": root,
        "ACTIONS_RUNTIME_TOKEN": gateway.token,
    }


def _refusal(error: KeyrunError, status: int) -> object:
    kind = "ArtifactCacheItemAlreadyExistsException" if status == 409 else error.code
    return plain_error(error) | {"message": error.message, "typeKey": kind}


_ROUTES = [
    Route("/cache/actions/", serve, _refusal, has_links=True),
    Route("/twirp/", serve_twirp, lambda error, _: {"code": error.code, "msg": error.message}, has_links=True),
]
PROTOCOLS = [Protocol(PROTOCOL, _ROUTES, [actions], is_unchanging=True)]
