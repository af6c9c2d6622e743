"""What of the host's hardware a guest may be given: KVM, nested virtualization and whole GPUs."""

import glob
import os
from contextlib import suppress

from keyrun.sandbox.cgroups import read_file
from keyrun.sandbox.vm.qemu import Host, Shape
from keyrun.sandbox.vm.settings import Accelerator

_NVIDIA, _DISPLAY = "0x10de", "0x03"


def free_gpus(sys: str = "/sys") -> list[tuple[str, ...]]:
    """NVIDIA's that are bound to vfio-pci: for each, its PCI address and those of its other functions."""
    bound = sorted(map(os.path.basename, glob.glob(f"{sys}/bus/pci/drivers/vfio-pci/*:*")))

    def is_gpu(address: str) -> bool:
        vendor, kind = (read_file(f"{sys}/bus/pci/devices/{address}/{name}") for name in ("vendor", "class"))
        return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY)

    return [tuple(each for each in bound if each[:-1] == gpu[:-1]) for gpu in bound if is_gpu(gpu)]


def can_nest(host: Host, sys: str = "/sys") -> bool:
    if host.platform != "linux/amd64":
        return False
    switches = (read_file(f"{sys}/module/kvm_{maker}/parameters/nested").strip() for maker in ("intel", "amd"))
    return host.accelerator == "tcg" or any(switch in ("Y", "1") for switch in switches)


def host_access(accelerator: Accelerator, shape: Shape, sys: str = "/sys") -> tuple[list[str], list[int]]:
    """Bubblewrap's options for QEMU, and the groups that it needs for its devices."""
    options, devices = [], ["/dev/kvm"] * (accelerator == "kvm")
    if shape.has_network:
        options += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    if shape.devices:
        links = (os.readlink(f"{sys}/bus/pci/devices/{address}/iommu_group") for address in shape.devices)
        devices += ["/dev/vfio/vfio", *sorted({f"/dev/vfio/{os.path.basename(link)}" for link in links})]
        options += ["--ro-bind", sys, "/sys"]
    groups = set()
    for device in devices:
        options += ["--dev-bind", device, device]
        with suppress(FileNotFoundError):
            groups.add(os.stat(device).st_gid)
    return options, sorted(groups - {0})
