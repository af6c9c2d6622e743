"""Reading the memory cgroup that a runner is in, in version 1 or 2."""

import os
from typing import NamedTuple, Self

from keyrun.sandbox.cgroups import counters, groups_in, read_file

_UNLIMITED = 2**53
"""Version 1 spells no limit as a number far above this."""


class MemoryGroup(NamedTuple):
    version: int
    top: str
    folder: str

    @classmethod
    def of(cls, pid: int, proc: str = "/proc", mount: str = "/sys/fs/cgroup") -> Self | None:
        """None where the figures would be the whole machine's, or cannot be read."""
        groups = groups_in(f"{proc}/{pid}/cgroup")
        version, top = (1, f"{mount}/memory") if "memory" in groups else (2, mount)
        path = groups.get("memory", groups.get("", ""))
        # A container is shown only its own group, though the path may still be the host's.
        group = cls(version, top, top + path if os.path.isdir(top + path) and "/.." not in path else top)
        if not os.access(f"{group.folder}/memory.stat", os.R_OK):
            return None
        return group if group.folder != top or group.cap() else None

    def used(self) -> int:
        """Without cached files, which fill any cap and are given back when needed."""
        stat = counters(f"{self.folder}/memory.stat")
        return sum(stat.get(name, 0) for name in (("total_rss", "total_shmem"), ("anon", "shmem"))[self.version - 1])

    def cap(self) -> int | None:
        """The lowest, its own or from above."""
        name, folders = ("memory.limit_in_bytes", "memory.max")[self.version - 1], [self.folder]
        while folders[-1] != self.top:
            folders.append(os.path.dirname(folders[-1]))
        limits = (read_file(f"{folder}/{name}").strip() for folder in folders)
        return min((int(limit) for limit in limits if limit.isdigit() and int(limit) < _UNLIMITED), default=None)

    def kills(self) -> int | None:
        """For its own cap, or because the machine ran out."""
        name = ("memory.oom_control", "memory.events")[self.version - 1]
        return counters(f"{self.folder}/{name}").get("oom_kill")
