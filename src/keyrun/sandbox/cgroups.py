"""Control groups, versions 1 and 2, one for each running task."""

import itertools
import os
import re
from contextlib import suppress
from typing import NamedTuple

from keyrun.model.contract import MAX_PROCESSES
from keyrun.sandbox.limits import Usage

_PREFIX = "keyrun-"
_serial = itertools.count()


class Cgroups(NamedTuple):
    """The groups under which we may make our own. In version 2 they are the same."""

    version: int
    memory: str
    pids: str


def groups_in(membership: str) -> dict[str, str]:
    """A process's group under each controller. Version 2's is under none."""
    groups: dict[str, str] = {}
    with suppress(OSError), open(membership) as lines:
        for line in lines:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path.rstrip("/"))
    return groups


def candidates(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> list[Cgroups]:
    """Places that look usable. Only moving a process in shows that one is."""
    own = groups_in(membership)
    found = []
    if "memory" in own and "pids" in own:
        found.append(Cgroups(1, f"{mount}/memory{own['memory']}", f"{mount}/pids{own['pids']}"))
    elif "" in own:
        # A group with processes in it cannot hand controllers down, so ours go beside it.
        for folder in dict.fromkeys((mount + own[""], mount + own[""].rpartition("/")[0])):
            if {"memory", "pids"} <= set(read_file(f"{folder}/cgroup.subtree_control").split()):
                found.append(Cgroups(2, folder, folder))
    return [place for place in found if os.access(place.memory, os.W_OK) and os.access(place.pids, os.W_OK)]


def remove_abandoned(place: Cgroups) -> None:
    """Removes the empty groups that a killed keyrun left."""
    for folder in {place.memory, place.pids}:
        for name in os.listdir(folder):
            if (made := re.match(rf"{_PREFIX}(\d+)-", name)) and not os.path.exists(f"/proc/{made[1]}"):
                with suppress(OSError):
                    os.rmdir(f"{folder}/{name}")


class Cgroup:
    def __init__(self, place: Cgroups, memory: int) -> None:
        self.enforced = dict.fromkeys(("memory", "processes"), f"cgroup v{place.version}")
        name = f"{_PREFIX}{os.getpid()}-{next(_serial)}-{os.urandom(2).hex()}"
        self._version = place.version
        self._limit = memory
        self._memory, self._pids = f"{place.memory}/{name}", f"{place.pids}/{name}"

    def admit(self, pid: int) -> None:
        for folder in {self._memory, self._pids}:
            os.mkdir(folder)
        _write(f"{self._pids}/pids.max", MAX_PROCESSES)
        if self._version == 1:
            _write(f"{self._memory}/memory.limit_in_bytes", self._limit)
            optional = {"memory.memsw.limit_in_bytes": self._limit}
        else:
            _write(f"{self._memory}/memory.max", self._limit)
            optional = {"memory.swap.max": 0, "memory.oom.group": 1}
        for name, value in optional.items():
            with suppress(FileNotFoundError):
                _write(f"{self._memory}/{name}", value)
        for folder in {self._memory, self._pids}:
            _write(f"{folder}/cgroup.procs", pid)

    def is_exceeded(self) -> bool:
        # Version 1 kills one process and lets the others limp on.
        return self._events().get("oom_kill", 0) > 0

    def finish(self) -> Usage:
        events = self._events()
        peak = int(read_file(f"{self._memory}/memory.{'max_usage_in_bytes' if self._version == 1 else 'peak'}") or 0)
        killed = events.get("oom_kill", 0) > 0
        at_limit = peak >= 0.95 * self._limit if self._version == 1 else events.get("oom", 0) > 0
        refused_forks = counters(f"{self._pids}/pids.events").get("max", 0)
        for folder in {self._memory, self._pids}:
            with suppress(OSError):
                os.rmdir(folder)
        return Usage(peak, killed and at_limit, refused_forks > 0, killed and not at_limit)

    def _events(self) -> dict[str, int]:
        return counters(f"{self._memory}/memory.{'oom_control' if self._version == 1 else 'events'}")


def counters(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, read_file(path).splitlines())}


def read_file(path: str) -> str:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as stream:
        return stream.read(4096).decode()
    return ""


def _write(path: str, value: int) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, b"%d" % value)
    finally:
        os.close(fd)
