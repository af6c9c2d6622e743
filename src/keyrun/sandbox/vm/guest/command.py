"""The one command that a guest runs, in a control group."""

import fcntl
import json
import os
import resource
import select
import signal
import socket
import termios

from . import system, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STATUS_FD = 3
"""Where bubblewrap says whether the command ran."""

_GROUP = f"{system.CGROUPS}/task"


class Command:
    def __init__(self, order: "dict[str, Any]") -> None:
        os.mkdir(_GROUP)
        for name, value in order["limits"].items():
            system.write(f"{_GROUP}/{name}", str(value))
        self._has_bubblewrap = not order["machine"]
        self.input: socket.socket | None = None
        self.terminal: int | None = None
        self.outputs: dict[int, int] = {}
        """What to read from, and the number of its stream."""
        theirs = self._streams(order)
        self._status, status = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._become(order, [*theirs, status])
            except BaseException as error:
                os.write(2, f"bwrap: could not be started: {error}\n".encode())
            os._exit(1)
        for descriptor in {*theirs, status}:
            os.close(descriptor)
        self.exited = os.pidfd_open(self.pid)

    def resize(self, rows: int, columns: int) -> None:
        if self.terminal is not None:
            termios.tcsetwinsize(self.terminal, (rows, columns))

    def kill(self) -> None:
        system.write(f"{_GROUP}/cgroup.kill", "1")

    def is_gone(self) -> bool:
        """Waits a moment for all that it started."""
        with open(f"{_GROUP}/cgroup.events", "rb", buffering=0) as events:
            if b"populated 0" in events.readall():
                return True
            select.select([], [], [events], wire.PULSE_S)
        return False

    def finish(self) -> "dict[str, Any]":
        own = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self.exited)
        with open(self._status, "rb") as status:
            codes = [own if own >= 0 else 128 - own]
            codes = [json.loads(line).get("exit-code") for line in status] if self._has_bubblewrap else codes
        events = system.read(f"{_GROUP}/memory.events") + "forks_" + system.read(f"{_GROUP}/pids.events")
        counts = dict(map(str.split, events.splitlines()))
        peak = int(system.read(f"{_GROUP}/memory.peak"))
        for folder, _, _ in os.walk(_GROUP, topdown=False):
            os.rmdir(folder)
        return {
            "exit_code": codes[-1] if codes else None,
            "peak_memory": peak,
            "was_killed": counts["oom_kill"] != "0",
            "was_at_limit": counts["oom"] != "0",
            "hit_process_limit": counts["forks_max"] != "0",
        }

    def _streams(self, order: "dict[str, Any]") -> list[int]:
        if order["terminal"]:
            self.terminal, theirs = os.openpty()
            self.resize(*order["terminal"])
            self.outputs[self.terminal], streams = 1, [theirs] * 3
        elif order["is_attached"]:
            self.input, stdin = socket.socketpair()
            (out, stdout), (err, stderr) = os.pipe(), os.pipe()
            self.outputs, streams = {out: 1, err: 2}, [stdin.detach(), stdout, stderr]
        else:
            log, theirs = os.pipe()
            self.outputs[log], streams = 1, [os.open(os.devnull, os.O_RDONLY), theirs, theirs]
        for descriptor in streams[1:]:
            os.fchown(descriptor, *order["user"])  # or `echo >/dev/stderr` is refused
        for descriptor in self.outputs:
            os.set_blocking(descriptor, False)
        return streams

    def _become(self, order: "dict[str, Any]", descriptors: list[int]) -> None:
        system.write(f"{_GROUP}/cgroup.procs", "0")
        system.write("/proc/self/oom_score_adj", "0")
        os.nice(20)
        os.setsid()
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
        if self.terminal is not None:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for limit, *values in order["rlimits"]:
            resource.setrlimit(limit, tuple(values))
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.umask(0o022)
        env = {}
        if machine := order["machine"]:
            os.close(STATUS_FD)
            system.enter(machine["root"], machine["binds"])
            os.chdir(machine["workdir"].encode("latin-1"))
            env = {name.encode("latin-1"): value.encode("latin-1") for name, value in machine["env"]}
        else:
            uid, gid = order["user"]
            os.setgid(gid)
            os.setuid(uid)
        os.execve(order["argv"][0], [word.encode("latin-1") for word in order["argv"]], env)
