"""Passing a client's connection on, unread."""

import socket
import threading
from urllib.parse import unquote, urlsplit

from keyrun.egress.addresses import Origin, origin_of
from keyrun.egress.settings.common import basic
from keyrun.egress.sockets import copy
from keyrun.egress.upstream import proxy_for

_CONNECT_S = 30


def pass_on(client: socket.socket, target: Origin) -> None:
    with connect_to(target, proxy_for(target)) as other:
        threading.Thread(target=copy, args=(client, other), daemon=True).start()
        copy(other, client)


def connect_to(target: Origin, proxy: str | None) -> socket.socket:
    other = socket.create_connection((origin_of(proxy) if proxy else target)[1:], _CONNECT_S)
    try:
        if proxy:
            parts, place = (
                urlsplit(proxy),
                f"[{target.host}]:{target.port}" if ":" in target.host else f"{target.host}:{target.port}",
            )
            login = basic(unquote(parts.username), unquote(parts.password or "")) if parts.username else None
            head = [
                f"CONNECT {place} HTTP/1.1",
                f"Host: {place}",
                *([f"Proxy-Authorization: {login}"] if login else []),
            ]
            other.sendall("\r\n".join([*head, "", ""]).encode())
            with other.makefile("rb", buffering=0) as answer:
                if answer.readline(1000).split()[1:2] != [b"200"]:
                    raise ConnectionRefusedError
                while answer.readline(10_000).strip():
                    pass
        other.settimeout(None)
    except BaseException:
        other.close()
        raise
    return other
