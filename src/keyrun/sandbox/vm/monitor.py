"""Commands to a running QEMU, in QMP."""

import json
import socket
from typing import Any

_LONGEST = 1 << 16
_MOST_EVENTS = 1000


class MonitorFailed(Exception):
    """QEMU has refused a command, or has gone."""


class Monitor:
    def __init__(self, connection: socket.socket, patience_s: float) -> None:
        connection.settimeout(patience_s)
        self._connection = connection
        self._answers = connection.makefile("rb")
        self._sets = 0

    def call(self, command: str, descriptor: int | None = None, /, **arguments: object) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments}).encode()
        socket.send_fds(self._connection, [request], [] if descriptor is None else [descriptor])
        for _ in range(_MOST_EVENTS):
            try:
                answer = dict(json.loads(self._answers.readline(_LONGEST)))
            except (ValueError, TypeError):
                break
            if "error" in answer:
                raise MonitorFailed(f"QEMU refused {command}: {answer['error']}")
            if "return" in answer:
                return answer["return"]
        raise MonitorFailed("QEMU has stopped")

    def insert(self, slot: str, descriptor: int, size: int | None = None) -> None:
        """Only a disk with a `size` can be written, and never past that."""
        self._sets += 1
        self.call("add-fd", descriptor, **{"fdset-id": self._sets})
        access: dict[str, object] = {"read-only": size is None}
        file = {"driver": "file", "node-name": f"of-{slot}", "filename": f"/dev/fdset/{self._sets}", "locking": "off"}
        self.call("blockdev-add", **file, **access, cache={"no-flush": True})
        disk = {"driver": "raw", "node-name": slot, "file": f"of-{slot}", **({"size": size} if size else {})}
        self.call("blockdev-reopen", options=[disk | access])

    def close(self) -> None:
        self._answers.close()
        self._connection.close()
