"""Real microVM images for the tests: one from `keyrun vm build`, and others with something added to its initramfs."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from keyrun.model import contract
from keyrun.sandbox.vm import building, cpio, qemu, template
from keyrun.sandbox.vm.images import Images
from keyrun.store.folders import remove_tree
from keyrun.toolchains.host import host_platform
from tests.support.prepare import CACHE
from tests.support.repo import KEYRUN, wait_until

FOLDER = CACHE / "vm"
PROGRAMS = (qemu.PROGRAMS[host_platform()], "mmdebstrap", "mkfs.erofs", "mke2fs", "depmod")
TEMPLATE = """
packages = ["hello"]
start = "echo started > /run/started"
files = {"/opt/greeting" = "greeting"}
"""
BOTH = pytest.mark.parametrize(
    "repo", ["namespaces", pytest.param("microvm", marks=pytest.mark.microvm)], indirect=True
)
"""The test is part of the contract that both back ends keep."""
SLOW_IN_A_GUEST = pytest.mark.parametrize(
    "repo", ["namespaces", pytest.param("microvm", marks=[pytest.mark.microvm, pytest.mark.slow_guests])], indirect=True
)

_TAKEN_OVER = (Path(__file__).parent / "rogue_agent.py").read_bytes()
VARIANTS = {
    "newer": {"newer": b""},
    "broken": {"init": b"#!/bin/busybox sh\necho this image is broken\n"},
    # Each obeys a task that asks its guest to misbehave. The second does so unasked.
    "rogue": {"agent/rogue.py": _TAKEN_OVER},
    "wedging": {"agent/rogue.py": _TAKEN_OVER + b"\nALWAYS.append('panic')\n"},
}
_AFTER_THE_HOSTS_AGENT = b"echo 'import rogue; rogue.main()' > /agent/__main__.py\nmv /agent"


def image(name="plain"):
    if not (FOLDER / name).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"microVMs need {', '.join(PROGRAMS)}, and scripts/test")
    return (FOLDER / name).resolve()


def key():
    return Images(str(image().parents[1])).own_keys[0]


def settings(name="plain"):
    """Only one test leaves the accelerator to the probe, which can take ten seconds."""
    return {"KEYRUN_VM_IMAGE": str(image(name)), "KEYRUN_VM_KEYS": key(), "KEYRUN_VM_ACCELERATOR": "tcg"}


def guests_of(process):
    """The IDs of the QEMUs below a process."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child.pid] * child.name().startswith("qemu-system")
        except psutil.NoSuchProcess:
            continue
    return found


def until_said(repo, word):
    """Waits for a running task to print it."""
    wait_until(lambda: any(word.encode() in log.read_bytes() for log in repo.home.glob("sessions/*/live-*")))


def main():
    made_from = (
        b"".join(Path(each).read_bytes() for each in (building.__file__, template.__file__, __file__)) + _TAKEN_OVER
    )
    stamp = FOLDER / hashlib.sha256(made_from).hexdigest()
    if stamp.exists() or not all(shutil.which(name, path=contract.SYSTEM_PATH) for name in PROGRAMS):
        return
    remove_tree(str(FOLDER))
    FOLDER.mkdir()
    (FOLDER / "template.toml").write_text(TEMPLATE)
    (FOLDER / "greeting").write_text("from the template\n")
    env = os.environ | {"KEYRUN_HOME": str(FOLDER / "home"), "XDG_CACHE_HOME": str(CACHE)}
    subprocess.run([*KEYRUN, "vm", "build", "--template", FOLDER / "template.toml"], env=env, check=True)
    built = Images(env["KEYRUN_HOME"])
    (FOLDER / "plain").symlink_to(plain := built.find(None))
    about = built.describe(plain)[0]
    for name, files in VARIANTS.items():
        if "agent/rogue.py" in files:
            files = files | {"init": building.INIT.encode().replace(b"mv /agent", _AFTER_THE_HOSTS_AGENT)}
        with (images := Images(str(FOLDER / f"home-{name}"))).staging() as staged:
            shutil.copy(f"{built.folder}/signing.key", images.folder)
            for part in ("kernel", "root"):
                os.link(f"{plain}/{part}", f"{staged}/{part}")
            Path(staged, "initramfs").write_bytes(Path(plain, "initramfs").read_bytes() + cpio.archive(files))
            (FOLDER / name).symlink_to(images.path(images.sign(staged, about.platform, about.suite, about.packages)))
    (FOLDER / "home-pools/vm").mkdir(parents=True)
    shutil.copy(f"{built.folder}/signing.key", FOLDER / "home-pools/vm")
    subprocess.run(
        [*KEYRUN, "vm", "build", "--for-pools"], env=env | {"KEYRUN_HOME": str(FOLDER / "home-pools")}, check=True
    )
    (FOLDER / "pools").symlink_to(Images(str(FOLDER / "home-pools")).find(None))
    stamp.touch()


if __name__ == "__main__":
    main()
