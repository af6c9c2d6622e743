"""This machine's own tools, for tasks that ask for host()."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress

from keyrun.model.errors import MachineError
from keyrun.model.ids import Digest
from keyrun.store.folders import walk

# /etc/alternatives is where awk and cc lead on Debian.
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs"),
)


def host_platform() -> str:
    return "linux/arm64" if os.uname().machine in ("aarch64", "arm64") else "linux/amd64"


def system_mounts() -> list[str]:
    return [path for path in _SYSTEM if os.path.exists(path) and not os.path.islink(path)]


def system_links() -> dict[str, str]:
    return {path: os.readlink(path) for path in _SYSTEM if os.path.islink(path)}


def fingerprint(extra_paths: Sequence[str]) -> Digest:
    """Covers all that host() mounts. Inodes and change times catch any edit, and hold on this host only."""
    hasher = hashlib.sha256(ascii((os.uname().nodename, system_links(), tuple(extra_paths))).encode())
    for path in extra_paths:
        if not os.path.isdir(path):
            hint = "Install it, or take it out of host(paths = …)."
            raise MachineError("host_path_missing", f"host() names {path}, which is not a folder here", hint)
    with suppress(OSError), open("/etc/machine-id", "rb") as stream:
        hasher.update(stream.read())
    for top in (*system_mounts(), *extra_paths):
        top = os.path.realpath(top)
        hasher.update(_identity(top, os.stat(top)))
        for path, info in walk(top):
            hasher.update(_identity(path, info))
    return Digest(hasher.hexdigest())


def _identity(path: str, info: os.stat_result) -> bytes:
    return b"%b\0%d %d %d %d\0" % (os.fsencode(path), info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
