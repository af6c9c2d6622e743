"""A job as its guest is told it: the disks to mount, and bubblewrap's options over them."""

import os
import resource
from collections.abc import Callable, Iterable
from typing import Any

from keyrun.model import contract
from keyrun.model.files import path_bytes
from keyrun.sandbox import options
from keyrun.sandbox.gpus import DRIVER_FILES, with_driver
from keyrun.sandbox.inheritance import RLIMITS
from keyrun.sandbox.protocol import Job
from keyrun.sandbox.vm import qemu
from keyrun.sandbox.vm.guest.command import STATUS_FD
from keyrun.store.folders import write_atomically

IMAGE_ROOT = "(the image's)"
"""As a job's root."""
GUEST_DRIVER = "/opt/nvidia"

_MOUNTS = "/run/keyrun"
_SCRATCH = f"{_MOUNTS}/{qemu.SCRATCH}"
_CONTAINERS = "/var/lib/docker"
"""Docker's overlays cannot lie on another."""
_NAME_SERVER = b"nameserver 10.0.2.3\n"
_MOST_FILES = 1 << 20
_NESTING = "busybox modprobe $(grep -qw vmx /proc/cpuinfo && echo kvm_intel || echo kvm_amd); chmod 666 /dev/kvm"


class Order:
    """Making one adds files to the workspace's folder, which must then become the scratch disk."""

    def __init__(self, job: Job, image_of: Callable[[str], int]) -> None:
        self.disks: dict[str, int] = {}
        self._job = job
        self._image_of = image_of
        self._mounts = [(f"/dev/slots/{qemu.SCRATCH}", _SCRATCH, "ext4", "noinit_itable,noblock_validity")]
        self._steps: list[tuple[list[str], str]] = []
        self.workspace = self._overlaid(job.workspace.files, job.workspace.layers)
        self._options: list[str] = []
        self._machine = self._whole_machine() if job.owns_guest else None
        if not self._machine:
            self._confine()

    def _whole_machine(self) -> dict[str, Any]:
        job = self._job
        upper, containers = (options.make_owned(f"{job.workspace.folder}/{name}") for name in ("root", "containers"))
        binds = [(path, path) for path in ("/dev", "/proc", "/sys")]
        binds += [(self.workspace, contract.WORKSPACE), (self.on_scratch(containers), _CONTAINERS)]
        binds += [(self._overlaid(each.source, filter(None, [each.layer])), each.target) for each in job.mounts]
        binds += [(GUEST_DRIVER, DRIVER_FILES)] * bool(job.gpus)
        self._devices()
        if job.listener:  # on an address that containers reach too
            self._steps.append((["/bin/busybox", "ip", "address", "add", f"{job.listener.host}/32", "dev", "lo"], ""))
        env = {**(with_driver(job.env) if job.gpus else job.env), **job.secrets}
        return {
            "root": self._overlaid(upper, [job.root]),
            "binds": binds,
            "workdir": as_bytes(f"{contract.WORKSPACE}/{job.workdir}"),
            "env": [(as_bytes(name), as_bytes(value)) for name, value in env.items()],
        }

    def _confine(self) -> None:
        job = self._job
        toolchain = job.toolchain and self._mounted(job.toolchain)
        self._options += options.system_options(self._mounted(job.root), toolchain, job.memory)
        # Or it would have half of the guest's memory, where a host has far more than a task.
        self._options += ["--size", str(job.memory), "--tmpfs", "/dev/shm"] if job.memory else []
        self._options += ["--share-net"] * bool(job.network or job.listener)
        if job.network:
            self._options += ["--ro-bind", self._place("resolv.conf", _NAME_SERVER), "/etc/resolv.conf"]
            self._options += options.trust_options(job, self._place)
        for mount in job.mounts:
            self._options += options.bind_options(mount, self._overlaid(mount.source, filter(None, [mount.layer])))
        self._options += ["--bind", self.workspace, contract.WORKSPACE, *self._devices()]
        self._options += options.variable_options(with_driver(job.env) if job.gpus else job.env)
        self._options += options.secret_options(job.secrets) + options.command_options(job.workdir, job.argv)

    def on_scratch(self, path: str) -> str:
        return f"{_SCRATCH}/{os.path.relpath(path, self._job.workspace.folder)}"

    def document(self, now: float, *, is_attached: bool, terminal: tuple[int, int] | None) -> dict[str, Any]:
        job = self._job
        argv = ["/usr/bin/bwrap", "--json-status-fd", str(STATUS_FD), *options.ISOLATION]
        argv += ["--new-session"] * (terminal is None) + self._options
        limits = {"pids.max": contract.MAX_PROCESSES, "memory.max": job.memory or "max", "memory.oom.group": 1}
        if self._machine:
            argv, limits = list(job.argv), {"memory.max": limits["memory.max"]}
        hard = {resource.RLIMIT_NOFILE: _MOST_FILES}
        rlimits = [(limit, soft, hard.get(limit, resource.RLIM_INFINITY)) for limit, soft in RLIMITS.values()]
        return {
            "now": now,
            "seed": os.urandom(64).hex(),
            "mounts": self._mounts,
            "steps": self._steps,
            "scratch": _SCRATCH,
            "listen": job.listener and (job.listener.host, job.listener.port),
            "limits": limits,
            "rlimits": [*rlimits, (resource.RLIMIT_NPROC, resource.RLIM_INFINITY, resource.RLIM_INFINITY)],
            "user": (contract.UID, contract.UID),
            "machine": self._machine,
            "is_attached": is_attached,
            "terminal": terminal,
            "argv": list(map(as_bytes, argv)),
        }

    def _mounted(self, folder: str) -> str:
        slot = "root" if folder == IMAGE_ROOT else qemu.SLOTS[len(self.disks)]
        if folder != IMAGE_ROOT:
            self.disks[slot] = self._image_of(folder)
        self._mounts.append((f"/dev/slots/{slot}", f"{_MOUNTS}/{slot}", "erofs", ""))
        return f"{_MOUNTS}/{slot}"

    def _overlaid(self, source: str, layers: Iterable[str]) -> str:
        upper, lower = self.on_scratch(source), ":".join(reversed([self._mounted(layer) for layer in layers]))
        if not lower:
            return upper
        merged = f"{_MOUNTS}/merged{len(self._mounts)}"
        self._mounts.append(("overlay", merged, "overlay", f"lowerdir={lower},upperdir={upper},workdir={upper}.work"))
        return merged

    def _place(self, name: str, data: bytes) -> str:
        write_atomically(path := f"{self._job.workspace.folder}/{name}", data)
        return self.on_scratch(path)

    def _devices(self) -> list[str]:
        job, devices, more = self._job, [], []
        if job.kvm:
            self._steps.append((["/bin/sh", "-ec", _NESTING], ""))
            devices.append("kvm")
        if job.gpus:
            # The host cannot see into a GPU that it passes through, so the guest checks what the key says of it.
            ask = f"LD_LIBRARY_PATH={GUEST_DRIVER}/lib {GUEST_DRIVER}/bin/nvidia-smi --format=csv,noheader"
            kinds = "\n".join([job.gpu_kind] * len(job.gpus))
            self._steps.append((["/bin/sh", "-ec", f"{ask} --query-gpu=name,driver_version"], kinds))
            devices += ["nvidiactl", "nvidia-uvm", *(f"nvidia{number}" for number in range(len(job.gpus)))]
            more = ["--ro-bind", GUEST_DRIVER, DRIVER_FILES]
        return [word for name in devices for word in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")] + more


def as_bytes(text: str) -> str:
    """JSON has no bytes, so each becomes the character of its number."""
    return path_bytes(text).decode("latin-1")
