"""One worker's network: a relay on loopback, which hands each connection to the next server that takes it."""

import itertools
import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    def __init__(self, ports):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._ports, self._turns = ports, itertools.count()
        self._sockets, self._cut = set(), None
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._break_all()

    @contextmanager
    def cut(self, how):
        """`drop` breaks every connection, `hang` delivers late, and `mute` lets requests arrive but no answer."""
        self._cut = how
        if how == "drop":
            self._break_all()
        elif how == "hang":
            self._flowing.clear()
        try:
            yield
        finally:
            self._cut = None
            self._flowing.set()

    def _break_all(self):
        _break(*self._sockets.copy())

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near:
            if self._cut == "drop" or not (far := self._connect()):
                return
            with far:
                self._sockets |= {near, far}
                answers = threading.Thread(target=self._pump, args=(far, near, "mute"), daemon=True)
                answers.start()
                self._pump(near, far, "drop")
                answers.join()
                self._sockets -= {near, far}

    def _connect(self):
        first = next(self._turns) % len(self._ports)
        for port in self._ports[first:] + self._ports[:first]:
            with suppress(OSError):
                return socket.create_connection(("127.0.0.1", port))
        return None

    def _pump(self, source, sink, broken_by):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self._flowing.wait() and self._cut != broken_by:
                sink.sendall(data)
        _break(source, sink)


def _break(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
