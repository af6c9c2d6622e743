"""What the proxies share: a thread for each connection, and copying bytes from one to another."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import h11

MAX_CONNECTIONS = 512
"""Further ones wait their turn."""


class Acceptor:
    def __init__(self, name: str, attend: Callable[[socket.socket], None]) -> None:
        self._name, self._attend = name, attend
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._listener: socket.socket | None = None

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        threading.Thread(target=self._accept, args=(listener,), name=self._name, daemon=True).start()

    def stop(self) -> None:
        """Open connections go on until their clients end."""
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while self._room.acquire():
                threading.Thread(target=self._serve, args=(listener.accept()[0],), name=self._name, daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError, h11.ProtocolError):
                if client.family != socket.AF_UNIX:  # which a microVM's are
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._attend(client)
        finally:
            self._room.release()


def copy(source: socket.socket, sink: socket.socket, on_bytes: Callable[[int], None] = lambda _: None) -> None:
    """Until the source ends, which the sink is then told."""
    with suppress(OSError):
        while data := source.recv(1 << 18):
            on_bytes(len(data))
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
