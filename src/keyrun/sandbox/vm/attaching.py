"""A guest's command on our own input and output."""

import json
import os
import select
import socket
import termios
import threading
import tty
from contextlib import suppress

from keyrun.sandbox.supervisor import TICK_S
from keyrun.sandbox.vm.conversation import Conversation
from keyrun.sandbox.vm.guest import wire
from keyrun.sandbox.vm.guest.tunnels import Waits
from keyrun.sandbox.vm.machine import Guest


def follow_terminal(guest: Guest, conversation: Conversation, size: tuple[int, int]) -> None:
    def pass_on() -> None:
        try:
            typed = os.read(0, 4096)
        except OSError:
            typed = b""
        guest.send(wire.INPUT if typed else wire.STOP, 0, typed)
        if not typed:  # the terminal has been closed
            waits.clear()

    waits: Waits = {0: (select.POLLIN, pass_on)}
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        while not conversation.wait(TICK_S, waits):
            if waits and size != (size := termios.tcgetwinsize(0)):
                guest.send(wire.RESIZE, 0, json.dumps(size).encode())
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def follow_pipes(conversation: Conversation) -> None:
    ours, theirs = socket.socketpair()

    def copy_input() -> None:
        """On a thread, since our input is shared and so cannot be made non-blocking."""
        with theirs, suppress(OSError):
            while data := os.read(0, wire.PIECE):
                theirs.sendall(data)

    conversation.tunnels.add(0, ours)
    threading.Thread(target=copy_input, name="input", daemon=True).start()
    while not conversation.wait(TICK_S):
        pass
