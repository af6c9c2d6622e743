"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from keyrun.api.errors import error_response
from keyrun.api.guard import Guard, Pages
from keyrun.api.late_mcp import LateMcp
from keyrun.api.routes import (
    actions,
    admin,
    cache,
    deliveries,
    health,
    machines,
    merges,
    outside,
    placement,
    pool_hosts,
    pools,
    results,
    runs,
    shadow,
    views,
    vm_images,
    workers,
)
from keyrun.cache.routes import PREFIXES, WITH_LINKS
from keyrun.ci.hub import Hub
from keyrun.ci.metrics import Records
from keyrun.pools.metrics import PoolRecords


def make_app(hub: Hub, own_url: str, pages: Pages) -> FastAPI:
    """`own_url` is where this very process listens."""
    mcp = LateMcp(own_url)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        def announce() -> None:
            app.state.news.set()
            app.state.news = asyncio.Event()

        loop, app.state.news = asyncio.get_running_loop(), asyncio.Event()
        hub.on_new_work = lambda: loop.call_soon_threadsafe(announce)
        # Uploads wait in these threads for the bucket, and must leave some for look-ups.
        loop.set_default_executor(ThreadPoolExecutor(64, "cache"))
        async with AsyncExitStack() as stack:
            stack.push_async_callback(mcp.stop)
            if address := hub.config.cache.grpc_listen:
                from keyrun.cache import reapi

                await stack.enter_async_context(reapi.listening(address, hub.cache_front.identify))
            yield
        hub.on_new_work = lambda: None

    app = FastAPI(
        title="keyrun", version=version("keyrun"), openapi_url="/api/v1/openapi.json", docs_url=None, redoc_url=None,
        lifespan=lifespan, redirect_slashes=False,
    )  # fmt: skip
    app.state.hub, app.state.registry = hub, CollectorRegistry()
    app.state.registry.register(Records(hub))
    app.state.registry.register(PoolRecords(hub))
    ProcessCollector(registry=app.state.registry)
    for module in (
        runs,
        results,
        views,
        merges,
        deliveries,
        actions,
        placement,
        shadow,
        admin,
        cache,
        workers,
        vm_images,
        pools,
        pool_hosts,
        machines,
        outside,
        health,
    ):
        app.include_router(module.routes.router)
    app.router.routes.append(Route("/mcp", mcp))
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, lambda _, error: error_response(error))
    app.add_middleware(Guard, hub=hub, registry=app.state.registry, pages=pages)
    return app


def behind_the_cache(app: FastAPI, hub: Hub) -> ASGIApp:
    """The cache has tokens and limits of its own, and no time for the framework."""
    front, trusted = hub.cache_front, hub.config.trusted_proxies
    proxied: Any = {target: ProxyHeadersMiddleware(target, trusted) for target in (front, app)}  # type: ignore[arg-type]

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(PREFIXES):
            await proxied[app](scope, receive, send)
        else:  # only the links of actions/cache and of registries' pages name our own address
            await (proxied[front] if scope["path"].startswith(WITH_LINKS) else front)(scope, receive, send)

    return dispatch
