"""As much of WebDAV as sccache needs. ccache needs only its GET, HEAD and PUT."""

import os
from email.utils import formatdate
from html import escape
from urllib.parse import quote

from keyrun.cache.calls import Call
from keyrun.cache.catalog import Protocol, Route
from keyrun.cache.core import Cache
from keyrun.cache.gateway.wiring import Env, Gateway
from keyrun.cache.reading import read

_FOLDER = """<?xml version="1.0" encoding="utf-8"?>
<D:multistatus xmlns:D="DAV:"><D:response><D:href>{}</D:href><D:propstat><D:prop>
<D:resourcetype><D:collection/></D:resourcetype><D:getlastmodified>{}</D:getlastmodified>
</D:prop><D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>"""
_PROBE = ".sccache_check"
SCCACHE_SOCKET = "sccache"


async def serve(call: Call, cache: Cache, path: str) -> None:
    if call.method == "PROPFIND":  # every folder exists, which spares sccache making them
        page = _FOLDER.format(escape(quote(call.scope["path"])), formatdate(0, usegmt=True))
        await call.answer(207, page.encode(), {"content-type": "application/xml"})
    elif call.method == "MKCOL":
        await call.answer(201)
    elif path.endswith(_PROBE):  # by which sccache learns whether it may write; it is no entry, and no miss
        if call.method == "PUT":
            cache.require_write()
        await call.answer(201 if call.method == "PUT" else 404)
    elif call.method == "PUT":
        await cache.put("webdav", path, call.chunks(cache.max_entry))
        await call.answer(201)
    else:
        await read(call, cache, "webdav", path)


def sccache(gateway: Gateway) -> Env:
    """With a daemon of its own: one that is running already keeps the settings that it started with."""
    if not gateway.has_session:
        return {}  # it would only lose its own cache on this disk
    webdav = {
        "SCCACHE_WEBDAV_ENDPOINT": f"http://{gateway.address}/cache/webdav",
        "SCCACHE_WEBDAV_TOKEN": gateway.token,
    }
    return webdav | {"SCCACHE_SERVER_UDS": os.path.join(gateway.folder, SCCACHE_SOCKET)}


def ccache(gateway: Gateway) -> Env:
    return {"CCACHE_REMOTE_STORAGE": f"http://{gateway.address}/cache/webdav|bearer-token={gateway.token}"}


PROTOCOLS = [Protocol("webdav", [Route("/cache/webdav/", serve)], [ccache, sccache], wires_pools=True)]
