"""The host's NVIDIA GPUs, and what a sandbox needs in order to use some of them."""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from keyrun.model import contract
from keyrun.model.environment import ANY_GPU
from keyrun.model.errors import MachineError
from keyrun.sandbox.launcher import sandbox_owner

DRIVER_FILES = f"{contract.OWN_FILES}/nvidia"

_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvidia-(encode|gpucomp|ml|nvvm\d*|opticalflow|ptxjitcompiler|tileiras))\.so[.\d]*"
)
"""The parts of the driver for compute and video. They must match the kernel's part, so no toolchain can bring them."""


class Driver(NamedTuple):
    shared_devices: Sequence[str]
    gpu_devices: Sequence[str]
    libraries: Mapping[str, str]
    """The real file, by each name that it has."""
    smi: str | None
    version: str


@cache
def host_gpus() -> dict[int, str]:
    """Each one's kind."""
    driver = host_driver()
    return dict(enumerate(kinds_of(driver))) if driver else {}


def kinds_of(driver: Driver) -> list[str]:
    """Model and driver, as `nvidia-smi --query-gpu=name,driver_version --format=csv` spells them."""
    said = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        if driver.smi:
            said = subprocess.run([driver.smi, "-q"], capture_output=True, text=True, timeout=60).stdout
    # Only this long form has the number of each one's device.
    listed = re.findall(r"(?ms)^\s*Product Name\s*: ([^\n]+).*?^\s*Minor Number\s*: (\S+)", said)
    kinds = {f"nvidia{minor}": f"{model.strip()}, {driver.version}" for model, minor in listed}
    return [kinds.get(os.path.basename(device), ANY_GPU) for device in driver.gpu_devices]


@cache
def host_driver() -> Driver | None:
    """Found once, so that an index means the same GPU for as long as we run."""
    debian = f"/usr/lib/{os.uname().machine}-linux-gnu"
    folders = [debian, f"{debian}/nvidia/current", "/usr/lib64", "/usr/lib", "/usr/local/nvidia/lib64"]
    folders += filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return find_driver("/dev", "/proc/driver/nvidia/version", folders)


def find_driver(dev: str, version_file: str, library_folders: Sequence[str]) -> Driver | None:
    shared = [path for name in ("ctl", "-uvm", "-uvm-tools") if _can_open(path := f"{dev}/nvidia{name}")]
    if not {f"{dev}/nvidiactl", f"{dev}/nvidia-uvm"} <= set(shared):
        return None
    # By version, as the toolkit has stubs and other versions under the same name.
    wanted = f"libcuda.so.{(version := _version(version_file))}"
    folder = next((folder for folder in library_folders if os.path.isfile(f"{folder}/{wanted}")), None)
    if folder is None:
        return None
    names = sorted(filter(_LIBRARY.fullmatch, os.listdir(folder)))
    libraries = {name: real for name in names if os.path.isfile(real := os.path.realpath(f"{folder}/{name}"))}
    libraries |= dict.fromkeys(("libcuda.so", "libcuda.so.1"), libraries[wanted])  # containers often lack the first
    numbers = sorted(int(match[1]) for name in os.listdir(dev) if (match := re.fullmatch(r"nvidia(\d+)", name)))
    gpus = [path for number in numbers if _can_open(path := f"{dev}/nvidia{number}")]
    smi = shutil.which("nvidia-smi", path=f"{folder}/../bin:{contract.SYSTEM_PATH}")
    return Driver(shared, gpus, libraries, smi and os.path.realpath(smi), version)


def gpu_access(
    driver: Driver | None, gpus: Sequence[int], env: Mapping[str, str], reachable: Callable[[str], str]
) -> tuple[list[str], dict[str, str]]:
    """Bubblewrap's options, and the task's variables. The driver hides each GPU whose device a process cannot open."""
    count = len(driver.gpu_devices) if driver else 0
    if driver is None or not all(0 <= index < count for index in gpus):
        message = f"the task was given GPU {', '.join(map(str, gpus))}, and this machine has {count} that it can use"
        raise MachineError(
            "gpu_unavailable", message, "Check that `nvidia-smi` works, and that /dev/nvidia-uvm exists."
        )
    options = []
    for device in (*driver.shared_devices, *(driver.gpu_devices[index] for index in sorted(set(gpus)))):
        options += ["--dev-bind", reachable(device), f"/dev/{os.path.basename(device)}"]
    for name, real in driver.libraries.items():
        options += ["--ro-bind", reachable(real), f"{DRIVER_FILES}/lib/{name}"]
    if driver.smi:
        options += ["--ro-bind", reachable(driver.smi), f"{DRIVER_FILES}/bin/nvidia-smi"]
    return options, with_driver(env)


def with_driver(env: Mapping[str, str]) -> dict[str, str]:
    """First, so that an image's own copies, which belong to another driver, do not win."""
    ours = {"LD_LIBRARY_PATH": f"{DRIVER_FILES}/lib", "PATH": f"{DRIVER_FILES}/bin"}
    return {**env, **{name: f"{path}:{env[name]}" if env.get(name) else path for name, path in ours.items()}}


def _version(path: str) -> str:
    with suppress(OSError), open(path) as stream:
        if match := re.search(r"\s(\d+\.\d+[.\d]*)\s", stream.readline()):
            return match[1]
    return ""


def _can_open(device: str) -> bool:
    """A container may show devices that its control group forbids, so only opening one tells."""
    everyone = stat.S_IROTH | stat.S_IWOTH
    try:
        os.close(os.open(device, os.O_RDWR))
        return sandbox_owner() is None or os.stat(device).st_mode & everyone == everyone
    except OSError:
        return False
