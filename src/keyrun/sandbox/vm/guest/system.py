"""Setting a guest up: once at boot, and then for its one task."""

import ctypes
import fcntl
import os
import struct
import time

CGROUPS = "/sys/fs/cgroup"
START = "/etc/keyrun/start"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_READ_ONLY, _NO_SUID, _NO_DEVICES = 1, 2, 4
_BIND, _RECURSIVE, _PRIVATE, _SHARED = 0x1000, 0x4000, 0x40000, 0x100000
_NEW_MOUNTS, _DETACH = 0x20000, 2
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_AS_ON_A_LARGE_HOST = {
    "vm/overcommit_memory": 1,
    "kernel/threads-max": 100_000,
    "fs/file-max": 1 << 30,
    "fs/inotify/max_user_watches": 1 << 20,
    "user/max_inotify_watches": 1 << 20,
    "fs/epoll/max_user_watches": 1 << 22,
}
"""The kernel sizes these by its memory, of which a guest has little more than its task. The cgroup sets the limit."""

_libc = ctypes.CDLL(None, use_errno=True)


def boot() -> int:
    """Returns the port to the host."""
    for kind, target, options in (
        ("cgroup2", CGROUPS, ""),
        ("devpts", "/dev/pts", "ptmxmode=666"),
        ("tmpfs", "/dev/shm", ""),
        ("tmpfs", "/tmp", ""),
    ):
        mount(kind, target, kind, options)
    write(f"{CGROUPS}/cgroup.subtree_control", "+memory +pids")
    for name, value in _AS_ON_A_LARGE_HOST.items():
        write(f"/proc/sys/{name}", str(value))
    write("/proc/self/oom_score_adj", "-1000")
    os.nice(-20)  # a busy task must not make its guest look wedged
    steps = ["ip link set lo up"]
    if os.path.exists("/sys/class/net/eth0"):
        steps += ["ip link set eth0 up", "ip address add 10.0.2.15/24 dev eth0", "ip route add default via 10.0.2.2"]
    for step in steps:
        run("/bin/busybox", *step.split())
    if os.path.exists(START):
        run("/bin/sh", "-e", START)
    os.mkdir("/dev/slots")
    for disk in os.listdir("/sys/block"):
        if disk.startswith("vd"):
            os.symlink(f"/dev/{disk}", f"/dev/slots/{read(f'/sys/block/{disk}/serial')}")
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.01)
    return os.open(f"/dev/{ports[0]}", os.O_RDWR)


def wake(now: float, seed: bytes) -> None:
    """Guests of one snapshot would otherwise share their time and their random numbers."""
    time.clock_settime(time.CLOCK_REALTIME, now)
    with open("/dev/urandom", "rb", buffering=0) as pool:
        fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(pool, _RESEED)


def mount(source: str, target: str, kind: str, options: str) -> None:
    os.makedirs(target, exist_ok=True)
    if kind == "overlay":
        os.mkdir(options.rpartition("workdir=")[2])
    _mount(source, target, kind, _READ_ONLY | _NO_SUID | _NO_DEVICES if kind == "erofs" else 0, options)


def enter(root: str, binds: list[list[str]]) -> None:
    """Docker cannot start a container below a chroot, so this is a real change of root."""
    _checked(_libc.unshare(_NEW_MOUNTS), "a mount namespace")
    _mount("", "/", "", _RECURSIVE | _PRIVATE)
    for source, target in binds:
        os.makedirs(root + target, exist_ok=True)
        _mount(source, root + target, "", _RECURSIVE | _BIND)
    mount("run", f"{root}/run", "tmpfs", "mode=755")
    os.chdir(root)
    _checked(_libc.pivot_root(b".", b"."), "the new root")
    _checked(_libc.umount2(b".", _DETACH), "the old root")
    _mount("", "/", "", _RECURSIVE | _SHARED)


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)), f"mounting {target}")


def _checked(status: int, what: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def run(*argv: str) -> str:
    """Returns what it printed. It may leave a daemon behind, so that goes to a file."""
    with open(os.memfd_create("said"), "rb") as said:
        output = [(os.POSIX_SPAWN_DUP2, said.fileno(), number) for number in (1, 2)]
        status = os.waitpid(os.posix_spawn(argv[0], argv, {"PATH": _PATH}, file_actions=output), 0)[1]
        text = os.pread(said.fileno(), 2000, 0).decode(errors="replace").strip()
    if status:
        raise OSError(f"{' '.join(argv)} failed: {text}")
    return text


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as stream:
        return stream.readall().decode()


def write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as stream:
        stream.write(text.encode())
