"""Starting guests on this host: with KVM if a guest boots with it, and from a snapshot once there is one."""

import os
import re
import threading
import time
from contextlib import ExitStack, suppress

from keyrun.model.errors import MachineError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.observer import Observer
from keyrun.sandbox.cgroups import read_file
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.protocol import GuestFailed
from keyrun.sandbox.vm import qemu
from keyrun.sandbox.vm.confined import program
from keyrun.sandbox.vm.images import Image
from keyrun.sandbox.vm.machine import Guest, agent_archive
from keyrun.sandbox.vm.settings import Accelerator, VmSettings
from keyrun.store.folders import write_atomically
from keyrun.store.locks import FileLock
from keyrun.store.sealed import SealedFolders
from keyrun.toolchains.host import host_platform

_PROBE_S = 10
DOUBTED_S = 3600
"""A probe may have failed only because the host was busy."""
_BOOT_S = 120
_SNAPSHOTS = 16


class Starter:
    """Safe to share between threads."""

    def __init__(self, sandbox: Namespaces, settings: VmSettings, cache: str, observer: Observer) -> None:
        self.why_emulated = "KEYRUN_VM_ACCELERATOR says so" if settings.accelerator == "tcg" else ""
        self._sandbox = sandbox
        self._settings = settings
        self._observer = observer
        self._folder = os.path.join(cache, "vm")
        self._snapshots = SealedFolders(f"{self._folder}/snapshots")
        self._program = program(qemu.PROGRAMS[host_platform()])
        self._host: qemu.Host | None = None
        self._choosing = threading.Lock()
        os.makedirs(self._folder, exist_ok=True)

    def host(self, image: Image, cancel: threading.Event) -> qemu.Host:
        with self._choosing:
            if self._host is None:
                self._host = self._with(self._settings.accelerator or self._probed(image, cancel))
            return self._host

    def reconsider(self, image: Image, cancel: threading.Event) -> None:
        """For a process that outlasts a probe's answer. Guests go on being started meanwhile."""
        if self._host and self._host.accelerator == "tcg" and not self._settings.accelerator:
            self._host = self._with(self._probed(image, cancel))

    def start(self, image: Image, shape: qemu.Shape, cancel: threading.Event) -> Guest:
        host = self.host(image, cancel)
        if shape.devices:  # a real device's state cannot be saved
            return self.boot(image, shape, cancel)

        def save(folder: str) -> None:
            guest = self.boot(image, shape, cancel)
            try:
                with open(f"{folder}/state", "xb") as state:
                    guest.save(state.fileno(), cancel)
            finally:
                guest.destroy()
            self._forget_old_snapshots()

        made_by = [self._identity(), qemu.command(host, shape, qemu.Descriptors(0, 0, 0)), digest_of(agent_archive())]
        name = digest_of(canonical_json([image.digest, *made_by]))[:32]
        with self._snapshots.pin(name):
            folder = self._snapshots.ensure(name, save)
            with suppress(GuestFailed), open(f"{folder}/state", "rb") as state:
                return self._started(image, shape, host, state.fileno(), cancel, _BOOT_S)
        self._snapshots.evict(name)
        self._observer.warning("a microVM could not be restored from its snapshot, and is booted instead")
        return self.boot(image, shape, cancel)

    def boot(self, image: Image, shape: qemu.Shape, cancel: threading.Event) -> Guest:
        return self._started(image, shape, self.host(image, cancel), None, cancel, _BOOT_S)

    def _started(
        self,
        image: Image,
        shape: qemu.Shape,
        host: qemu.Host,
        state: int | None,
        cancel: threading.Event,
        wait_s: float,
    ) -> Guest:
        if image.about.platform != host.platform:
            message = f"the microVM image is for {image.about.platform}, and this machine is {host.platform}"
            raise MachineError("wrong_platform", message, "Build one here with `keyrun vm build`.")
        guest = Guest(image, shape, wait_s)
        with ExitStack() as on_failure:
            on_failure.callback(guest.destroy)
            guest.start(self._sandbox, host, state, cancel)
            on_failure.pop_all()
        guest.patience_s = self._settings.patience_s
        return guest

    def _probed(self, image: Image, cancel: threading.Event) -> Accelerator:
        """Some hosts have a /dev/kvm that opens, and boots nothing."""
        path, identity = f"{self._folder}/probe", digest_of(canonical_json(self._identity()))
        with FileLock.take(f"{path}.lock"):
            known, _, why = read_file(path).partition(" ")
            if known != identity or (why and os.stat(path).st_mtime < time.time() - DOUBTED_S):
                why = self._why_not_kvm(image, cancel)
                write_atomically(path, f"{identity} {why}".encode())
        if why and why != self.why_emulated:
            self._observer.warning(f"microVMs are emulated, and so many times slower: {why}")
        self.why_emulated = why
        return "tcg" if why else "kvm"

    def _why_not_kvm(self, image: Image, cancel: threading.Event) -> str:
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            return "/dev/kvm is missing, or this user may not open it"
        smallest = qemu.shape_for(1, 0)
        try:
            self._started(image, smallest, self._with("kvm"), None, cancel, _PROBE_S).destroy()
        except GuestFailed as failure:
            # If this fails too, the image is at fault, and nothing has been learnt about KVM.
            self._started(image, smallest, self._with("tcg"), None, cancel, _BOOT_S).destroy()
            return f"no guest booted with KVM ({failure.why})"
        return ""

    def _with(self, accelerator: Accelerator) -> qemu.Host:
        # On amd64 this is twice the rate of the time-stamp counter, in MHz, and does not move as `cpu MHz` does.
        found = re.search(r"(?im)^bogomips\s*: ([\d.]+)", read_file("/proc/cpuinfo"))
        return qemu.Host(self._program, host_platform(), accelerator, round(float(found[1]) * 500) if found else 0)

    def _identity(self) -> list[object]:
        """A snapshot holds its kernel's random layout, so none outlasts the host's boot."""
        return [read_file("/proc/sys/kernel/random/boot_id"), os.stat(self._program).st_mtime_ns]

    def _forget_old_snapshots(self) -> None:
        for name, _, _ in sorted(self._snapshots.entries(), key=lambda entry: -entry[1])[_SNAPSHOTS:]:
            self._snapshots.evict(name)
