"""The host's side of one job in one guest. A guest may be hostile, so each stage takes only its own messages."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from keyrun.model.contract import FILE_TIME
from keyrun.model.errors import Canceled
from keyrun.model.units import MIB
from keyrun.sandbox.limits import Usage
from keyrun.sandbox.protocol import Listener
from keyrun.sandbox.supervisor import TICK_S
from keyrun.sandbox.vm.guest import wire
from keyrun.sandbox.vm.guest.tunnels import MAX_TUNNELS, Tunnels, Waits
from keyrun.sandbox.vm.machine import Guest
from keyrun.sandbox.vm.order import as_bytes
from keyrun.sandbox.vm.receiving import Receiver

_SLOWEST_BYTES, _SLOWEST_FILES = MIB // 4, 50
"""Each second. A guest that sends more slowly is only keeping its place."""


class End(NamedTuple):
    exit_code: int | None
    usage: Usage
    free: int
    """The least that its disk had."""


class Conversation:
    def __init__(self, guest: Guest, on_output: Callable[[int, bytes], None], cancel: threading.Event) -> None:
        self.end: End | None = None
        self.tunnels = Tunnels(guest.send)
        self._guest = guest
        self._on_output = on_output
        self._cancel = cancel
        self._cleanup = ExitStack()
        self._cleanup.callback(self.tunnels.close)
        self._proxy: str | None = None
        self._receiver: Receiver | None = None
        self._is_running = False
        self._earned_s = 0.0

    def close(self) -> None:
        self._cleanup.close()

    def connect(self, listener: Listener, folder: str) -> None:
        """The guest's connections are made again to a socket in the folder, which only we can enter."""
        self._cleanup.callback(os.close, handle := os.open(folder, os.O_PATH))
        self._proxy = f"/proc/self/fd/{handle}/proxy.socket"  # the whole path may be too long for a socket
        listener.serve(socket.create_server(self._proxy, family=socket.AF_UNIX, backlog=4096))

    def begin(self, order: Mapping[str, Any]) -> None:
        self._guest.has_started = True
        self._guest.send(wire.ORDER, 0, json.dumps(order).encode())
        self._until(lambda: self._is_running, "start the command")

    def wait(self, timeout_s: float, others: Waits | None = None) -> bool:
        """Returns whether the command has ended."""
        if self.end is None:
            self._guest.step(self._hear, timeout_s, self.tunnels.waits() | (others or {}))
        return self.end is not None

    def stop(self) -> None:
        self._guest.send(wire.STOP)
        self._until(lambda: self.end is not None, "stop the command")

    def fetch(self, folder: str, into: Receiver, roots: Sequence[str], watched: Sequence[str], max_size: int) -> None:
        """Raises BadOutput, after which the guest can be asked nothing more."""
        if not (roots or watched):
            return
        self._receiver = into
        into.expect(roots, watched, max_size)
        paths = {"roots": list(map(as_bytes, roots)), "watched": list(map(as_bytes, watched))}
        self._guest.send(wire.SEND, 0, json.dumps({"folder": folder, "unread_time": FILE_TIME, **paths}).encode())
        self._until(lambda: self._receiver is None, "send its files")

    def _until(self, is_done: Callable[[], bool], what: str) -> None:
        self._earned_s = 2 * self._guest.patience_s
        while not is_done():
            began = time.monotonic()
            self._guest.step(self._hear, TICK_S)
            self._earned_s -= min(time.monotonic() - began, 2 * TICK_S)
            if self._cancel.is_set():
                raise Canceled
            if self._earned_s < 0:
                raise self._guest.failure(f"it took too long to {what}")

    def _hear(self, kind: int, number: int, data: bytes) -> None:
        is_under_way = self._is_running and self.end is None
        if kind in (wire.PULSE, wire.READY):
            pass
        elif kind == wire.STARTED and not self._is_running:
            self._is_running = True
        elif kind == wire.OUTPUT and is_under_way:
            self._on_output(number, data)
        elif kind == wire.ENDED and is_under_way:
            self.end = _end_in(data, self._guest.shape.memory)
        elif kind == wire.OPEN and is_under_way and self._proxy and len(self.tunnels) < MAX_TUNNELS:
            end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self.tunnels.add(number, end)
            if end.connect_ex(self._proxy):
                raise wire.Violation("it opens connections faster than any task could")
        elif kind in (wire.BYTES, wire.TAKEN, wire.CLOSE):
            self.tunnels.take(kind, number, data)
        elif kind == wire.ENTRY and self._receiver:
            self._receiver.entry(data)
            self._earned_s += 1 / _SLOWEST_FILES
        elif kind == wire.DATA and self._receiver:
            self._receiver.data(data)
            self._earned_s += len(data) / _SLOWEST_BYTES
        elif kind == wire.SENT and self._receiver:
            self._receiver.end()
            self._receiver = None
        else:
            raise wire.Violation(f"a message of kind {kind} came out of turn")


def _end_in(data: bytes, memory: int) -> End:
    try:
        said = json.loads(data)
        code, was_killed, was_at_limit = said["exit_code"], bool(said["was_killed"]), bool(said["was_at_limit"])
        if code is not None and (type(code) is not int or not 0 <= code <= 255):
            raise ValueError
        peak, hit_process_limit = min(max(0, int(said["peak_memory"])), memory), bool(said["hit_process_limit"])
        usage = Usage(peak, was_killed and was_at_limit, hit_process_limit, was_killed and not was_at_limit)
        return End(code, usage, int(said["free"]))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise wire.Violation("it gave no sound account of how the command ended") from None
