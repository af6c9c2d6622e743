"""From a template to a kernel, an initramfs and a root. No package's script is run, so it needs no privilege."""

import glob
import os
import shutil
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.options import ISOLATION
from keyrun.sandbox.vm import cpio
from keyrun.sandbox.vm.confined import program
from keyrun.sandbox.vm.disks import UUID, Disks
from keyrun.sandbox.vm.guest.system import START
from keyrun.sandbox.vm.template import Template
from keyrun.store.folders import FIXED_TIMES, remove_tree, walk
from keyrun.toolchains import roots
from keyrun.toolchains.helper import HelperFailed, run_helper
from keyrun.toolchains.host import host_platform

# tiny-initramfs stands in for the large generator that the kernel's package would bring along.
_FOR_THE_AGENT = "tiny-initramfs busybox-static bubblewrap python3-minimal libpython3-stdlib dash"
_FOR_A_BOX = "base-files bash coreutils diffutils findutils grep gzip less libc-bin mawk ncurses-base sed tar"
_MODULES = ("virtio_mmio", "virtio_pci", "virtio_blk", "virtio_console", "virtio_net", "erofs", "overlay", "ext4")
_UNUSED = "boot dev var/cache var/lib/apt var/log etc/apt usr/share/doc usr/share/man usr/share/info usr/share/locale"
_LINKS = {"/bin/sh": "dash", "/usr/bin/awk": "mawk", "/bin/bash": "/usr/bin/bash"}

INIT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /sys /new
mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
mount -t sysfs sys /sys
for module in /modules/*; do insmod $module; done
disk=$(grep -lx root /sys/block/vd*/serial | cut -d/ -f4)
mount -t erofs -o ro /dev/$disk /new
mount -t proc proc /new/proc
mount -t tmpfs -o mode=755 run /new/run
mount -o move /dev /new/dev
mount -o move /sys /new/sys
mv /agent /new/run/agent
exec switch_root /new /usr/bin/python3 -I -S /run/agent
"""
"""The host adds /agent at each boot."""


class Builder:
    def __init__(self, sandbox: Namespaces, disks: Disks, work: str, cancel: threading.Event) -> None:
        """`work` is an empty folder that the sandbox can reach."""
        self._sandbox = sandbox
        self._disks = disks
        self._work, self._root = work, f"{work}/root"
        self._cancel = cancel

    def build(self, template: Template, platform: str, parts: str) -> dict[str, str]:
        """Returns the versions of the packages."""
        for name in ("mkfs.erofs", "depmod"):  # before the downloads
            program(name)
        packages, root = self._extract(template, platform), self._root
        kernel = max(glob.glob(f"{glob.escape(root)}/boot/vmlinuz-*"))
        shutil.copyfile(kernel, f"{parts}/kernel")
        with open(f"{parts}/initramfs", "wb") as stream:
            stream.write(self._initramfs(kernel.rpartition("/vmlinuz-")[2]))
        self._arrange(template)
        if platform == host_platform():
            self._compile_python()
        self._disks.write_erofs(root, f"{parts}/root", "--all-root", f"-T{contract.FILE_TIME}", f"-U{UUID}")
        return packages

    def _extract(self, template: Template, platform: str) -> dict[str, str]:
        architecture = platform.partition("/")[2]
        wanted = [*f"{_FOR_THE_AGENT} {_FOR_A_BOX}".split(), *template.packages]
        if not any(name.startswith("linux-image-") for name in wanted):
            wanted.append(f"linux-image-cloud-{architecture}")
        names = '--extract-hook=ls "$1/var/cache/apt/archives" >"$1/packages"'
        options = ["--mode=chrootless", "--skip=check/chrootless,essential/unlink", "--variant=extract", names]
        options += [f"--architectures={architecture}", f"--include={','.join(wanted)}", "--format=directory"]
        self._run([program("mmdebstrap"), *options, template.suite, self._root, *filter(None, [template.mirror])])
        with open(f"{self._root}/packages") as listed:
            files = [line.replace("%3a", ":").split("_") for line in listed if line.endswith(".deb\n")]
        os.unlink(f"{self._root}/packages")
        return {name: version for name, version, _ in files}

    def _initramfs(self, release: str) -> bytes:
        root = self._root
        base = root if os.path.isdir(f"{root}/lib/modules") else f"{root}/usr"
        self._run([program("depmod"), "-b", base, release])
        asked = ["-C", os.devnull, "-d", base, "-S", release, "--show-depends", "-a", *_MODULES]
        needed = (line.removeprefix("insmod ").strip() for line in self._run([program("modprobe"), *asked]))
        modules = dict.fromkeys(path for path in needed if not path.startswith("builtin "))
        paths = {f"modules/{number:02}-{os.path.basename(path)}": path for number, path in enumerate(modules)}
        paths["bin/busybox"] = next(filter(os.path.exists, (f"{root}/bin/busybox", f"{root}/usr/bin/busybox")))
        files = {"init": INIT.encode()}
        for name, path in paths.items():
            with open(path, "rb") as stream:
                files[name] = stream.read()
        return cpio.archive(files)

    def _arrange(self, template: Template) -> None:
        root = self._root
        for path in _UNUSED.split():
            remove_tree(f"{root}/{path}")
        for path, target in _LINKS.items():
            with suppress(FileExistsError, FileNotFoundError):
                os.symlink(target, roots.inside(root, os.path.dirname(path)) + "/" + os.path.basename(path))
        roots.apply_contract(root)
        for path in ("/run", "/sys", os.path.dirname(START)):
            os.makedirs(roots.inside(root, path), exist_ok=True)
        if template.start:
            with open(roots.inside(root, START), "w", encoding="utf-8") as stream:
                stream.write(template.start)
        for target, source in template.files:
            os.makedirs(os.path.dirname(place := roots.inside(root, target)), exist_ok=True)
            remove_tree(place)
            shutil.copytree(source, place, symlinks=True) if os.path.isdir(source) else shutil.copy(source, place)
        roots.hand_over(root, sandbox_owner())
        for path, _ in walk(root):
            os.utime(path, FIXED_TIMES, follow_symlinks=False)

    def _compile_python(self) -> None:
        """Or the agent would compile the standard library at each boot."""
        launcher = self._sandbox.launcher
        argv = [launcher.reachable(self._sandbox.bwrap), *ISOLATION, "--bind", launcher.reachable(self._root), "/"]
        argv += ["--setenv", "PYTHONHASHSEED", "0", "--", "/usr/bin/python3", "-B", "-m", "compileall", "-qq"]
        argv += ["--invalidation-mode", "unchecked-hash", "-x", "/(test|lib2to3|pydoc_data|distutils)/"]
        launcher.start(argv, stdin=subprocess.DEVNULL).wait()

    def _run(self, argv: Sequence[str]) -> list[str]:
        lines: list[bytes] = []
        try:
            run_helper(["env", f"TMPDIR={self._work}", *argv], self._cancel, lines.append)
        except HelperFailed as failure:
            said = next((line[3:] for line in str(failure).splitlines() if line.startswith("E: ")), str(failure))
            message = f"{os.path.basename(argv[0])} failed: {said[:1000]}"
            hint = "Check the template's packages and mirror. Outside Debian, install debian-archive-keyring."
            raise MachineError("image_unavailable", message, hint) from None
        return list(map(os.fsdecode, lines))
