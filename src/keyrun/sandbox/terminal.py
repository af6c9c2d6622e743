"""A terminal of its own for an interactive sandbox, so that it cannot type into the user's."""

import fcntl
import os
import termios
import tty
from collections.abc import Callable
from contextlib import suppress

from keyrun.store.folders import Owner, write_all


class Terminal:
    def __init__(self, owner: Owner, stdout: int) -> None:
        self._stdout = stdout
        self._ours, self.theirs = os.openpty()
        if owner is not None:
            os.fchown(self.theirs, owner, owner)
        self._saved = termios.tcgetattr(0)
        self.resize()
        tty.setraw(0, termios.TCSADRAIN)

    @staticmethod
    def take() -> None:
        """Runs in the child."""
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def resize(self) -> None:
        termios.tcsetwinsize(self._ours, termios.tcgetwinsize(0))

    def pumps(self) -> dict[int, Callable[[], bool]]:
        return {0: lambda: _copy(0, self._ours), self._ours: lambda: _copy(self._ours, self._stdout)}

    def close(self) -> None:
        os.close(self.theirs)
        while _copy(self._ours, self._stdout):
            pass
        os.close(self._ours)
        termios.tcsetattr(0, termios.TCSADRAIN, self._saved)


def _copy(source: int, target: int) -> bool:
    with suppress(OSError):  # a terminal whose other side has closed gives EIO
        data = os.read(source, 4096)
        write_all(target, data)
        return bool(data)
    return False
