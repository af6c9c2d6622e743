"""The commands that change a machine. Each is shown before it is run, and none has a secret in its arguments."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from keyrun.model.errors import MachineError

_SEARCHED = f"{os.defpath}:/usr/sbin:/sbin"


class Command(NamedTuple):
    command: str
    input: str | None = None
    has_secret_input: bool = False


class Step(NamedTuple):
    argv: tuple[str, ...]
    input: str = ""
    is_secret: bool = False
    hint: str = "Mend that, and run this again: it is safe to."

    @property
    def shown(self) -> Command:
        return Command(shlex.join(self.argv), None if self.is_secret else self.input or None, self.is_secret)


@dataclass(frozen=True)
class Setup:
    repo: str
    runner: str
    labels: list[str]
    unit: str | None
    is_dry_run: bool
    warnings: list[str]
    commands: list[Command]
    next_steps: list[str]


class Plan(NamedTuple):
    setup: Setup
    steps: list[Step]


class Steps:
    """Paths are given as the machine will see them, and land under `root`."""

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root).rstrip("/")
        self.listed: list[Step] = []
        is_ours = os.geteuid() == 0 or (self.root and os.access(self.root, os.W_OK))
        self._as_root = () if is_ours else ("sudo",)

    @property
    def is_live(self) -> bool:
        """Whether units can be started now."""
        return not self.root and os.path.isdir("/run/systemd/system")

    @property
    def in_root(self) -> list[str]:
        return [f"--root={self.root}"] if self.root else []

    def read(self, path: str) -> str | None:
        with suppress(FileNotFoundError, PermissionError), open(self.root + path, "rb") as stream:
            return os.fsdecode(stream.read())
        return None

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.root + path)

    def has_user(self, name: str) -> bool:
        return f"\n{name}:" in f"\n{self.read('/etc/passwd') or ''}"

    def run(self, *argv: str, hint: str | None = None) -> None:
        step = Step((*self._as_root, *argv))
        self.listed.append(step._replace(hint=hint) if hint else step)

    def write(self, path: str, content: str, *, is_secret: bool = False) -> None:
        """In two steps, as the `install` of Ubuntu's newer coreutils cannot read a pipe."""
        if is_secret or not self.exists(path):
            self.run("install", "-D", "-m", "600" if is_secret else "644", "/dev/null", self.root + path)
        self.listed.append(Step((*self._as_root, "dd", "status=none", f"of={self.root}{path}"), content, is_secret))

    def delete(self, *paths: str) -> None:
        if there := [self.root + path for path in paths if self.exists(path)]:
            self.run("rm", "-rf", "--one-file-system", *there)


def carry_out(steps: Sequence[Step], announce: Callable[[Command], None]) -> None:
    search = f"{os.environ.get('PATH', '')}:{_SEARCHED}"
    if missing := [step.argv[0] for step in steps if not shutil.which(step.argv[0], path=search)]:
        hint = "Run this as root." if missing[0] == "sudo" else "Install it. It is usually a part of systemd."
        raise MachineError("program_missing", f"this needs {missing[0]}, and nothing was changed", hint)
    for step in steps:
        announce(step.shown)
        env = os.environ | {"PATH": search}
        if status := subprocess.run(step.argv, input=os.fsencode(step.input), stdout=sys.stderr, env=env).returncode:
            raise MachineError("command_failed", f"`{step.shown.command}` ended with status {status}", step.hint)
