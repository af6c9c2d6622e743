"""The sandbox on Linux namespaces, through bubblewrap."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.sandbox.cgroups import Cgroup, Cgroups
from keyrun.sandbox.launcher import Launcher, sandbox_owner
from keyrun.sandbox.limits import Limiter, Watcher
from keyrun.sandbox.process import SandboxProcess
from keyrun.sandbox.protocol import Ending, Job, Outcome
from keyrun.sandbox.terminal import Terminal
from keyrun.store.disk import is_full

TICK_S = 0.1
NOT_FOUND = 127
_FIRST_WORDS = 2000
"""Enough of the output to hold bubblewrap's own complaint, which it writes in pieces."""
_MOUNT_OPTIONS = 3600
"""The kernel reads one page of them; this leaves room for all but the layers."""
_HOST_BUNDLES = (contract.CERTIFICATES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")

ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", str(contract.UID), "--gid", str(contract.UID)),
    *("--hostname", contract.HOSTNAME, "--cap-drop", "ALL", "--die-with-parent"),
)


class Namespaces:
    def __init__(
        self, launcher: Launcher, bwrap: str, cgroups: Cgroups | None, has_overlays: Callable[[], bool]
    ) -> None:
        self.bwrap = bwrap
        self.cgroups = cgroups
        self.has_overlays = has_overlays
        self._launcher = launcher

    def max_layers(self, path_length: int) -> int:
        return _MOUNT_OPTIONS // (path_length + len("/oldroot:")) if self.has_overlays() else 0

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        limiter = self._limiter(job)
        output, task_end = os.pipe()
        first_words = b""

        def pump() -> bool:
            nonlocal first_words
            data = os.read(output, 1 << 16)
            first_words += data[: _FIRST_WORDS - len(first_words)]
            log(data)
            return bool(data)

        with ExitStack() as cleanup:
            cleanup.callback(os.close, output)
            try:
                if (owner := sandbox_owner()) is not None:
                    os.fchown(task_end, owner, owner)  # or `echo >/dev/stderr` is refused
                argv = self._argv(job, "--new-session")
                process = SandboxProcess(
                    self._launcher, argv, stdin=subprocess.DEVNULL, stdout=task_end, stderr=task_end
                )
            finally:
                os.close(task_end)
            try:
                process.release(limiter)
                ending = _supervise(process, job, limiter, {output: pump}, cancel)
            finally:
                process.end()
                usage = limiter.finish()
            os.set_blocking(output, False)  # an open task may have passed its end to a host process
            with suppress(BlockingIOError):
                while pump():
                    pass

        exit_code = process.exit_code
        if usage.killed_by_host:
            hint = "Run fewer tasks at once with --jobs, or free some memory."
            raise MachineError("host_out_of_memory", "the machine ran out of memory and killed the task", hint)
        if usage.out_of_memory:
            ending = "out_of_memory"
        elif ending == "exited" and is_full(job.workspace.folder):
            ending = "disk_full"
        elif ending == "exited" and exit_code is None and not usage.hit_process_limit:
            if not first_words.startswith(b"bwrap: execvp "):
                said = first_words.decode(errors="replace").strip() if first_words.startswith(b"bwrap:") else ""
                message = f"the sandbox failed: {said or 'it was killed from outside'}"
                raise MachineError("sandbox_failed", message, "Run `keyrun doctor`, then try again.")
            exit_code = NOT_FOUND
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
                process = SandboxProcess(self._launcher, self._argv(job), take_terminal=terminal.take, **streams)
            else:
                process = SandboxProcess(self._launcher, self._argv(job, "--new-session"), stdout=stdout)
            cleanup.callback(process.end)
            process.release(limiter)
            pumps = terminal.pumps() if terminal else {}
            while not process.wait(pumps, TICK_S) and not limiter.is_exceeded():
                if terminal:
                    terminal.resize()
        return NOT_FOUND if process.exit_code is None else process.exit_code

    def close(self) -> None:
        self._launcher.close()

    def _limiter(self, job: Job) -> Limiter:
        return Cgroup(self.cgroups, job.memory) if self.cgroups else Watcher(job.memory)

    def _argv(self, job: Job, *flags: str) -> list[str]:
        reachable = self._launcher.reachable
        argv = [reachable(self.bwrap), *ISOLATION, *flags, "--ro-bind", reachable(job.root), "/"]
        if job.toolchain:
            argv += ["--ro-bind", reachable(job.toolchain), contract.TOOLCHAIN]
        if job.network:
            argv += ["--share-net", *_host_network_files(job, reachable)]
        argv += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--size", str(job.memory), "--tmpfs", "/tmp"]
        argv += ["--dir", contract.HOME]
        for path in job.host_mounts:
            real = os.path.realpath(path)
            argv += ["--ro-bind", self._launcher.expose(real) if os.path.isdir(real) else real, path]
        workspace = job.workspace
        if workspace.layers:
            work = make_owned(f"{workspace.folder}/work")
            for layer in workspace.layers:
                argv += ["--overlay-src", reachable(layer)]
            argv += ["--overlay", reachable(workspace.files), reachable(work), contract.WORKSPACE]
        else:
            argv += ["--bind", reachable(workspace.files), contract.WORKSPACE]
        for name, value in job.env.items():
            argv += ["--setenv", name, value]
        return [*argv, "--chdir", f"{contract.WORKSPACE}/{job.workdir}".rstrip("/"), "--", *job.argv]


def make_owned(folder: str) -> str:
    os.mkdir(folder)
    if (owner := sandbox_owner()) is not None:
        os.chown(folder, owner, owner)
    return folder


def _supervise(
    process: SandboxProcess, job: Job, limiter: Limiter, pumps: dict[int, Callable[[], bool]], cancel: threading.Event
) -> Ending:
    started = time.monotonic()
    deadline, next_look = started + job.timeout_s, started + TICK_S
    while not process.wait(pumps, max(0, min(deadline, next_look) - time.monotonic())):
        now = time.monotonic()
        if cancel.is_set():
            return "canceled"
        if now >= deadline:
            return "timeout"
        if now >= next_look:
            next_look = now + TICK_S
            if is_full(job.workspace.folder):
                return "disk_full"
            if limiter.is_exceeded():
                break
    return "exited"


def _host_network_files(job: Job, reachable: Callable[[str], str]) -> list[str]:
    """An open task finds names and trusts certificates as the host does."""
    binds = ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    hosts = f"{job.workspace.folder}/hosts"
    with open(hosts, "wb") as merged:
        merged.write(contract.ETC_FILES["/etc/hosts"].encode())
        with suppress(FileNotFoundError), open("/etc/hosts", "rb") as own:
            merged.write(own.read())
    bundle = next(filter(os.path.isfile, _HOST_BUNDLES), None)
    own_bundle = job.root + contract.CERTIFICATES
    if bundle and os.path.isfile(own_bundle) and not os.path.islink(own_bundle):
        binds += ["--ro-bind", bundle, contract.CERTIFICATES]
    return [*binds, "--ro-bind", reachable(hosts), "/etc/hosts"]
