"""A fresh sandbox for one registration: the host's programs read-only, and all else thrown away afterwards."""

import ctypes.util
import glob
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from keyrun.machines.heartbeat import LISTENER
from keyrun.machines.memory_group import MemoryGroup
from keyrun.model import contract
from keyrun.model.environment import Environment, Root
from keyrun.model.ids import Digest
from keyrun.model.observer import Observer
from keyrun.sandbox.inheritance import stop_ignoring_signals
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.probe import open_sandbox
from keyrun.sandbox.protocol import Job, Mount, Outcome, Workspace
from keyrun.store.folders import remove_tree, write_atomically
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.install import Installed, Installer
from keyrun.toolchains.roots import hand_over

_LONGEST_S = 6 * 24 * 3600
"""GitHub ends a job after five days."""
_SETTINGS = (
    "os-release lsb-release debian_version ld.so.conf* ssl/openssl.cnf ssl/cert.pem pki/tls/openssl.cnf "
    "pki/tls/cert.pem crypto-policies ca-certificates protocols services mime.types fonts java* maven python3* perl "
    "php* R mono dotnet ImageMagick* chromium* terminfo"
)
"""What programs need from /etc. The rest of it may hold this machine's secrets."""
_INVENTORIES = ("/sys/devices/system/cpu", "/sys/devices/system/node", "/var/lib/dpkg", "/var/lib/rpm")
_HOME = f"{contract.WORKSPACE}/_home"
"""Not in /tmp, which jobs like to empty."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


class JobSandbox:
    def __init__(self, folder: str, releases: str, cache: str, mounts: Sequence[str], observer: Observer) -> None:
        os.umask(0o022)
        stop_ignoring_signals()
        remove_tree(folder)
        for each in (folder, releases):
            os.makedirs(each, exist_ok=True)
        self._folder = folder
        self._installer = installer = Installer(cache, sandbox_owner(), observer, threading.Event())
        self._mounts = tuple(mounts)
        reached = folder, releases, installer.folder
        self._sandbox = open_sandbox(reached, folder, lambda: installer.helper("bubblewrap", "bwrap"))

    @contextmanager
    def fresh_folder(self) -> Iterator[str]:
        folder = make_owned(f"{self._folder}/job-{os.urandom(4).hex()}")
        try:
            yield folder
        finally:
            remove_tree(folder)

    def run(
        self,
        folder: str,
        release: str,
        configuration: str,
        hooks: tuple[Sequence[Mount], Mapping[str, str]],
        log: Callable[[bytes], None],
        cancel: threading.Event,
    ) -> Outcome:
        """The listener itself is run, because run.sh hides that GitHub has refused it."""
        # Java, Node and .NET size their heaps by the cgroup, which they take for the root one.
        group = MemoryGroup.of(os.getpid())
        own = [Mount(group.top, group.folder, is_read_only=True)] if group else []
        installed = host_root(self._installer, (*self._mounts, *(mount.target for mount in own)))
        workspace = self._workspace(folder, release)
        make_owned(workspace.files + _HOME.removeprefix(contract.WORKSPACE))
        write_atomically(f"{folder}/passwd", contract.ETC_FILES["/etc/passwd"].replace(contract.HOME, _HOME).encode())
        mounts = [*own, Mount("/etc/passwd", f"{folder}/passwd", is_read_only=True), *hooks[0]]
        mounts.append(Mount("/tmp", make_owned(f"{folder}/tmp")))  # on disk, or it would count against the cap
        proxies = {name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES}
        job = Job(
            argv=[f"{contract.WORKSPACE}/{LISTENER}", "run"],
            env={**self._env(), **hooks[1]},
            workdir="",
            workspace=workspace,
            root=installed.root,
            toolchain=None,
            host_mounts=[path for path in installed.host_mounts if not group or path != group.top],
            network=True,
            timeout_s=_LONGEST_S,
            memory=None,
            mounts=mounts,
            secrets=proxies | {"ACTIONS_RUNNER_INPUT_JITCONFIG": configuration},
        )
        return self._sandbox.run(job, log, cancel)

    def close(self) -> None:
        self._sandbox.close()

    def _workspace(self, folder: str, release: str) -> Workspace:
        if self._sandbox.max_layers(len(release)):
            make_owned(f"{folder}/files")
            return Workspace(folder, [release])
        hand_over(shutil.copytree(release, f"{folder}/files", symlinks=True), sandbox_owner())
        return Workspace(folder)

    def _env(self) -> dict[str, str]:
        search = [*(f"{path}/bin" for path in self._mounts), contract.SYSTEM_PATH]
        return contract.ENV | {"HOME": _HOME, "PATH": ":".join(search), "DOTNET_LTTNG": "0"} | without_icu()


def host_root(installer: Installer, more: Sequence[str]) -> Installed:
    """This machine's programs, with the settings that they need."""
    settings = sorted(path for name in _SETTINGS.split() for path in glob.glob(f"/etc/{name}"))
    root = Root("host", Digest(""), host_paths=(*filter(os.path.exists, (*settings, *_INVENTORIES)), *more))
    return installer.install(Environment(host_platform(), root, (), ()))


@cache
def without_icu() -> dict[str, str]:
    """What .NET must be told if this machine lacks that library."""
    return {} if ctypes.util.find_library("icuuc") else {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
