"""Laying out root file systems so that they keep the sandbox contract."""

import os
import posixpath
import stat
from contextlib import suppress

from keyrun.model import contract
from keyrun.store.folders import Owner, remove_tree, walk
from keyrun.toolchains import host

_MAX_LINKS = 40


def arrange_base(prefix: str, root: str) -> None:
    """Moves what tasks need from a conda prefix that was installed for /usr."""
    (sysroot,) = (f"{prefix}/{name}/sysroot" for name in os.listdir(prefix) if name.endswith("-conda-linux-gnu"))
    moves = {f"{prefix}/{name}": f"usr/{name}" for name in ("bin", "lib", "libexec", "ssl")}
    moves |= {f"{prefix}/share/{name}": f"usr/share/{name}" for name in ("awk", "terminfo", "zoneinfo")}
    moves |= {f"{sysroot}/usr/bin/{name}": f"usr/bin/{name}" for name in ("getconf", "getent", "ldd", "locale")}
    moves |= {
        f"{sysroot}/lib64": "lib64",
        f"{sysroot}/usr/lib64/locale/C.utf8": "usr/lib/locale/C.utf8",
        f"{sysroot}/usr/lib64/gconv": "usr/lib/gconv",
    }
    for source, target in moves.items():
        os.makedirs(os.path.dirname(f"{root}/{target}"), exist_ok=True)
        with suppress(FileNotFoundError):
            os.rename(source, f"{root}/{target}")
    links = {
        "bin": "usr/bin",
        "lib": "lib64",  # where arm64 programs look for their loader
        "usr/bin/sh": "bash",
        "usr/lib64": "lib",  # the loader searches only /lib64 and /usr/lib64
        "etc/localtime": "../usr/share/zoneinfo/UTC",
    }
    os.makedirs(os.path.dirname(root + contract.CERTIFICATES))
    os.link(f"{root}/usr/ssl/cacert.pem", root + contract.CERTIFICATES)
    for path, target in links.items():
        with suppress(FileExistsError):
            os.symlink(target, f"{root}/{path}")
    with open(f"{root}/etc/os-release", "w") as stream:
        stream.write('NAME="keyrun base root"\nID=keyrun\n')


def arrange_host(root: str, extra_paths: tuple[str, ...]) -> None:
    """Makes the mount points for the host's own folders."""
    for path, target in host.system_links().items():
        os.makedirs(os.path.dirname(root + path), exist_ok=True)
        os.symlink(target, root + path)
    for path in (*host.system_mounts(), *extra_paths):
        place = inside(root, path)
        os.makedirs(place if os.path.isdir(path) else os.path.dirname(place), exist_ok=True)
        if not os.path.isdir(path):
            open(place, "x").close()


def apply_contract(root: str) -> None:
    for path in contract.MOUNT_POINTS:
        os.makedirs(inside(root, path), exist_ok=True)
    for path, text in contract.ETC_FILES.items():
        with open(_cleared(root, path), "x") as stream:
            stream.write(text)
    os.symlink("/tmp", _cleared(root, "/var/tmp"))


def hand_over(folder: str, owner: Owner) -> None:
    """Makes every file look the same to the task, whether root or an ordinary user installed it."""
    for path, info in [(folder, os.stat(folder)), *walk(folder)]:
        if owner is not None:
            os.chown(path, owner, owner, follow_symlinks=False)
        if not stat.S_ISLNK(info.st_mode):
            mode = 0o755 if info.st_mode & 0o100 else 0o644
            if stat.S_IMODE(info.st_mode) != mode:
                os.chmod(path, mode)


def inside(root: str, path: str) -> str:
    """Where `path` leads when `root` is "/". No link leads out of it."""
    resolved = "/"
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        step = posixpath.normpath(posixpath.join(resolved, pending.pop()))
        if os.path.islink(root + step):
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(f"too many levels of symbolic links in {path}")
            target = os.readlink(root + step)
            pending += target.split("/")[::-1]
            resolved = "/" if target.startswith("/") else resolved
        else:
            resolved = step
    return root + resolved.rstrip("/")


def _cleared(root: str, path: str) -> str:
    folder = inside(root, posixpath.dirname(path))
    os.makedirs(folder, exist_ok=True)
    place = os.path.join(folder, posixpath.basename(path))
    remove_tree(place)
    return place
