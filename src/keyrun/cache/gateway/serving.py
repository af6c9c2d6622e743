"""The gateway's listeners and background work, on a thread of their own."""

import asyncio
import hmac
import json
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import uvicorn

from keyrun.cache import routes, wire
from keyrun.cache.calls import Call, Receive, Scope, Send, no_route
from keyrun.cache.core import Cache
from keyrun.cache.gateway.connection import Connection
from keyrun.cache.gateway.link import Link, damaged
from keyrun.cache.gateway.view import JobView, Watcher
from keyrun.cache.gateway.wiring import Gateway
from keyrun.cache.protocols import gocacheprog
from keyrun.cache.tokens import new_token
from keyrun.cache.transport import Http
from keyrun.egress.settings.common import home
from keyrun.egress.settings.go import go_options
from keyrun.model.errors import UsageError
from keyrun.model.wording import counted
from keyrun.store.store import Store

if TYPE_CHECKING:
    from keyrun.egress.authority import Authority


class Prepared(NamedTuple):
    """What a job's tools were told before their gateway was started."""

    secret: str
    token: str
    authority: "Authority"
    watch: Watcher
    refusal_of: Callable[[str], str | None]
    """Why the job may not use the upstream at this address."""


class Serving:
    """Others on this machine can reach its ports, so every request must show what only the command was given."""

    def __init__(
        self,
        store: Store,
        link: Link,
        asked: Mapping[str, object],
        warn: Callable[[str], None],
        prepared: Prepared | None = None,
    ) -> None:
        self._store, self._warn, self._prepared = store, warn, prepared
        self._connection = Connection(link, asked, warn)
        self._secret = prepared.secret if prepared else secrets.token_hex(16)
        self._lasting = ExitStack()
        self._listeners = AsyncExitStack()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, folder: str, workdir: str, *, with_grpc: bool) -> Gateway:
        await self._connection.open()
        session, prepared = self._connection.session, self._prepared
        self._token = prepared.token if prepared else new_token(session.token_class if session else "pull-request")
        watch = prepared.watch if prepared else lambda *_: None
        view = self._view = JobView(self._connection, self._store, self._secret, watch)
        listener = _listener()
        config = uvicorn.Config(
            self._answer, interface="asgi3", http=Http,
            lifespan="off", ws="none", log_config=None, access_log=False,
            proxy_headers=False, server_header=False, timeout_keep_alive=3600,
        )  # fmt: skip
        self._dropping = asyncio.create_task(self._drop_purged())
        self._http = uvicorn.Server(config)
        work = self._http.serve([listener]), self._connection.maintain(), view.uploads.keep_trying()
        self._tasks = list(map(asyncio.create_task, work))
        converse = partial(gocacheprog.converse, view, self._go_fallback)
        self._go = await asyncio.start_unix_server(converse, os.path.join(folder, gocacheprog.GO_SOCKET))
        self._lasting.callback(self._go.close)
        address, state = f"127.0.0.1:{listener.getsockname()[1]}", self._store.settings.home
        gateway = Gateway(address, self._secret, self._token, folder, state, view.upstreams, workdir, bool(session))
        if with_grpc:
            from keyrun.cache import reapi

            port = await self._listeners.enter_async_context(reapi.listening("127.0.0.1:0", self._identify))
            gateway = gateway._replace(grpc_port=port)
        if view.upstream("npm") or view.upstream("pypi"):
            from keyrun.cache.gateway.packages import PackageProxy

            proxy = PackageProxy(
                view, asyncio.get_running_loop(), self._secret, self._warn, prepared.authority if prepared else None
            )
            proxy.start(listener := _listener())
            self._lasting.callback(proxy.stop)
            url = f"http://keyrun:{self._secret}@127.0.0.1:{listener.getsockname()[1]}"
            gateway = gateway._replace(proxy=url, authority=proxy.authority.certificate)
        return gateway

    async def finish(self, *, has_passed: bool, is_interrupted: bool) -> None:
        session = self._connection.session
        is_discarded = not has_passed and session and session.token and session.token_class == "protected"
        lost = 0 if is_discarded or is_interrupted else await self._view.uploads.finish()
        if lost:
            self._warn(f"{counted(lost, 'cache entry', 'cache entries')} could not be stored")
        await self._dropping
        await asyncio.gather(self._drop_purged(), self._connection.report())
        await self._connection.finish(has_passed=has_passed)
        await self._listeners.aclose()

    async def close(self) -> None:
        """For a process that goes on."""
        self._lasting.close()
        if self._tasks:
            self._http.should_exit = self._http.force_exit = True
            await asyncio.wait(self._tasks[:1])
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._connection.link.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, path = Call(scope, receive, send), scope["path"]
        try:
            before = "/v2" if path.startswith("/v2/") else ""
            first, _, rest = path[len(before) + 1 :].partition("/")
            if _is_same(first, self._secret):
                path = f"{before}/{rest}"
            elif path != "/v2/":  # a registry's client asks this before it has a name to send
                await self._identify(call.token)
            if not path.startswith(routes.PREFIXES):
                raise no_route()
            self._check_upstream(call, path)
            await routes.serve(call, self._view, path)
        except Exception as error:
            await routes.refuse(call, path, error)

    def _check_upstream(self, call: Call, path: str) -> None:
        if not self._prepared:
            return
        _, kind, name, *_ = path.split("/")
        meant = ("image", call.query.get("ns") or name) if kind == "v2" else (name, "")
        for each in self._view.upstreams:
            if (each.protocol, each.name) == meant and (refusal := self._prepared.refusal_of(each.url)):
                raise UsageError("forbidden", refusal, "")

    def _go_fallback(self) -> str | None:
        """In an outage, go still has what it would have without us."""
        is_sound = self._connection.is_up and not self._connection.breaker.has_just_failed
        return None if is_sound else self._go_cache

    @cached_property
    def _go_cache(self) -> str:
        return go_options().get("GOCACHE") or os.path.join(
            os.environ.get("XDG_CACHE_HOME") or home(".cache"), "go-build"
        )

    async def _identify(self, token: str) -> Cache:
        if not _is_same(token, self._token):
            raise UsageError(
                "unauthorized", "this gateway is another command's", "Use the variables that it was given."
            )
        return self._view

    async def _drop_purged(self) -> None:
        """The server's records no longer lead to these bytes. This takes them off the node's disk too."""
        if not (session := self._connection.session):
            return
        near, name = self._view.near, ("purged", session.public_key, session.repository)

        async def drop_some() -> bool:
            match await self._connection.post("purged", after=json.loads(near.recall(*name) or "null")):
                case {"digests": list(digests), "after": [int() | float(), str()] as after}:
                    for digest in digests:
                        if isinstance(digest, str) and digest.isalnum():
                            near.drop(digest)
                    near.remember(json.dumps(after), *name)
                    return len(digests) == wire.PURGED_PAGE
            raise damaged()

        with suppress(OSError, ValueError):
            while await self._connection.attempt(drop_some):
                pass


def _listener() -> socket.socket:
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
