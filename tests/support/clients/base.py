"""What all clients share: one build, from clean, that leaves nothing running."""

import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keyrun.store.folders import remove_tree
from tests.support.clients.install import SYSTEM_PATH, program

BUILD_LIMIT_S = 240
EXIT_LIMIT_S = 15


@dataclass
class Result:
    restored: bool
    """The work was not done."""
    output: str
    """Standard output and standard error together."""


class Client:
    """Each build gets a new project and a new home at the same paths, because some tools hash paths."""

    on_path = ()
    product = "out/salt"
    """The file that must hold the salt after a build."""

    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.project, self.home = self.folder / "project", self.folder / "home"
        self.marker = self.folder / "worked"
        """A build step touches it, as ../worked. It is no output, so no cache can bring it back."""
        self.salt = secrets.token_hex(16)
        self._reset()

    def files(self):
        """Text by path. A Path stands for a link to it."""
        raise NotImplementedError

    def command(self):
        raise NotImplementedError

    def variables(self, temporary):
        return {}

    def is_restored(self, output):
        return not self.marker.exists()

    def result(self, output):
        product = self.project / self.product
        assert product.exists() and self.salt.encode() in product.read_bytes(), f"{product} is wrong:\n{output}"
        return Result(self.is_restored(output), output)

    def build(self, prefix=(), env=None):
        self._reset()
        # Not under the test's folder, whose path may be too long for a socket.
        with tempfile.TemporaryDirectory() as temporary:
            path = ":".join([*(str(program(name).parent) for name in self.on_path), SYSTEM_PATH])
            own = {"PATH": path, "HOME": self.home, "TMPDIR": temporary, "LANG": "C.UTF-8", "DO_NOT_TRACK": "1"}
            output = self._run([*prefix, *self.command()], own | self.variables(Path(temporary)) | dict(env or {}))
        return self.result(output)

    def _reset(self):
        for folder in (self.project, self.home):
            remove_tree(str(folder))
            folder.mkdir(parents=True)
        self.marker.unlink(missing_ok=True)
        for name, content in self.files().items():
            (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(content)

    def _run(self, command, env):
        tag, log = secrets.token_hex(16), self.folder / "log"
        env = {name: str(value) for name, value in env.items()} | {"CLIENT_BUILD": tag}
        try:
            with open(log, "wb") as stream:  # a daemon would hold a pipe open
                streams = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": stream}
                status = subprocess.run(command, cwd=self.project, env=env, timeout=BUILD_LIMIT_S, **streams).returncode
        except subprocess.TimeoutExpired:
            status = "a time-out"
        finally:
            left = _end_descendants(tag)
        output = log.read_text(errors="replace")
        assert status == 0, f"{command} ended with {status}:\n{output}"
        assert not left, f"{command} left {left} running:\n{output}"
        return output


def _end_descendants(tag):
    """Gives them time to end, then kills and returns the rest. Daemons leave the group, but keep the variable."""
    deadline = time.monotonic() + EXIT_LIMIT_S
    while (left := list(_tagged(tag))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return left


def _tagged(tag):
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"CLIENT_BUILD={tag}\0".encode() in (entry / "environ").read_bytes():
                yield int(entry.name)
