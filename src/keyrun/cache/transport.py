"""uvicorn's HTTP/1.1, with what ASGI lacks for serving blobs: one write for a small answer, and sendfile."""

import asyncio
import os
import time
from collections.abc import Mapping

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

_MAX_HEAD = 64 << 10
_AT_A_TIME = 4 << 20
"""Other requests wait while the disk reads this much."""


class Direct:
    """One request's way to its socket. The headers that it is given must be valid already."""

    __slots__ = ("_cycle", "arrived_at")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self.arrived_at = time.monotonic()

    async def send(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if self._cycle.flow.write_paused:
            await self._cycle.flow.drain()
        if not self._cycle.disconnected:
            self._cycle.transport.write(self._head(status, headers, len(body)) + body)
            self._end()

    async def send_file(self, status: int, headers: Mapping[str, str], file: int, start: int, length: int) -> bool:
        """Returns whether the client took all of it."""
        cycle, end = self._cycle, start + length
        if cycle.disconnected:
            return False
        cycle.transport.write(self._head(status, headers, length))
        # A descriptor of our own, since the loop lets nobody else watch the transport's.
        socket = os.dup(cycle.transport.get_extra_info("socket").fileno())
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()

        def send_some() -> None:
            nonlocal start
            try:
                if not cycle.disconnected and cycle.transport.get_write_buffer_size():
                    return  # the headers go first
                sent = 0 if cycle.disconnected else os.sendfile(socket, file, start, min(end - start, _AT_A_TIME))
            except BlockingIOError:
                return
            except OSError:
                sent = 0
            if (start := start + sent) == end or not sent:
                loop.remove_writer(socket)
                stopped.set()

        try:
            loop.add_writer(socket, send_some)
            await stopped.wait()
        finally:
            loop.remove_writer(socket)
            os.close(socket)
            cycle.keep_alive &= start == end
            self._end()
        return start == end

    def _head(self, status: int, headers: Mapping[str, str], length: int) -> bytes:
        self._cycle.response_started = True
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        closing = "" if self._cycle.keep_alive else "connection: close\r\n"
        return STATUS_LINE[status] + f"{lines}{closing}content-length: {length}\r\n\r\n".encode()

    def _end(self) -> None:
        cycle = self._cycle
        cycle.response_complete = True
        if not cycle.keep_alive:
            cycle.transport.close()
        cycle.on_response()


class Http(HttpToolsProtocol):
    """httptools takes a third of h11's time, but would collect a request's headers without end."""

    _head: int | None = None
    """How much has come since a request began, until its headers end."""

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            if self._head > _MAX_HEAD:
                return self.send_400_response("The request's headers are too long.")
            self._head += len(data)
        return super().data_received(data)

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = None
        super().on_headers_complete()
        self.scope["direct"] = Direct(self.cycle)  # type: ignore[typeddict-unknown-key]
