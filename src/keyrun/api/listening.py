"""The socket that a server or a console listens on, and how requests are read from it."""

import re
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from keyrun.model.errors import MachineError, UsageError

_MAX_HEAD = 64 << 10


class BoundedHead(HttpToolsProtocol):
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


def bind(address: str) -> socket.socket:
    match = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise UsageError("usage", f'"{address}" is no address to listen on', "Write HOST:PORT, such as 127.0.0.1:8470.")
    try:
        family = socket.AF_INET6 if ":" in match[1] else socket.AF_INET
        listener = socket.create_server((match[1], int(match[2])), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise MachineError(
            "cannot_listen", f"cannot listen on {address}: {error}", "Choose another with --listen."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
