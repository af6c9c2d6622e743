"""/mcp, started by its first request: its SDK is a quarter of a server's memory."""

import asyncio
from contextlib import suppress
from importlib import import_module

from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send


class LateMcp:
    def __init__(self, own_url: str) -> None:
        self._own_url = own_url
        self._running: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._running is None or self._running.done():
            self._app: asyncio.Future[Starlette] = asyncio.Future()
            self._running = asyncio.create_task(self._run())
        await (await asyncio.shield(self._app)).router(scope, receive, send)

    async def stop(self) -> None:
        if self._running:
            self._running.cancel()
            with suppress(asyncio.CancelledError):
                await self._running

    async def _run(self) -> None:
        """In a task of its own, for the SDK's life must begin and end in one."""
        try:
            app = (await asyncio.to_thread(import_module, "keyrun.mcp.served")).served_app(self._own_url)
            async with app.router.lifespan_context(app):
                self._app.set_result(app)
                await asyncio.Future()
        except Exception as error:
            self._app.set_exception(error)
