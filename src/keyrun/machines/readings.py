"""What this machine is, and how much of it is in use."""

import hashlib
import os
import socket
import sys
import warnings
from contextlib import suppress

import psutil

from keyrun.insights.health import MachineUse, Platform
from keyrun.insights.runner_names import host_name


def this_host(given: str | None = None) -> str:
    return host_name(given or socket.gethostname())


def this_platform() -> Platform:
    return "macos" if sys.platform == "darwin" else "wsl2" if "microsoft" in os.uname().release.lower() else "linux"


def boot_hash() -> str:
    return _hashed(_text("/proc/sys/kernel/random/boot_id") or f"{socket.gethostname()} {psutil.boot_time():.0f}")


def installation_hash() -> str:
    return _hashed(_text("/etc/machine-id"))


def machine_use(folder: str) -> MachineUse:
    """The disk is the one that holds `folder`."""
    memory, disk = psutil.virtual_memory(), psutil.disk_usage(folder)
    return MachineUse(os.cpu_count() or 0, load(), memory.total, memory.available, *swap(), disk.total, disk.free)


def load() -> float:
    return round(os.getloadavg()[0], 2)


def swap() -> tuple[int, int, int]:
    """Its size, its use, and all that went in and out."""
    with warnings.catch_warnings(action="ignore"):  # some kernels lack the last, which is then 0
        found = psutil.swap_memory()
    # What macOS calls paging in is mostly the reading of files.
    return found.total, max(0, found.used), found.sout + (0 if sys.platform == "darwin" else found.sin)


def _text(path: str) -> str:
    with suppress(OSError), open(path) as stream:
        return stream.read().strip()
    return ""


def _hashed(identity: str) -> str:
    return hashlib.sha256(f"keyrun {identity}".encode()).hexdigest()[:16]
