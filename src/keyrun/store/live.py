"""What a run on this machine shows to other processes while it goes on, as files in its session's scratch folder."""

import glob
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from keyrun.model.ids import digest_of
from keyrun.model.results import LIVE_LOG_SIZE, Reason


class Running(NamedTuple):
    task: str
    since: float
    reasons: tuple[Reason, ...]


class LiveLog:
    """A line that describes the task, and then its log. It is only for display, so no error of it reaches the task."""

    def __init__(self, scratch: str, task: str, reasons: Sequence[Reason]) -> None:
        self._path = _log_path(scratch, task)
        self._room = LIVE_LOG_SIZE
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            os.write(self._fd, json.dumps([task, time.time(), reasons]).encode() + b"\n")

    def write(self, data: bytes) -> None:
        if self._fd is not None and (piece := data[: self._room]):
            self._room -= len(piece)
            with suppress(OSError):
                os.write(self._fd, piece)

    def close(self) -> None:
        if (fd := self._fd) is not None:
            self._fd = None
            with suppress(OSError):
                os.close(fd)
                os.unlink(self._path)


def running(scratch: str) -> list[Running]:
    found = []
    for name in glob.glob("live-*", root_dir=scratch):
        with suppress(OSError, ValueError), open(os.path.join(scratch, name), "rb") as stream:
            task, since, reasons = json.loads(stream.readline())
            found.append(Running(task, since, tuple(Reason(*reason) for reason in reasons)))
    return sorted(found)


def log_so_far(scratch: str, task: str) -> bytes | None:
    with suppress(OSError), open(_log_path(scratch, task), "rb") as stream:
        stream.readline()
        return stream.read()
    return None


def ask_to_stop(scratch: str) -> None:
    with suppress(FileNotFoundError), open(f"{scratch}/stop", "wb"):
        pass


def is_asked_to_stop(scratch: str) -> bool:
    return os.path.exists(f"{scratch}/stop")


def _log_path(scratch: str, task: str) -> str:
    return f"{scratch}/live-{digest_of(task.encode(errors='backslashreplace'))[:32]}"
