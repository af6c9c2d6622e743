"""QEMU's command line. With KVM it differs only in the accelerator and the processor."""

from typing import NamedTuple

from keyrun.model.units import GIB, MIB, TIB
from keyrun.sandbox.vm.settings import Accelerator

PROGRAMS = {"linux/amd64": "qemu-system-x86_64", "linux/arm64": "qemu-system-aarch64"}
KERNEL, INITRAMFS = "/kernel", "/initramfs"
SCRATCH = "scratch"
SLOTS = tuple(f"in{number}" for number in range(19))
"""For read-only images. A microvm has room for 24 devices and cannot be given more later, so these are swapped."""
TRANSLATIONS = 256 * MIB

_PLACEHOLDER = 4 * TIB
_FIRST_FREE_SLOT = 24
"""Our own devices take those below, and the chipset takes 31. That leaves 56 functions."""


class Shape(NamedTuple):
    """All that is fixed when a guest boots."""

    cpus: int
    memory: int
    has_network: bool = False
    nests: bool = False
    devices: tuple[str, ...] = ()
    """PCI addresses of the host, to pass through."""

    @property
    def is_full(self) -> bool:
        return self.nests or bool(self.devices)


class Host(NamedTuple):
    program: str
    platform: str
    accelerator: Accelerator
    tsc_khz: int


class Descriptors(NamedTuple):
    monitor: int
    port: int
    root: int
    snapshot: int | None = None


def shape_for(cpus: int, memory: int) -> Shape:
    """With room for the guest's kernel and agent. Sizes are rounded up, so that tasks can share a pool."""
    needed = memory + memory // 32 + 160 * MIB
    step = 256 * MIB if needed < 8 * GIB else GIB
    return Shape(cpus, -(-needed // step) * step)


def command(host: Host, shape: Shape, fds: Descriptors) -> list[str]:
    is_arm, bus = host.platform == "linux/arm64", "pci" if shape.is_full else "device"
    words = f"""-nodefaults -no-user-config -display none -no-reboot -serial stdio
        -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
        -machine {_machine(host, shape)} -m {shape.memory // MIB} -smp {shape.cpus} -cpu {_processor(host, shape)}
        -accel {"kvm" if host.accelerator == "kvm" else f"tcg,tb-size={TRANSLATIONS // MIB}"}
        -kernel {KERNEL} -initrd {INITRAMFS}
        -chardev socket,id=monitor,fd={fds.monitor} -mon monitor,mode=control
        -chardev socket,id=port,fd={fds.port} -device virtio-serial-{bus},max_ports=2
        -device virtserialport,chardev=port
        -add-fd fd={fds.root},set=0 -blockdev file,node-name=root,filename=/dev/fdset/0,read-only=on,locking=off
        -device virtio-blk-{bus},drive=root,serial=root,num-queues=1"""
    for slot in (SCRATCH, *SLOTS):
        access = f"read-only={'off' if slot == SCRATCH else 'on'}"
        words += f""" -blockdev null-co,node-name=no-{slot},size={_PLACEHOLDER},read-zeroes=on,{access}
            -blockdev raw,node-name={slot},file=no-{slot},{access}
            -device virtio-blk-{bus},drive={slot},serial={slot},num-queues=1,werror=report"""
    if shape.has_network:
        words += f" -netdev user,id=net,ipv6=off -device virtio-net-{bus},netdev=net" + ",romfile=" * shape.is_full
    for number, address in enumerate(shape.devices):
        place = f"addr=0x{_FIRST_FREE_SLOT + number // 8:x}.{number % 8},multifunction=on,io-reserve=0"
        words += f" -device pcie-root-port,id=port{number},chassis={number + 1},{place}"
        words += f" -device vfio-pci,host={address},bus=port{number},rombar=0"
    if fds.snapshot is not None:
        words += f" -incoming fd:{fds.snapshot}"
    kernel = "quiet panic=-1 oops=panic cryptomgr.notests random.trust_cpu=on"
    if is_arm:
        kernel += " console=ttyAMA0"
    else:
        kernel += " console=ttyS0 reboot=t no_timer_check"
        if host.accelerator == "tcg":  # on a busy host, the kernel's own measuring of the clock hangs
            kernel += f" tsc=reliable tsc_early_khz={host.tsc_khz}"
    return [host.program, *words.split(), "-append", kernel]


def _machine(host: Host, shape: Shape) -> str:
    if host.platform == "linux/arm64":
        model = "virt,gic-version=max"
    else:
        model = "q35" if shape.is_full else "microvm,rtc=on,isa-serial=on"
    # Merging equal pages would let one guest time what another holds.
    return f"{model},dump-guest-core=off,mem-merge=off"


def _processor(host: Host, shape: Shape) -> str:
    if host.platform == "linux/arm64":
        return "host" if host.accelerator == "kvm" else "max,pauth=off,sve=off"
    # With SMAP, QEMU before 9.1 makes the kernel panic when a program returns by IRET, as .NET does.
    model = "host" if host.accelerator == "kvm" else "max,la57=off,smap=off"
    return model if shape.nests else f"{model},vmx=off,svm=off"
