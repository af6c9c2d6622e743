"""As much of WebDAV as sccache needs. ccache needs only its GET, HEAD and PUT."""

from email.utils import formatdate
from html import escape
from urllib.parse import quote

from keyrun.cache.calls import Call
from keyrun.cache.core import Cache
from keyrun.cache.protocols.plain import read

_FOLDER = """<?xml version="1.0" encoding="utf-8"?>
<D:multistatus xmlns:D="DAV:"><D:response><D:href>{}</D:href><D:propstat><D:prop>
<D:resourcetype><D:collection/></D:resourcetype><D:getlastmodified>{}</D:getlastmodified>
</D:prop><D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>"""
_PROBE = ".sccache_check"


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
