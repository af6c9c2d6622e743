"""How much this machine, or the container that we are in, can hold."""

import math
import os
import sys
from contextlib import suppress

from keyrun.plan.scheduler import Capacity


def machine_capacity() -> Capacity:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError), open(path, "rb") as stream:
            memory = min(memory, int(stream.read()))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max", "rb") as stream:
        quota, period = map(int, stream.read().split())
        cpus = min(cpus, math.ceil(quota / period))
    return Capacity(cpus, memory)
