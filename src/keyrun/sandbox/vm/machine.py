"""One guest: a confined QEMU, and the serial port to its agent."""

import glob
import os
import select
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from importlib import resources

from keyrun.model.errors import Canceled
from keyrun.model.units import MIB
from keyrun.sandbox.cgroups import Cgroup
from keyrun.sandbox.limits import Inherited, Limiter
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.process import SandboxProcess, in_memory
from keyrun.sandbox.protocol import GuestFailed
from keyrun.sandbox.supervisor import TICK_S
from keyrun.sandbox.vm import cpio, guest, qemu
from keyrun.sandbox.vm.confined import confinement
from keyrun.sandbox.vm.guest import wire
from keyrun.sandbox.vm.guest.tunnels import Waits, wait_for
from keyrun.sandbox.vm.images import Image
from keyrun.sandbox.vm.monitor import Monitor, MonitorFailed
from keyrun.sandbox.vm.passthrough import host_access

Hear = Callable[[int, int, bytes], None]

_QEMU_ITSELF = qemu.TRANSLATIONS + 512 * MIB
_MOST_UNSENT = 256 * MIB
_LAST_WORDS = 1 << 14


@cache
def agent_archive() -> bytes:
    found = resources.files(guest).iterdir()
    files = {f"agent/guest/{each.name}": each.read_bytes() for each in found if each.name.endswith(".py")}
    return cpio.archive(files | {"agent/__main__.py": b"from guest.agent import main\nmain()\n"})


class Guest:
    """Whatever goes wrong with it is raised as GuestFailed. It must be destroyed in any case."""

    def __init__(self, image: Image, shape: qemu.Shape, patience_s: float) -> None:
        self.image, self.shape, self.patience_s = image, shape, patience_s
        self.has_started = False
        """Whether it may have run a command."""
        self._cleanup = ExitStack()
        self._frames = wire.Frames(wire.PIECE)
        self._unsent = bytearray()
        self._console = b""
        self._silent_s = 0.0

    def start(self, sandbox: Namespaces, host: qemu.Host, snapshot: int | None, cancel: threading.Event) -> None:
        """Returns when its agent answers."""
        self.is_emulated = host.accelerator == "tcg"
        with ExitStack() as theirs:
            (monitor, their_monitor), (self._port, their_port) = socket.socketpair(), socket.socketpair()
            self._serial, their_serial = socket.socketpair()
            for end in (their_monitor, their_port, their_serial):
                theirs.enter_context(end)
            self.monitor = self._cleanup.enter_context(closing(Monitor(monitor, self.patience_s)))
            for end in (self._port, self._serial):
                self._cleanup.enter_context(end).setblocking(False)
            fds = qemu.Descriptors(their_monitor.fileno(), their_port.fileno(), self.image.root)
            if snapshot is not None:
                state, their_state = self._snapshot_line(theirs)
                fds = fds._replace(snapshot=their_state)
            files = {qemu.KERNEL: self.image.kernel, qemu.INITRAMFS: self.image.initramfs + agent_archive()}
            copied = {path: in_memory(data, theirs) for path, data in files.items()}
            access, groups = host_access(host.accelerator, self.shape)
            argv = [*confinement(sandbox), "--as-pid-1", *access]
            argv += [word for path, fd in copied.items() for word in ("--file", str(fd), path)]
            argv += ["--remount-ro", "/", "--", *qemu.command(host, self.shape, fds)]
            passed = [*(fd for fd in fds if fd is not None), *copied.values()]
            streams = dict.fromkeys(("stdout", "stderr"), their_serial.fileno()) | {"stdin": subprocess.DEVNULL}
            self._process = SandboxProcess(sandbox.launcher, argv, passed, groups=groups, **streams)
        memory = self.shape.memory + _QEMU_ITSELF
        limiter: Limiter = Cgroup(sandbox.cgroups, memory) if sandbox.cgroups else Inherited()
        self._cleanup.callback(limiter.finish)
        self._cleanup.callback(self._process.end)
        self._process.release(limiter, None)
        with self.watched():
            if snapshot is not None:
                # A QEMU that hangs up has either read enough or ended, and the monitor tells which.
                with state, suppress(ConnectionError), open(snapshot, "rb", closefd=False) as saved:
                    state.sendfile(saved)
            self.monitor.call("qmp_capabilities")
            while self.monitor.call("query-status")["status"] != "running":
                self._pause(cancel)
            self._greet(cancel)

    def save(self, descriptor: int, cancel: threading.Event) -> None:
        with self.watched():
            with ExitStack() as theirs:
                state, their_state = self._snapshot_line(theirs)
                self.monitor.call("getfd", their_state, fdname="snapshot")
            self.monitor.call("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
            self.monitor.call("migrate", uri="fd:snapshot")
            try:
                with state, state.makefile("rb") as sent, open(descriptor, "wb", closefd=False) as saved:
                    shutil.copyfileobj(sent, saved, MIB)
            except OSError as error:
                raise MonitorFailed(f"its snapshot could not be written: {error}") from None
            while (status := self.monitor.call("query-migrate")["status"]) != "completed":
                if status == "failed":
                    raise MonitorFailed("its snapshot could not be written")
                self._pause(cancel)

    def destroy(self) -> None:
        self._cleanup.close()

    @property
    def is_alive(self) -> bool:
        return not self._process.wait({}, 0)

    @property
    def cpu_s(self) -> float:
        return sum(map(int, _status(f"/proc/{self._process.first_pid}/stat")[11:13])) / os.sysconf("SC_CLK_TCK")

    @property
    def is_computing(self) -> bool:
        """Or waiting for one of the host's processors."""
        return any(_status(path)[:1] == [b"R"] for path in glob.iglob(f"/proc/{self._process.first_pid}/task/*/stat"))

    def send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        self._unsent += wire.frame(kind, number, data)
        if len(self._unsent) > _MOST_UNSENT:
            raise wire.Violation("it does not read what it is sent")

    def step(self, hear: Hear, timeout_s: float, others: Waits | None = None) -> None:
        """Waits for something to happen. Time in which we were suspended or busy is not its silence."""
        began = time.monotonic()
        with suppress(BlockingIOError):
            del self._unsent[: self._port.send(self._unsent) if self._unsent else 0]
        events = select.POLLIN | select.POLLOUT * bool(self._unsent)
        own: Waits = {self._port.fileno(): (events, lambda: self._listen(hear))}
        own[self._serial.fileno()] = select.POLLIN, self._read_console
        wait_for(own | (others or {}), timeout_s)
        self._be_patient(min(time.monotonic() - began, 2 * TICK_S))

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except wire.Violation as violation:
            raise self.failure(f"it broke the protocol: {violation}") from None
        except (ConnectionError, TimeoutError, MonitorFailed) as error:
            raise self.failure(self._last_words() or str(error)) from None

    def failure(self, why: str) -> GuestFailed:
        why = "".join(each if each.isprintable() else "?" for each in why[:500])
        return GuestFailed(why, self.image.digest, has_started=self.has_started)

    def _snapshot_line(self, theirs: ExitStack) -> tuple[socket.socket, int]:
        """Our end and QEMU's. Its newest releases refuse a plain file here, and its oldest have no other way to one."""
        ours, other = socket.socketpair()
        self._cleanup.enter_context(ours).settimeout(self.patience_s)
        return ours, theirs.enter_context(other).fileno()

    def _greet(self, cancel: threading.Event) -> None:
        """What is sent before the agent has opened its port is lost, so it is asked until it answers."""
        heard: list[int] = []
        while wire.READY not in heard:
            self.send(wire.HELLO)
            self.step(lambda kind, *_: heard.append(kind), TICK_S)
            if cancel.is_set():
                raise Canceled

    def _pause(self, cancel: threading.Event) -> None:
        if cancel.wait(0.005):
            raise Canceled
        self._be_patient(0.005)

    def _be_patient(self, seconds: float) -> None:
        self._silent_s += seconds
        if self._silent_s > self.patience_s:
            raise self.failure(f"it has said nothing for {self.patience_s:g} s")

    def _listen(self, hear: Hear) -> None:
        try:
            data = self._port.recv(1 << 20)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("it stopped")
        for kind, number, body in self._frames.feed(data):
            self._silent_s = 0
            if kind == wire.FAILED:
                raise self.failure(body.decode(errors="replace"))
            hear(kind, number, body)

    def _read_console(self) -> bool:
        with suppress(BlockingIOError):
            self._console = (self._console + (data := self._serial.recv(_LAST_WORDS)))[-_LAST_WORDS:]
            return bool(data)
        return False

    def _last_words(self) -> str:
        """Of a QEMU that has ended: its own complaint, or its kernel's."""
        if not self._process.wait({}, 1):
            return ""
        while self._read_console():
            pass
        lines = self._console.decode(errors="replace").strip().splitlines()
        panic = next((number for number, line in enumerate(lines) if "Kernel panic" in line), len(lines) - 1)
        # The first process has said why it gave up.
        shown = lines[max(0, panic - 1) : panic + 1] if lines and "kill init" in lines[panic] else lines[panic:][:1]
        return "; ".join(line.split("] ", 1)[-1].strip() for line in shown)


def _status(path: str) -> list[bytes]:
    """The fields after a process's name."""
    with suppress(OSError), open(path, "rb") as stream:
        return stream.read().rpartition(b")")[2].split()
    return []
