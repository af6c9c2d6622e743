"""A guest's first process. It takes one order, and the host destroys it."""

import json
import os
import select
import socket
import time
from contextlib import suppress

from . import system, wire
from .command import Command
from .sending import Sender
from .tunnels import MAX_TUNNELS, Tunnels, Waits, wait_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_ORDER = 1 << 28


class Agent:
    def __init__(self, port: int) -> None:
        self._port = port
        self._frames = wire.Frames(_LONGEST_ORDER)
        self._tunnels = Tunnels(self.send)
        self._command: Command | None = None
        self._listener: socket.socket | None = None
        self._senders: dict[str, Sender] = {}
        self._unwritten = bytearray()
        self._connections = 0
        self._scratch = "/"
        self._least_free = 1 << 62
        self._spoke_at = 0.0

    def serve(self) -> None:
        while True:
            try:
                self._step()
            except OSError as error:
                self.send(wire.FAILED, 0, str(error).encode(errors="replace")[:2000])

    def send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        pending = memoryview(wire.frame(kind, number, data))
        while pending:
            pending = pending[os.write(self._port, pending) :]
        self._spoke_at = time.monotonic()

    def _step(self) -> None:
        waits: Waits = {self._port: (select.POLLIN, self._listen), **self._tunnels.waits()}
        if command := self._command:
            waits |= {fd: (select.POLLIN, lambda fd=fd: self._pass_on(command, fd)) for fd in command.outputs}
            waits[command.exited] = select.POLLIN, self._end
            if self._unwritten and command.terminal in command.outputs:
                waits[command.terminal] = select.POLLIN | select.POLLOUT, lambda: self._type(command)
            if self._listener and len(self._tunnels) < MAX_TUNNELS // 2:
                waits[self._listener.fileno()] = select.POLLIN, self._accept
        wait_for(waits, wire.PULSE_S if command else 3600)
        if self._command:
            self._look_at_disk()
        if self._command and time.monotonic() >= self._spoke_at + wire.PULSE_S:
            self.send(wire.PULSE)
            self._reap_orphans()

    def _listen(self) -> None:
        for kind, number, data in self._frames.feed(os.read(self._port, 1 << 20)):
            if kind == wire.ORDER:
                self._start(json.loads(data))
                self.send(wire.STARTED)
            elif kind == wire.HELLO:
                self.send(wire.READY)
            elif kind == wire.SEND:
                self._send_files(**json.loads(data))
            elif kind == wire.STOP and self._command:
                self._command.kill()
            elif kind == wire.RESIZE and self._command:
                self._command.resize(*json.loads(data))
            elif kind == wire.INPUT:
                self._unwritten += data
            else:
                self._tunnels.take(kind, number, data)

    def _start(self, order: "dict[str, Any]") -> None:
        system.wake(order["now"], bytes.fromhex(order["seed"]))
        for mount in order["mounts"]:
            system.mount(*mount)
        for argv, expected in order["steps"]:
            if (said := system.run(*argv)) != expected:
                raise OSError(f"{argv[0]} said {said!r}, and not {expected!r}")
        self._scratch = order["scratch"]
        if order["listen"]:
            self._listener = socket.create_server(tuple(order["listen"]), backlog=4096)
        self._command = Command(order)
        if self._command.input:
            self._tunnels.add(0, self._command.input)

    def _accept(self) -> None:
        assert self._listener
        self._connections += 1
        end = self._listener.accept()[0]
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tunnels.add(self._connections, end)
        self.send(wire.OPEN, self._connections)

    def _type(self, command: Command) -> None:
        assert command.terminal is not None
        with suppress(OSError):
            del self._unwritten[: os.write(command.terminal, self._unwritten)]
        self._pass_on(command, command.terminal)

    def _pass_on(self, command: Command, descriptor: int) -> bool:
        """Returns whether there may be more."""
        if descriptor not in command.outputs:
            return False
        try:
            data = os.read(descriptor, wire.PIECE)
        except BlockingIOError:
            return False
        except OSError:  # a terminal whose other side has closed
            data = b""
        if data:
            self.send(wire.OUTPUT, command.outputs[descriptor], data)
        else:
            del command.outputs[descriptor]
        return bool(data)

    def _end(self) -> None:
        assert self._command
        command, self._command = self._command, None
        command.kill()
        while not command.is_gone():
            self.send(wire.PULSE)
        for descriptor in list(command.outputs):
            while self._pass_on(command, descriptor):
                pass
        self._look_at_disk()
        self.send(wire.ENDED, 0, json.dumps(command.finish() | {"free": self._least_free}).encode())

    def _look_at_disk(self) -> None:
        disk = os.statvfs(self._scratch)
        self._least_free = min(self._least_free, disk.f_bavail * disk.f_frsize if disk.f_favail else 0)

    def _send_files(self, folder: str, roots: list[str], watched: list[str], unread_time: int) -> None:
        sender = self._senders.setdefault(folder, Sender(folder, self.send))
        sender.send_trees(root.encode("latin-1") for root in roots)
        sender.send_those_read((path.encode("latin-1") for path in watched), unread_time)
        self.send(wire.SENT)

    def _reap_orphans(self) -> None:
        assert self._command
        with suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
                ended.si_pid != self._command.pid
            ):
                os.waitpid(ended.si_pid, 0)


def main() -> None:
    Agent(system.boot()).serve()
