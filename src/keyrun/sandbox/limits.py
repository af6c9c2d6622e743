"""Limits on a sandbox's memory and processes: by cgroup where the host allows, else by watching."""

import os
import resource
from contextlib import suppress
from typing import NamedTuple, Protocol

from keyrun.model.contract import MAX_PROCESSES

_PAGE = resource.getpagesize()


class Usage(NamedTuple):
    peak_memory: int
    out_of_memory: bool
    hit_process_limit: bool
    killed_by_host: bool = False
    """The machine ran out of memory while the task was within its limit."""


class Limiter(Protocol):
    enforced: dict[str, str]

    def admit(self, pid: int) -> None:
        """Takes the sandbox's first process, before that starts the command."""

    def is_exceeded(self) -> bool:
        """Called several times a second. True ends the task."""

    def finish(self) -> Usage:
        """Called once, when every process is gone."""


class Inherited:
    def __init__(self) -> None:
        self.enforced: dict[str, str] = {}

    def admit(self, pid: int) -> None: ...

    def is_exceeded(self) -> bool:
        return False

    def finish(self) -> Usage:
        return Usage(0, False, False)


def _limit_processes(pid: int) -> bool:
    try:
        resource.prlimit(pid, resource.RLIMIT_NPROC, (MAX_PROCESSES, MAX_PROCESSES))
    except (PermissionError, ProcessLookupError):
        return False
    return True


class Watcher:
    """Adds up the sandbox's memory from /proc. A spike between two looks can escape it.

    Address-space rlimits are no alternative: node and go reserve far more than they use.
    """

    def __init__(self, memory: int) -> None:
        self.enforced = {"memory": "polling", "processes": "polling"}
        self._limit = memory
        self._root = ""
        self._peak = 0
        self._too_many = False

    def admit(self, pid: int) -> None:
        self._root = f"/proc/{pid}/root"
        # Before Linux 5.14 this limit counts all of the user's processes, not the sandbox's.
        counts_per_namespace = tuple(map(int, os.uname().release.split("-")[0].split(".")[:2])) >= (5, 14)
        if counts_per_namespace and _limit_processes(pid):
            self.enforced["processes"] = "rlimit"

    def is_exceeded(self) -> bool:
        try:
            if os.stat(f"{self._root}/proc").st_dev == os.stat("/proc").st_dev:
                return False  # it is still being set up, and sees the host's processes
            processes = [f"{self._root}/proc/{name}" for name in os.listdir(f"{self._root}/proc") if name.isdigit()]
            in_files = sum(map(_bytes_used, (f"{self._root}/tmp", f"{self._root}/dev")))
        except OSError:
            return False
        used = in_files + sum(map(_resident, processes))
        if used > self._limit:
            # Forked processes share pages. Counting each page once is slower, so it only confirms.
            used = in_files + sum(map(_proportional, processes))
        self._peak = max(self._peak, used)
        self._too_many |= len(processes) >= MAX_PROCESSES
        return used > self._limit or len(processes) > MAX_PROCESSES

    def finish(self) -> Usage:
        return Usage(self._peak, self._peak > self._limit, self._too_many)


def _bytes_used(mount: str) -> int:
    usage = os.statvfs(mount)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def _resident(process: str) -> int:
    with suppress(OSError, ValueError), open(f"{process}/statm", "rb") as stream:
        _, resident, shared, *_ = map(int, stream.read().split())
        return (resident - shared) * _PAGE
    return 0


def _proportional(process: str) -> int:
    with suppress(OSError), open(f"{process}/smaps_rollup", "rb") as stream:
        return sum(int(line.split()[1]) * 1024 for line in stream if line.startswith(b"Pss_Anon:"))
    return _resident(process)
