"""One bubblewrap process and all below it, from start until the last of them is gone."""

import json
import os
import select
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from keyrun.model.errors import MachineError
from keyrun.sandbox.launcher import Launcher
from keyrun.sandbox.limits import Limiter
from keyrun.sandbox.listener import listen_inside
from keyrun.sandbox.protocol import Listener


class SandboxProcess:
    """The command does not start before `release`. `end` must be called in any case."""

    def __init__(self, launcher: Launcher, argv: Sequence[str], fds: Sequence[int], **streams: Any) -> None:
        """`fds` are those that `argv` names."""
        status_read, status_write = os.pipe()
        gate_read, self._gate = os.pipe()
        self._status = open(status_read, "rb")  # noqa: SIM115
        control = ["--json-status-fd", str(status_write), "--block-fd", str(gate_read)]
        try:
            passed = (status_write, gate_read, *fds)
            self._outer = launcher.start([argv[0], *control, *argv[1:]], pass_fds=passed, **streams)
        except BaseException:
            self._status.close()
            os.close(self._gate)
            raise
        finally:
            os.close(status_write)
            os.close(gate_read)
        self._exited = os.pidfd_open(self._outer.pid)
        self._init: tuple[int, int] | None = None
        self.exit_code: int | None = None
        """None if the command never ran, or was ended by us."""
        self.cpu_s = 0.0

    def release(self, limiter: Limiter, listener: Listener | None) -> None:
        # No line, or no such process, means that the set-up failed. Bubblewrap has said why.
        if line := self._status.readline():
            pid = json.loads(line)["child-pid"]
            with suppress(ProcessLookupError, BrokenPipeError):
                self._init = pid, os.pidfd_open(pid)
                limiter.admit(pid)
                if listener:
                    self._listen(pid, listener)
                os.write(self._gate, b"x")

    @property
    def first_pid(self) -> int | None:
        """Of the sandbox's first process, once it has been released."""
        return self._init[0] if self._init else None

    def wait(self, pumps: dict[int, Callable[[], bool]], timeout_s: float) -> bool:
        """Returns whether the command has ended. A pump is called when its file is readable, and dropped on False."""
        poller = select.poll()
        for fd in (self._exited, *pumps):
            poller.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(timeout_s * 1000)}
        for fd in ready & pumps.keys():
            if not pumps[fd]():
                del pumps[fd]
        return self._exited in ready

    def end(self) -> None:
        """Killing the first process of a PID namespace kills all the others, and it dies last."""
        self._kill(self._exited)
        if self._init:
            self._kill(self._init[1])
        self._outer.returncode = self._reap(self._outer.pid)
        os.close(self._exited)
        if self._init:
            pid, handle = self._init
            gone = select.poll()
            gone.register(handle, select.POLLIN)
            gone.poll()
            with suppress(ChildProcessError):  # unless bubblewrap reaped it
                os.waitid(os.P_PIDFD, handle, os.WEXITED | os.WNOWAIT)
                self._reap(pid)
            os.close(handle)
        os.close(self._gate)
        with self._status:
            for line in self._status:
                self.exit_code = json.loads(line).get("exit-code", self.exit_code)

    def _listen(self, pid: int, listener: Listener) -> None:
        try:
            listener.serve(listen_inside(pid, listener.host, listener.port))
        except MachineError:
            if not self.wait({}, 0.2):  # else the set-up failed, and bubblewrap's own words are better
                raise

    def _reap(self, pid: int) -> int:
        _, status, usage = os.wait4(pid, 0)
        self.cpu_s += usage.ru_utime + usage.ru_stime
        return status

    @staticmethod
    def _kill(handle: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)


def in_memory(data: bytes, cleanup: ExitStack) -> int:
    """A file for bubblewrap to read, which is on no disk."""
    stream = cleanup.enter_context(open(os.memfd_create("keyrun"), "wb"))  # noqa: SIM115
    stream.write(data)
    stream.seek(0)
    return stream.fileno()
