"""A server's cache routes: whose token is it, and is that still alive."""

import hmac
import math
import re
import time
from functools import lru_cache

from keyrun.cache import routes
from keyrun.cache.calls import Call, Receive, Scope, Send
from keyrun.cache.server import gateways
from keyrun.cache.server.downloads import Downloads
from keyrun.cache.server.site import Site
from keyrun.cache.server.view import SIGNED, View, seal
from keyrun.cache.server.writers import Writer, hash_of, unauthorized
from keyrun.cache.wire import ROUTES

_TICKET = re.compile(rf"{SIGNED}(w-[0-9a-f]+)\.([0-9]{{1,12}})\.([0-9a-f]{{64}})(/cache/.*)")
_UNENDED = f"SELECT {', '.join(Writer._fields)} FROM cache_writers WHERE ended_at IS NULL"
_BY_HASH, _BY_ID, _EXPIRES_AT = f"{_UNENDED} AND hash = ?", f"{_UNENDED} AND id = ?", Writer._fields.index("expires_at")
_REMEMBERED = 10_000
_hash_of = lru_cache(64)(hash_of)


class Front:
    def __init__(self, site: Site, downloads: Downloads, link_key: bytes, public_url: str | None) -> None:
        self._site, self._downloads, self._link_key, self._public_url = site, downloads, link_key, public_url
        self._quick = site.index.quick
        self._views: dict[str, View] = {}
        """What a token may do never changes. Whether it has ended is asked each time."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, path = Call(scope, receive, send, self._public_url), scope["path"]
        self._quick.as_of(call.started)
        try:
            if path.startswith(SIGNED):
                view, path = await self._of_link(call.method, path)
            else:
                view = await self._of_token(call.token)
            if path.startswith(ROUTES):
                await gateways.serve(call, view, path.removeprefix(ROUTES))
            else:
                await routes.serve(call, view, path)
        except Exception as error:
            await routes.refuse(call, path, error)

    async def identify(self, token: str) -> View:
        self._quick.as_of(time.monotonic())
        return await self._of_token(token)

    async def _of_token(self, token: str) -> View:
        if token.startswith("keyrun_"):
            raise unauthorized("this is a token for the API, and the cache takes only cache tokens")
        return await self._view(_BY_HASH, _hash_of(token))

    async def _of_link(self, method: str, path: str) -> tuple[View, str]:
        if not (match := _TICKET.fullmatch(path)):
            raise unauthorized("this is no link that the cache made")
        writer, until, sealed, rest = match.groups()
        if int(until) < time.time() or not hmac.compare_digest(
            sealed, seal(self._link_key, writer, until, method, rest)
        ):
            raise unauthorized("this link has expired, or was made for something else")
        return await self._view(_BY_ID, writer), rest

    async def _view(self, query: str, value: str) -> View:
        rows = await self._quick.rows(query, (value,))
        if not rows or (rows[0][_EXPIRES_AT] or math.inf) <= time.time():
            raise unauthorized()
        if view := self._views.get(rows[0][0]):
            return view
        if (writer := Writer._make(rows[0])).kind == "for-jobs":
            raise unauthorized("this token only starts jobs, through `keyrun cache exec`")
        if len(self._views) >= _REMEMBERED:
            self._views.clear()
        return self._views.setdefault(writer.id, View(self._site, self._downloads, writer, self._link_key))
