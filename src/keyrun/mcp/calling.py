"""Calling a server from a tool, as the agent that called the tool."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import anyio
from mcp.server.mcpserver import Context

from keyrun.remote.client import Client


class Calling:
    def __init__(self, connect: Callable[[Context], Client], at_once: int) -> None:
        self._connect = connect
        # Apart from the server's own threads, which these wait for.
        self._threads = anyio.CapacityLimiter(at_once)

    async def __call__(self, context: Context, call: Callable[[Client], Any]) -> Any:
        def connected() -> Any:
            with closing(self._connect(context)) as client:
                return call(client)

        return await anyio.to_thread.run_sync(connected, limiter=self._threads)
