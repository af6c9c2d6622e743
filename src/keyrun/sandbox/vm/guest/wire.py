"""What a host and its guest say to each other, over one serial port."""

import struct
from collections.abc import Iterator

# From the guest.
READY, STARTED, PULSE, OUTPUT, ENDED, FAILED, ENTRY, DATA, SENT = range(9)
# From the host.
ORDER, HELLO, INPUT, RESIZE, STOP, SEND = range(20, 26)
# About one tunnel.
OPEN, BYTES, TAKEN, CLOSE = range(40, 44)

PIECE = 1 << 16
"""The most that a guest may put in a frame."""
PULSE_S = 1.0
WINDOW = 4 * PIECE
"""How much of one stream may be under way."""

ENTRY_HEAD = struct.Struct("!cQ")
"""Its kind and size. Its path follows, and then frames of DATA."""
FOLDER, FILE, PROGRAM, LINK, SPECIAL, WAS_READ = b"d", b"f", b"x", b"l", b"s", b"r"

_HEAD = struct.Struct("!BII")


class Violation(Exception):
    """The other side has said what no agent would."""


def frame(kind: int, number: int = 0, data: bytes = b"") -> bytes:
    return _HEAD.pack(kind, number, len(data)) + data


class Frames:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        self._pending += data
        while len(self._pending) >= _HEAD.size:
            kind, number, length = _HEAD.unpack_from(self._pending)
            if length > self._longest:
                raise Violation("a message is too long")
            if len(self._pending) < (end := _HEAD.size + length):
                return
            body = bytes(self._pending[_HEAD.size : end])
            del self._pending[:end]
            yield kind, number, body
