"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.exceptions import HTTPException

from keyrun.api.errors import error_response
from keyrun.api.guard import Guard, Pages
from keyrun.api.routes import actions, admin, health, machines, outside, placement, results, runs, views, workers
from keyrun.ci.hub import Hub
from keyrun.ci.metrics import Records
from keyrun.mcp.served import served_app


def make_app(hub: Hub, own_url: str, pages: Pages) -> FastAPI:
    """`own_url` is where this very process listens."""
    mcp = served_app(own_url)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        def announce() -> None:
            app.state.news.set()
            app.state.news = asyncio.Event()

        loop, app.state.news = asyncio.get_running_loop(), asyncio.Event()
        hub.on_new_work = lambda: loop.call_soon_threadsafe(announce)
        async with mcp.router.lifespan_context(mcp):
            yield
        hub.on_new_work = lambda: None

    app = FastAPI(
        title="keyrun", version=version("keyrun"), openapi_url="/api/v1/openapi.json", docs_url=None, redoc_url=None,
        lifespan=lifespan, redirect_slashes=False,
    )  # fmt: skip
    app.state.hub, app.state.registry = hub, CollectorRegistry()
    app.state.registry.register(Records(hub))
    ProcessCollector(registry=app.state.registry)
    for module in (runs, results, views, actions, placement, admin, workers, machines, outside, health):
        app.include_router(module.routes.router)
    app.router.routes += mcp.routes
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, lambda _, error: error_response(error))
    app.add_middleware(Guard, hub=hub, registry=app.state.registry, pages=pages)
    return app
