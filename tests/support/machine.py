"""A runner machine: `runner add` into a scratch root, and its units started as systemd would start them."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from keyrun.sandbox.cgroups import candidates
from tests.support.insights import SLUG, login
from tests.support.prepare import CACHE
from tests.support.repo import Repo, clean_env, wait_until

UNITS = "etc/systemd/system"
UNIT, HEARTBEAT = "keyrun-runner-octo.app-1.service", "keyrun-heartbeat.service"
KEYCTL, ADD_KEY = {"x86_64": (250, 248), "aarch64": (219, 217)}[os.uname().machine]
_JOIN = f"import ctypes, os, sys; ctypes.CDLL(None).syscall({KEYCTL}, 1, None); os.execv(sys.argv[1], sys.argv[1:])"
WITH_KEYRING = [sys.executable, "-c", _JOIN]


class Machine(Repo):
    def __init__(self, folder, hub, **env):
        self.root = folder / "root"
        (self.root / "etc").mkdir(parents=True)
        super().__init__(folder, clean_env(folder) | login(hub) | env)

    def add(self, *args, repo=SLUG, **options):
        return self.json("runner", "add", "--repo", repo, "--host", "box", "--root", self.root, *args, **options)

    def remove(self, *args):
        return self.json("runner", "remove", "--repo", SLUG, "--root", self.root, *args)

    def settings(self, name, unit=UNIT):
        lines = (self.root / UNITS / unit).read_text().splitlines()
        return [line.partition("=")[2] for line in lines if line.startswith(f"{name}=")]

    def files(self):
        found = (path for path in self.root.rglob("*") if not path.is_dir())
        return {str(p.relative_to(self.root)): p.readlink() if p.is_symlink() else p.read_bytes() for p in found}

    def service(self, unit=UNIT, group=None, **more):
        """The unit's own command, variables and credentials. Only its folders are moved into the scratch root."""
        credentials = self.path / f"credentials-{unit}"
        credentials.mkdir(0o700, exist_ok=True)
        for name, _, path in (each.partition(":") for each in self.settings("LoadCredential", unit)):
            shutil.copy(path if path.startswith(str(self.path)) else f"{self.root}{path}", credentials / name)
        env = dict(shlex.split(each)[0].split("=", 1) for each in self.settings("Environment", unit))
        for path in (each for each in self.settings("EnvironmentFile", unit) if not each.startswith("-")):
            env |= dict(each.split("=", 1) for each in shlex.split(Path(f"{self.root}{path}").read_text(), True))
        env |= {"KEYRUN_HOME": f"{self.root}{env.get('KEYRUN_HOME', '/none')}", "XDG_CACHE_HOME": str(CACHE)}
        env |= {"CREDENTIALS_DIRECTORY": str(credentials), "PATH": os.defpath} | more
        return running(shlex.split(*self.settings("ExecStart", unit)), env, self.path / f"{unit}.log", group)


@contextmanager
def running(command, env, log, group=None, cwd="/"):
    """With a session keyring, which systemd gives each service."""
    entering = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group] if group else []
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            [*entering, *WITH_KEYRING, *command], env=env, cwd=cwd, start_new_session=True, **streams
        )
    process.log = log
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def awaited(process, condition):
    """Fails at once if the process has ended first."""
    wait_until(lambda: condition() or process.poll() is not None)
    value = condition()
    assert value, process.log.read_text()
    return value


@contextmanager
def memory_cap(size):
    """A real cgroup, with a cap and no swap."""
    if not (places := candidates()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this user may make no cgroup")
    folder = Path(places[0].memory, f"runner-{os.urandom(4).hex()}.service")
    folder.mkdir()
    limits = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
    for name, value in (limits if places[0].version == 1 else {"memory.max": size, "memory.swap.max": 0}).items():
        if (folder / name).exists():
            (folder / name).write_text(str(value))
    try:
        yield folder
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        for each in (*(path for path in folder.iterdir() if path.is_dir()), folder):
            each.rmdir()
