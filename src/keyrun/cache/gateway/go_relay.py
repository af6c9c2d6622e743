"""The program that GOCACHEPROG names. Each go command starts one, so it only passes bytes on."""

import _socket
import _thread
import os
import sys


def _to_gateway(gateway: _socket.socket) -> None:
    while data := os.read(0, 1 << 16):
        gateway.sendall(data)
    gateway.shutdown(_socket.SHUT_WR)


if __name__ == "__main__":
    _gateway = _socket.socket(_socket.AF_UNIX)
    _gateway.connect(sys.argv[1])
    _thread.start_new_thread(_to_gateway, (_gateway,))
    while _data := _gateway.recv(1 << 16):
        sys.stdout.buffer.write(_data)
        sys.stdout.buffer.flush()
