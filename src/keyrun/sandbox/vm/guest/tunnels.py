"""Streams that share the serial port. One whose reader is slow holds up no other, and fills nobody's memory."""

import select
import socket
from collections.abc import Callable

from . import wire

MAX_TUNNELS = 512

Waits = dict[int, tuple[int, Callable[[], object]]]
"""By descriptor: the events to wait for, and what to do then."""


class _Tunnel:
    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.unwritten = bytearray()
        self.untaken = 0
        self.is_reading = self.is_writing = True
        self.has_heard_all = False


class Tunnels:
    def __init__(self, send: Callable[[int, int, bytes], None]) -> None:
        self._send = send
        self._open: dict[int, _Tunnel] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, number: int, end: socket.socket) -> None:
        if number in self._open:
            end.close()
            raise wire.Violation("a connection was opened twice")
        end.setblocking(False)
        self._open[number] = _Tunnel(end)

    def take(self, kind: int, number: int, data: bytes) -> None:
        if not (tunnel := self._open.get(number)):
            return
        if kind == wire.TAKEN:
            tunnel.untaken = max(0, tunnel.untaken - int.from_bytes(data[:4], "big"))
        elif kind == wire.CLOSE:
            tunnel.has_heard_all = True
        elif len(tunnel.unwritten) + len(data) > wire.WINDOW + wire.PIECE:
            raise wire.Violation("a connection sent more than was asked for")
        else:
            tunnel.unwritten += data
        self._write(number, tunnel)

    def waits(self) -> Waits:
        found: Waits = {}
        for number, tunnel in self._open.items():
            events = select.POLLIN * (tunnel.is_reading and tunnel.untaken < wire.WINDOW)
            if events := events | select.POLLOUT * bool(tunnel.unwritten):
                found[tunnel.end.fileno()] = events, lambda number=number: self._move(number)  # type: ignore[misc]
        return found

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].end.close()

    def _move(self, number: int) -> None:
        if not (tunnel := self._open.get(number)):
            return None
        if tunnel.is_reading and tunnel.untaken < wire.WINDOW:
            try:
                data = tunnel.end.recv(wire.PIECE)
            except BlockingIOError:
                return self._write(number, tunnel)
            except OSError:
                data = b""
            tunnel.untaken, tunnel.is_reading = tunnel.untaken + len(data), bool(data)
            self._send(wire.BYTES if data else wire.CLOSE, number, data)
        return self._write(number, tunnel)

    def _write(self, number: int, tunnel: _Tunnel) -> None:
        taken = 0
        try:
            taken = tunnel.end.send(tunnel.unwritten) if tunnel.unwritten else 0
            if tunnel.has_heard_all and tunnel.is_writing and taken == len(tunnel.unwritten):
                tunnel.is_writing = False
                tunnel.end.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # nobody is there to read it
            taken, tunnel.is_writing = len(tunnel.unwritten), not tunnel.has_heard_all
        if taken:
            del tunnel.unwritten[:taken]
            self._send(wire.TAKEN, number, taken.to_bytes(4, "big"))
        if not (tunnel.is_reading or tunnel.is_writing):
            self._open.pop(number).end.close()


def wait_for(waits: Waits, timeout_s: float) -> None:
    poller = select.poll()
    for descriptor, (events, _) in waits.items():
        poller.register(descriptor, events)
    for descriptor, _ in poller.poll(max(0, timeout_s) * 1000):
        waits[descriptor][1]()
