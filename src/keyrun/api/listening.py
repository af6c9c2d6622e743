"""The socket that a server or a console listens on."""

import re
import socket

from keyrun.model.errors import MachineError, UsageError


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
