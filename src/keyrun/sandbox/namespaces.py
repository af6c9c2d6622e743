"""The sandbox on Linux namespaces, through bubblewrap."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.model.files import path_bytes
from keyrun.sandbox.cgroups import Cgroup, Cgroups
from keyrun.sandbox.gpus import Driver, gpu_access, host_driver
from keyrun.sandbox.launcher import Launcher, sandbox_owner
from keyrun.sandbox.limits import Inherited, Limiter, Watcher
from keyrun.sandbox.process import SandboxProcess
from keyrun.sandbox.protocol import NOT_FOUND, Job, Outcome
from keyrun.sandbox.supervisor import TICK_S, Supervisor
from keyrun.sandbox.terminal import Terminal

_MOUNT_OPTIONS = 3600
"""The kernel reads one page of them; this leaves room for all but the layers."""
_HOST_BUNDLES = (contract.CERTIFICATES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")

ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", str(contract.UID), "--gid", str(contract.UID)),
    *("--hostname", contract.HOSTNAME, "--cap-drop", "ALL", "--die-with-parent"),
)


class Namespaces:
    def __init__(
        self,
        launcher: Launcher,
        bwrap: str,
        cgroups: Cgroups | None,
        has_overlays: Callable[[], bool],
        driver: Callable[[], Driver | None] = host_driver,
    ) -> None:
        self.bwrap = bwrap
        self.cgroups = cgroups
        self.has_overlays = has_overlays
        self._launcher = launcher
        self._driver = driver

    def max_layers(self, path_length: int) -> int:
        return _MOUNT_OPTIONS // (path_length + len("/oldroot:")) if self.has_overlays() else 0

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        limiter = self._limiter(job)
        output, task_end = os.pipe()
        with ExitStack() as cleanup:
            cleanup.callback(os.close, output)
            try:
                if (owner := sandbox_owner()) is not None:
                    os.fchown(task_end, owner, owner)  # or `echo >/dev/stderr` is refused
                process = self._start(job, "--new-session", stdin=subprocess.DEVNULL, stdout=task_end, stderr=task_end)
            finally:
                os.close(task_end)
            try:
                supervisor = Supervisor(job, output, log)
                process.release(limiter, job.listener)
                supervisor.follow(process, limiter, cancel)
            finally:
                process.end()
                usage = limiter.finish()
            ending, exit_code = supervisor.conclude(process.exit_code, usage, cancel)
        enforced = {"time": "timer", **limiter.enforced}
        return Outcome(ending, exit_code, process.cpu_s, usage.peak_memory, enforced, usage.hit_process_limit)

    def attach(self, job: Job, stdout: int) -> int:
        limiter = self._limiter(job)
        with ExitStack() as cleanup:
            cleanup.callback(limiter.finish)
            terminal = Terminal(sandbox_owner(), stdout) if os.isatty(0) and os.isatty(stdout) else None
            if terminal:
                cleanup.callback(terminal.close)
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
                process = self._start(job, take_terminal=terminal.take, **streams)
            else:
                process = self._start(job, "--new-session", stdout=stdout)
            cleanup.callback(process.end)
            process.release(limiter, job.listener)
            pumps = terminal.pumps() if terminal else {}
            while not process.wait(pumps, TICK_S) and not limiter.is_exceeded():
                if terminal:
                    terminal.resize()
        return NOT_FOUND if process.exit_code is None else process.exit_code

    def close(self) -> None:
        self._launcher.close()

    def _limiter(self, job: Job) -> Limiter:
        if job.memory is None:
            return Inherited()
        return Cgroup(self.cgroups, job.memory) if self.cgroups else Watcher(job.memory)

    def _start(self, job: Job, *flags: str, **streams: Any) -> SandboxProcess:
        with ExitStack() as cleanup:
            secrets = [_secrets_file(job.secrets, cleanup)] if job.secrets else []
            return SandboxProcess(self._launcher, self._argv(job, flags, secrets), secrets, **streams)

    def _argv(self, job: Job, flags: Sequence[str], option_files: Sequence[int]) -> list[str]:
        reachable = self._launcher.reachable
        argv = [reachable(self.bwrap), *ISOLATION, *flags, "--ro-bind", reachable(job.root), "/"]
        if job.toolchain:
            argv += ["--ro-bind", reachable(job.toolchain), contract.TOOLCHAIN]
        if job.network:
            argv += ["--share-net", *_host_network_files(job, reachable)]
        size = [] if job.memory is None else ["--size", str(job.memory)]
        argv += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", *size, "--tmpfs", "/tmp"]
        argv += ["--dir", contract.HOME]
        for path in job.host_mounts:
            real = os.path.realpath(path)
            argv += ["--ro-bind", self._launcher.expose(real) if os.path.isdir(real) else real, path]
        for mount in job.mounts:
            if mount.layer:
                work = make_owned(f"{mount.source}.work")
                argv += ["--overlay-src", reachable(mount.layer)]
                argv += ["--overlay", reachable(mount.source), reachable(work), mount.target]
            else:
                argv += ["--ro-bind" if mount.is_read_only else "--bind", reachable(mount.source), mount.target]
        workspace = job.workspace
        if workspace.layers:
            work = make_owned(f"{workspace.folder}/work")
            for layer in workspace.layers:
                argv += ["--overlay-src", reachable(layer)]
            argv += ["--overlay", reachable(workspace.files), reachable(work), contract.WORKSPACE]
        else:
            argv += ["--bind", reachable(workspace.files), contract.WORKSPACE]
        env = job.env
        if job.gpus:
            options, env = gpu_access(self._driver(), job.gpus, env, reachable)
            argv += options
        own = [word for name, value in env.items() for word in ("--setenv", name, value)]
        own += [word for fd in option_files for word in ("--args", str(fd))]
        own += ["--chdir", f"{contract.WORKSPACE}/{job.workdir}".rstrip("/"), "--", *job.argv]
        return argv + [os.fsdecode(path_bytes(word)) for word in own]  # UTF-8, whatever our locale


def make_owned(folder: str) -> str:
    os.mkdir(folder)
    if (owner := sandbox_owner()) is not None:
        os.chown(folder, owner, owner)
    return folder


def has_bundle(job: Job) -> bool:
    """Whether the root has a file of certificates that another can be mounted over."""
    path = job.root + contract.CERTIFICATES
    return os.path.isfile(path) and not os.path.islink(path)


def _secrets_file(secrets: Mapping[str, str], cleanup: ExitStack) -> int:
    """Bubblewrap's options, in memory. In its environment, a secret could steer programs outside the sandbox."""
    words = []
    for name, value in secrets.items():
        if "\0" in name + value:  # what follows would be read as more options
            message = f"the secret {name!r} holds a NUL character, which no variable can"
            raise MachineError("sandbox_failed", message, "Store it in base64, and decode it in the task.")
        words += ["--setenv", name, value]
    stream = cleanup.enter_context(open(os.memfd_create("secrets"), "wb"))  # noqa: SIM115
    stream.write(b"".join(path_bytes(word) + b"\0" for word in words))
    stream.seek(0)
    return stream.fileno()


def _host_network_files(job: Job, reachable: Callable[[str], str]) -> list[str]:
    """An open task finds names and trusts certificates as the host does."""
    binds = ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    hosts = f"{job.workspace.folder}/hosts"
    with open(hosts, "wb") as merged:
        merged.write(contract.ETC_FILES["/etc/hosts"].encode())
        with suppress(FileNotFoundError), open("/etc/hosts", "rb") as own:
            merged.write(own.read())
    bundle = next(filter(os.path.isfile, _HOST_BUNDLES), None)
    if bundle and has_bundle(job):
        binds += ["--ro-bind", bundle, contract.CERTIFICATES]
    return [*binds, "--ro-bind", reachable(hosts), "/etc/hosts"]
