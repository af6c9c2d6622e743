"""Running the host's own programs, such as QEMU, with nothing of the host but its programs."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.options import ISOLATION
from keyrun.toolchains import host

_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-system-aarch64": "qemu-system-arm",
    "mkfs.erofs": "erofs-utils",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "depmod": "kmod",
    "modprobe": "kmod",
}


def program(name: str) -> str:
    if found := shutil.which(name, path=contract.SYSTEM_PATH):
        return found
    hint = f"Install it. On Debian and Ubuntu: `sudo apt-get install {_PACKAGES[name]}`."
    raise MachineError("vm_unavailable", f"microVMs need {name}, which this machine lacks", hint)


def confinement(sandbox: Namespaces) -> list[str]:
    """The start of a command line. The user's files there are those of ID 1000, as a guest wants them."""
    argv = [sandbox.launcher.reachable(sandbox.bwrap), *ISOLATION, "--new-session", "--dev", "/dev"]
    for path in host.system_mounts():
        argv += ["--ro-bind", path, path]
    for path, target in host.system_links().items():
        argv += ["--symlink", target, path]
    return argv


def run_confined(sandbox: Namespaces, options: Sequence[str], command: Sequence[str], *fds: int) -> None:
    argv = [*confinement(sandbox), "--proc", "/proc", *options, "--", *command]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = sandbox.launcher.start(argv, None, (), pass_fds=fds, **streams)
    said = process.communicate()[1].decode(errors="replace").strip()
    if process.returncode:
        message = f"{os.path.basename(command[0])} failed: {said[-500:]}"
        raise MachineError("sandbox_failed", message, "Check that the disk has room, and run `keyrun doctor`.")
