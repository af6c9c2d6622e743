"""Starting bubblewrap: never as root, and never so that it can outlive us."""

import ctypes
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from keyrun.model.errors import MachineError
from keyrun.store.folders import Owner

UNPRIVILEGED_ID = 65533
"""No distribution gives this ID to a service, as they do 65534, and containers still map it."""

_VIEW = "/run/keyrun-sandbox"
_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_PR_SET_CHILD_SUBREAPER = 36
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}, 1

_libc = ctypes.CDLL(None, use_errno=True)


@cache
def sandbox_owner() -> Owner:
    """Who must own the files that tasks use."""
    if os.geteuid() != 0:
        return None
    # In a user namespace with a single ID, "root" is an ordinary user, and there is no other to become.
    with suppress(OSError), open("/proc/self/uid_map") as stream:
        _, outside, *counts = stream.read().split()
        if counts == ["1"] and outside != "0":
            return None
    return UNPRIVILEGED_ID


class Launcher:
    """All sandboxes start from one thread, for three reasons.

    Bubblewrap dies with the thread that started it. A fork briefly holds open the scripts that
    other threads are writing, which then cannot be executed; taking turns waits that out. And
    under root, that thread alone has a mount namespace in which the unprivileged user can reach
    our private folders.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._owner = sandbox_owner()
        self._thread = ThreadPoolExecutor(1, "launcher", signal.pthread_sigmask, (signal.SIG_SETMASK, ()))
        self._views: dict[str, str] = {}
        self._setpriv = _find_setpriv() if self._owner is not None else None
        # Bubblewrap leaves the sandbox's first process an orphan. As its parent, we learn when all
        # of the sandbox is gone and what it used.
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # Until its set-up ends, a sandbox is not yet tied to our life. If we are killed in that
        # moment, this guard sees its input close and ends the process group that it leads.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL, cwd="/", process_group=0,
        )  # fmt: skip
        if self._owner is not None:
            try:
                self._thread.submit(self._enter_mount_namespace, folders).result()
            except OSError as error:
                self.close()
                raise MachineError(
                    "sandbox_unavailable",
                    f"as root, keyrun needs a mount namespace to start tasks as an ordinary user: {error}",
                    "Run keyrun as an ordinary user. `keyrun doctor` says what else this host needs.",
                ) from None

    def reachable(self, path: str) -> str:
        """The name by which bubblewrap finds a path inside one of the folders given at the start."""
        for folder, view in self._views.items():
            if path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/"):
                return view + path[len(folder) :]
        return path

    def expose(self, folder: str) -> str:
        """Makes one more folder reachable."""
        if self._owner is not None:
            self._thread.submit(self._bind, folder).result()
        return self.reachable(folder)

    def start(
        self,
        argv: Sequence[str],
        take_terminal: Callable[[], object] | None = None,
        groups: Sequence[int] = (),
        **streams: Any,
    ) -> subprocess.Popen[bytes]:
        """`groups` are those of devices that it must open. They count only under root."""
        options: dict[str, Any] = {"env": {}, "cwd": "/", "umask": 0o022, **streams}
        if self._setpriv:
            extra = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
            argv = [self._setpriv, f"--reuid={self._owner}", f"--regid={self._owner}", extra, *argv]
        elif self._owner is not None:
            options |= {"user": self._owner, "group": self._owner, "extra_groups": list(groups)}
        if take_terminal:
            options |= {"start_new_session": True, "preexec_fn": take_terminal}
        else:
            options["process_group"] = self._guard.pid
        return self._thread.submit(_start_with_new_keyring, argv, options).result()

    def close(self) -> None:
        self._guard.communicate()
        self._thread.shutdown()

    def _enter_mount_namespace(self, folders: Sequence[str]) -> None:
        _checked(_libc.unshare(_CLONE_NEWNS))
        _mount(None, "/", None, _MS_REC | _MS_SLAVE)
        os.makedirs(_VIEW, exist_ok=True)
        _mount("tmpfs", _VIEW, "tmpfs", 0)
        for folder in folders:
            self._bind(folder)

    def _bind(self, folder: str) -> None:
        if folder not in self._views:
            view = f"{_VIEW}/{len(self._views)}"
            os.mkdir(view)
            _mount(folder, view, None, _MS_BIND | _MS_REC)
            self._views = {folder: view} | self._views  # replaced whole: other threads read it


def _start_with_new_keyring(argv: Sequence[str], options: dict[str, Any]) -> subprocess.Popen[bytes]:
    """No namespace hides the session's keyring, with its secrets and whatever an earlier task left in it."""
    # Where keyrings are forbidden this fails, and so would the task's own calls.
    if number := _KEYCTL.get(os.uname().machine):
        _libc.syscall(*map(ctypes.c_long, (number, _JOIN_SESSION_KEYRING, 0)))
    return subprocess.Popen(argv, **options)


def _find_setpriv() -> str | None:
    """Python can change user only after a full fork, which would double the cost of a short task."""
    path = shutil.which("setpriv", path=os.defpath)
    return path if path and "busybox" not in os.path.realpath(path) else None  # that one cannot change user


def _mount(source: str | None, target: str, kind: str | None, flags: int) -> None:
    names = [os.fsencode(name) if name else None for name in (source, target, kind)]
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), None))


def _checked(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
