"""The sandbox on Linux namespaces, through bubblewrap."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from keyrun.model import contract
from keyrun.model.files import path_bytes
from keyrun.sandbox import options
from keyrun.sandbox.cgroups import Cgroup, Cgroups
from keyrun.sandbox.gpus import Driver, gpu_access, host_driver
from keyrun.sandbox.launcher import Launcher, sandbox_owner
from keyrun.sandbox.limits import Inherited, Limiter, Watcher
from keyrun.sandbox.options import ISOLATION, make_owned
from keyrun.sandbox.process import SandboxProcess, in_memory
from keyrun.sandbox.protocol import NOT_FOUND, Job, Outcome
from keyrun.sandbox.supervisor import TICK_S, Supervisor
from keyrun.sandbox.terminal import Terminal
from keyrun.store.folders import write_atomically

_MOUNT_OPTIONS = 3600
"""The kernel reads one page of them; this leaves room for all but the layers."""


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
        self.launcher = launcher
        self._driver = driver

    def max_layers(self, path_length: int) -> int:
        return _MOUNT_OPTIONS // (path_length + len("/oldroot:")) if self.has_overlays() else 0

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        limiter = self._limiter(job)
        output, task_end = os.pipe()
        supervisor = Supervisor(job, log)

        def pump() -> bool:
            supervisor.hear(data := os.read(output, 1 << 16))
            return bool(data)

        with ExitStack() as cleanup:
            cleanup.callback(os.close, output)
            try:
                if (owner := sandbox_owner()) is not None:
                    os.fchown(task_end, owner, owner)  # or `echo >/dev/stderr` is refused
                process = self._start(job, "--new-session", stdin=subprocess.DEVNULL, stdout=task_end, stderr=task_end)
            finally:
                os.close(task_end)
            try:
                process.release(limiter, job.listener)
                supervisor.follow(partial(process.wait, {output: pump}), limiter.is_exceeded, cancel)
            finally:
                process.end()
                usage = limiter.finish()
            _drain(pump, output)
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
        self.launcher.close()

    def _limiter(self, job: Job) -> Limiter:
        if job.memory is None:
            return Inherited()
        return Cgroup(self.cgroups, job.memory) if self.cgroups else Watcher(job.memory)

    def _start(self, job: Job, *flags: str, **streams: Any) -> SandboxProcess:
        with ExitStack() as cleanup:
            secrets = [_secrets_file(job.secrets, cleanup)] if job.secrets else []
            return SandboxProcess(self.launcher, self._argv(job, flags, secrets), secrets, **streams)

    def _argv(self, job: Job, flags: Sequence[str], option_files: Sequence[int]) -> list[str]:
        reachable, workspace = self.launcher.reachable, job.workspace

        def place(name: str, data: bytes) -> str:
            write_atomically(path := f"{workspace.folder}/{name}", data)
            return reachable(path)

        argv = [reachable(self.bwrap), *ISOLATION, *flags]
        argv += options.system_options(reachable(job.root), job.toolchain and reachable(job.toolchain), job.memory)
        if job.network:
            argv += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
            argv += options.trust_options(job, place)
        for path in job.host_mounts:
            real = os.path.realpath(path)
            argv += ["--ro-bind", self.launcher.expose(real) if os.path.isdir(real) else real, path]
        for mount in job.mounts:
            if mount.layer:
                work = make_owned(f"{mount.source}.work")
                argv += ["--overlay-src", reachable(mount.layer)]
                argv += ["--overlay", reachable(mount.source), reachable(work), mount.target]
            else:
                argv += options.bind_options(mount, reachable(mount.source))
        if workspace.layers:
            work = make_owned(f"{workspace.folder}/work")
            for layer in workspace.layers:
                argv += ["--overlay-src", reachable(layer)]
            argv += ["--overlay", reachable(workspace.files), reachable(work), contract.WORKSPACE]
        else:
            argv += ["--bind", reachable(workspace.files), contract.WORKSPACE]
        env = job.env
        if job.gpus:
            devices, env = gpu_access(self._driver(), job.gpus, env, reachable)
            argv += devices
        own = options.variable_options(env) + [word for fd in option_files for word in ("--args", str(fd))]
        own += options.command_options(job.workdir, job.argv)
        return argv + [os.fsdecode(path_bytes(word)) for word in own]  # UTF-8, whatever our locale


def _secrets_file(secrets: Mapping[str, str], cleanup: ExitStack) -> int:
    """Bubblewrap's options, in memory. In its environment, a secret could steer programs outside the sandbox."""
    return in_memory(b"".join(path_bytes(word) + b"\0" for word in options.secret_options(secrets)), cleanup)


def _drain(pump: Callable[[], bool], output: int) -> None:
    os.set_blocking(output, False)  # an open task may have passed its end to a host process
    with suppress(BlockingIOError):
        while pump():
            pass
