"""Finding out, by trying, which bubblewrap works here and what it can do."""

import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from keyrun.model.errors import MachineError
from keyrun.sandbox import cgroups
from keyrun.sandbox.causes import explain_failure, read_host
from keyrun.sandbox.launcher import Launcher
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.options import ISOLATION, make_owned

_OLDEST = (0, 7)
"""The first with --size."""
_WITH_OVERLAYS = (0, 11)


def open_sandbox(folders: Sequence[str], scratch: str, pinned_bwrap: Callable[[], str]) -> Namespaces:
    """`folders` hold all that tasks will mount. There is no fallback: without a sandbox, nothing runs."""
    if sys.platform != "linux":
        raise MachineError("sandbox_unavailable", "tasks run only on Linux", "Use a Linux machine, or WSL2.")
    launcher = Launcher(folders)
    try:
        complaint = ""
        for bwrap in _candidates(pinned_bwrap):
            if not (complaint := _try(launcher, bwrap, [])):
                return Namespaces(launcher, bwrap, _usable_cgroups(), _overlay_probe(launcher, bwrap, scratch))
        raise explain_failure(complaint, bwrap, read_host())
    except BaseException:
        launcher.close()
        raise


def bwrap_version(bwrap: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([bwrap, "--version"], capture_output=True, check=False).stdout
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"\d+", said)))


def _candidates(pinned_bwrap: Callable[[], str]) -> Iterator[str]:
    own = shutil.which("bwrap")
    version = bwrap_version(own) if own else ()
    if own and version >= _WITH_OVERLAYS:
        yield own
    try:
        yield pinned_bwrap()
    except MachineError:
        if version < _OLDEST:
            raise
    # It has no overlays, but AppArmor may allow this one alone.
    if own and _OLDEST <= version < _WITH_OVERLAYS:
        yield own


def _try(launcher: Launcher, bwrap: str, mounts: Sequence[str]) -> str:
    """Returns bubblewrap's complaint, if it has one."""
    system = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    argv = [launcher.reachable(bwrap), *ISOLATION, *system, *mounts, "--", "/bin/sh", "-c", ":"]
    try:
        process = launcher.start(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    except OSError as error:
        return str(error)
    said = process.communicate()[1].decode(errors="replace").strip()
    return (said or f"exit status {process.returncode}") if process.returncode else ""


def _overlay_probe(launcher: Launcher, bwrap: str, scratch: str) -> Callable[[], bool]:
    """Tried only when first needed. Overlays need Linux 5.11, and a home that is not itself on one."""
    lock = threading.Lock()

    @cache
    def works() -> bool:
        folder = f"{scratch}/probe-{os.urandom(4).hex()}"
        lower, upper, work = (launcher.reachable(make_owned(f"{folder}-{name}")) for name in "luw")
        return not _try(launcher, bwrap, ["--overlay-src", lower, "--overlay", upper, work, "/tmp"])

    def has_overlays() -> bool:
        with lock:
            return works()

    return has_overlays


def _usable_cgroups() -> cgroups.Cgroups | None:
    for place in cgroups.candidates():
        group = cgroups.Cgroup(place, 1 << 30)
        try:
            with subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE) as process:
                group.admit(process.pid)
        except OSError:
            continue
        finally:
            group.finish()
        cgroups.remove_abandoned(place)
        return place
    return None
